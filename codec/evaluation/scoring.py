"""Models and Opus on the same clips, against the same reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from codec.bitstream import payloads
from codec.data.audio import fit, resample
from codec.data.clips import Excerpt
from codec.errors import CodecError
from codec.evaluation import metrics, opus
from codec.evaluation.perceptual import Metric
from codec.inference.model import Model

OPUS = "Opus"
EXAMPLES = 3
LABELS = {
    "kbps": "actual kbps", "coded_kbps": "with --lm",
    "si_snr": "SI-SNR ↑", "mel_distance": "mel ↓", "stft_distance": "STFT ↓", "stoi": "STOI ↑",
    "pesq": "PESQ ↑", "visqol": "ViSQOL ↑", "codebook_usage": "codes used", "entropy_bits": "bits a code",
}  # fmt: skip
_SPECTRAL: dict[str, Metric] = {
    "si_snr": lambda reference, estimate, _: metrics.si_snr(reference, estimate),
    "mel_distance": metrics.mel_distance,
    "stft_distance": lambda reference, estimate, _: metrics.stft_distance(reference, estimate),
}


@dataclass
class System:
    """One codec at one bandwidth."""

    name: str
    bandwidth: float
    bits: float = 0
    coded_bits: float = 0
    """If the model has a language model."""
    counts: np.ndarray | None = None
    """[codebooks, codes]"""
    clips: list[dict[str, float | None]] = field(default_factory=list)


@dataclass
class Evaluation:
    sample_rate: int
    channels: int
    """Scores are taken at the lowest rate and channel count among the models, so that they compare."""
    names: list[str] = field(default_factory=list)
    seconds: float = 0
    systems: dict[tuple[str, float], System] = field(default_factory=dict)
    examples: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def rows(self) -> list[dict[str, Any]]:
        """Means over the clips. A clip that a metric cannot score for one system counts for none."""
        systems = list(self.systems.values())
        scorable = {
            key: [i for i in range(len(self.names)) if all(s.clips[i][key] is not None for s in systems)]
            for key in systems[0].clips[0]
        }
        rows = []
        for system in systems:
            row: dict[str, Any] = {
                "codec": system.name,
                "bandwidth": system.bandwidth,
                "kbps": system.bits / self.seconds / 1000,
            }
            row |= {
                key: float(np.mean([system.clips[i][key] or 0 for i in kept])) if kept else None
                for key, kept in scorable.items()
            }
            if system.coded_bits:
                row["coded_kbps"] = system.coded_bits / self.seconds / 1000
            if system.counts is not None:
                row |= {
                    "codebook_usage": float(np.mean(system.counts > 0)),
                    "entropy_bits": float(metrics.entropy_bits(system.counts).mean()),
                }
            rows.append(row | {"clips": system.clips})
        return rows


def evaluate(
    models: Mapping[str, Model],
    excerpts: Sequence[Excerpt],
    perceptual: Mapping[str, Metric],
    progress: Callable[[float, float], None],
) -> Evaluation:
    result = Evaluation(min(m.sample_rate for m in models.values()), min(m.channels for m in models.values()))
    shown = set(np.linspace(0, len(excerpts) - 1, EXAMPLES).round().astype(int))
    for number, excerpt in enumerate(excerpts):
        try:
            reference = excerpt.read(result.sample_rate, result.channels).T
            if not reference.any():
                raise CodecError(f"{excerpt} is silent.")
        except CodecError as error:
            result.left_out.append(str(error))
            continue
        heard = {"Original": reference}
        for system, decoded in _versions(result, models, excerpt, reference):
            scores = {
                key: metric(reference, decoded, result.sample_rate)
                for key, metric in (_SPECTRAL | dict(perceptual)).items()
            }
            system.clips.append(
                {key: score if score is not None and np.isfinite(score) else None for key, score in scores.items()}
            )
            heard[f"{system.name}, {system.bandwidth:g} kbps"] = decoded
        result.names.append(str(excerpt))
        result.seconds += reference.shape[1] / result.sample_rate
        if number in shown:
            result.examples[str(excerpt)] = heard
        progress(number + 1, len(excerpts))
    if not result.names:
        raise CodecError(f"No clip could be scored. The first: {result.left_out[0]}")
    return result


def _versions(
    result: Evaluation, models: Mapping[str, Model], excerpt: Excerpt, reference: np.ndarray
) -> Iterator[tuple[System, np.ndarray]]:
    def system_of(name: str, bandwidth: float) -> System:
        return result.systems.setdefault((name, bandwidth), System(name, bandwidth))

    for name, model in models.items():
        config, language = model.config, model.language_models.matching(model.fingerprint.codebooks)
        finest = model.encode(excerpt.read(model.sample_rate, model.channels).T, model.bandwidths[-1])
        for bandwidth in model.bandwidths:
            system, codes = system_of(name, bandwidth), finest.codes[: config.codebooks_at(bandwidth)]
            system.bits += codes.size * config.bits + 32 * np.size(() if finest.scales is None else finest.scales)
            if language:
                system.coded_bits += 8 * payloads.coded_size(config, replace(finest, codes=codes), language)
            counts = np.stack([np.bincount(row, minlength=config.codebook_size) for row in codes])
            system.counts = counts if system.counts is None else system.counts + counts
            decoded = resample(
                model.decode(replace(finest, codes=codes)), model.sample_rate, result.sample_rate, result.channels
            )
            yield system, fit(decoded.T, reference.shape[1]).T
    for bandwidth in sorted({bandwidth for model in models.values() for bandwidth in model.bandwidths}):
        decoded, size = opus.round_trip(reference, result.sample_rate, bandwidth)
        system_of(OPUS, bandwidth).bits += 8 * size
        yield system_of(OPUS, bandwidth), decoded


def table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A heading, and a line of text cells for each row."""
    keys = [key for key in LABELS if any(key in row for row in rows)]
    formats = {"codebook_usage": ".0%", "stoi": ".3f", "mel_distance": ".3f", "stft_distance": ".3f"}
    cells = [
        ["-" if row.get(key) is None else format(row[key], formats.get(key, ".2f")) for key in keys] for row in rows
    ]
    lines = [[row["codec"], f"{row['bandwidth']:g}", *own] for row, own in zip(rows, cells, strict=True)]
    return [["codec", "kbps", *(LABELS[key] for key in keys)], *lines]

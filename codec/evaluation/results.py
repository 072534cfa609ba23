"""What an evaluation found: each system's scores on each clip, and the means and differences that follow."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np

from codec.evaluation import intervals, metrics

WER, AGREEMENT = "wer", "token_agreement"
ORIGINAL = "Original"


class Framing(NamedTuple):
    """What two models must share for their tokens to correspond one to one."""

    sample_rate: int
    hop: int
    segment_length: int | None
    segment_stride: int | None
    codebook_size: int


@dataclass
class System:
    """One codec at one bitrate."""

    name: str
    kind: Literal["model", "decoded", "opus", "original"]
    bandwidths: list[float]
    """The nominal rates that it stands for. Opus at its floor has several, and decoded audio may have none."""
    bits: float = 0
    coded_bits: float = 0
    """If the model has a language model."""
    true_rate: float | None = None
    """In kbps, if it misses a nominal one."""
    framing: Framing | None = None
    codes: list[np.ndarray] = field(default_factory=list)
    """Of a model: each clip's [codebooks, frames]."""
    clips: list[dict[str, Any]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Further entries for its row."""

    @property
    def label(self) -> str:
        rates = f"{self.true_rate:.2f}" if self.true_rate else " and ".join(f"{rate:g}" for rate in self.bandwidths)
        return f"{self.name}, {rates} kbps" if rates else self.name

    def identity(self) -> dict[str, Any]:
        return {"codec": self.name, "bandwidth": max(self.bandwidths, default=None), "bandwidths": self.bandwidths}


@dataclass
class Spoken:
    """What was said in a clip, as normalised words."""

    words: list[str]
    is_transcript: bool
    """Whether the words come from the source. Otherwise they are what the recogniser heard in the original."""
    errors_in_original: int


@dataclass
class Evaluation:
    sample_rate: int
    channels: int
    """All systems are scored in this one format, so that they compare."""
    keys: list[str]
    """The scores that were taken."""
    names: list[str] = field(default_factory=list)
    seconds: float = 0
    systems: list[System] = field(default_factory=list)
    examples: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)
    """For a few clips, the audio to listen to, by label."""
    left_out: list[str] = field(default_factory=list)
    recogniser: str | None = None
    spoken: list[Spoken] = field(default_factory=list)

    def scorable(self, key: str) -> list[int]:
        """The clips that count for a score, which are the same for every system."""
        return [number for number, scores in enumerate(self.systems[0].clips) if scores[key] is not None]

    def kbps(self, system: System) -> float | None:
        """The actual bitrate, which for decoded audio is the stated one, if any."""
        return system.bits / self.seconds / 1000 if system.bits else max(system.bandwidths, default=None)

    def rows(self) -> list[dict[str, Any]]:
        """For each system its bitrates, its means with their intervals, and its clips' scores."""
        rows = []
        for system in self.systems:
            row = system.identity() | {"kind": system.kind, "kbps": self.kbps(system)} | system.facts
            if system.coded_bits:
                row["coded_kbps"] = system.coded_bits / self.seconds / 1000
            if system.framing:
                size = system.framing.codebook_size
                counts = np.stack([np.bincount(codes, minlength=size) for codes in np.concatenate(system.codes, 1)])
                row["codebook_usage"] = float(np.mean(counts > 0))
                row["entropy_bits"] = float(metrics.entropy_bits(counts).mean())
            rows.append(row | self._means(system) | {"clips": system.clips})
        return rows

    def differences(self) -> list[dict[str, Any]]:
        """The paired difference of each two systems at one rate. One of unknown rate is paired with every other."""
        return [
            first.identity() | {"minus": second.identity()} | self._means(first, second)
            for first, second in combinations(self.systems, 2)
            if {*first.bandwidths} & {*second.bandwidths} or not (first.bandwidths and second.bandwidths)
        ]

    def _means(self, system: System, minus: System | None = None) -> dict[str, Any]:
        samples = {}
        for key in self.keys:
            if key in (minus or system).clips[0]:  # The original, which comes last, has only some.
                kept = self.scorable(key)
                values = [system.clips[i][key] - (minus.clips[i][key] if minus else 0) for i in kept]
                # Weighted by their words, the clips' error rates give all errors over all words.
                samples[key] = values, [len(self.spoken[i].words) if key == WER else 1 for i in kept]
        if minus and system.framing and system.framing == minus.framing:
            same = [ours == theirs for ours, theirs in zip(system.codes, minus.codes, strict=True)]
            samples[AGREEMENT] = [clip.mean() for clip in same], [clip.size for clip in same]
        means = {key: float(np.average(v, weights=w)) if v else None for key, (v, w) in samples.items()}
        bounds = {key: intervals.bootstrap(np.array(v), np.array(w)) for key, (v, w) in samples.items()}
        return {**means, "intervals": bounds}

    def original_wer(self) -> float | None:
        """The recogniser's own error rate: that of the originals which have a transcript."""
        given = [spoken for spoken in self.spoken if spoken.is_transcript]
        return sum(s.errors_in_original for s in given) / sum(len(s.words) for s in given) if given else None

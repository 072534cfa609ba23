"""Models, other codecs' outputs and Opus on the same clips, against the same originals."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from codec.bitstream import payloads
from codec.data.audio import fit, resample
from codec.data.clips import Excerpt
from codec.errors import CodecError
from codec.evaluation import clips, metrics, opus, words
from codec.evaluation.clips import Clip
from codec.evaluation.decoded import DecodedFolder
from codec.evaluation.perceptual import Metric
from codec.evaluation.results import WER, Evaluation, Spoken, System
from codec.evaluation.saving import Saver
from codec.inference.model import Model
from codec.wav2vec2.recogniser import Recogniser

EXAMPLES, ORIGINAL = 3, "Original"
SPECTRAL: dict[str, Metric] = {
    "si_snr": lambda reference, estimate, _: metrics.si_snr(reference, estimate),
    "mel_distance": metrics.mel_distance,
    "stft_distance": lambda reference, estimate, _: metrics.stft_distance(reference, estimate),
}
_PIECE_SECONDS = 60
"""Longer audio is scored in pieces, which bounds the memory of its spectrograms."""
_SHORTER_PIECE_SECONDS = {"pesq": 20, "visqol": 20}
"""PESQ overruns its tables beyond 50 bursts of speech, which 20 s cannot hold. ViSQOL is made for short clips."""

Version = tuple[System, int, np.ndarray, dict[str, Any]]
"""A system, the number of a clip, its decoded [channels, samples], and further entries for the clip's scores."""


def evaluate(
    models: Mapping[str, Model],
    excerpts: Sequence[Excerpt],
    scores: Mapping[str, Metric],
    progress: Callable[[float, float], None] = lambda done, total: None,
    *,
    folders: Sequence[DecodedFolder] = (),
    recogniser: Recogniser | None = None,
    saver: Saver | None = None,
) -> Evaluation:
    """Score every system, at the lowest rate and channel count among the models, or else among the decoded files."""
    forms = [(model.sample_rate, model.channels) for model in models.values()]
    rates, channel_counts = zip(*(forms or [form for f in folders for form in f.forms(excerpts)]), strict=True)
    result = Evaluation(min(rates), min(channel_counts), [*scores, WER] if recogniser else [*scores])
    with tempfile.TemporaryDirectory() as store:
        readable = _read(result, excerpts, Path(store))
        for folder in folders:
            folder.check([clip.excerpt for clip in readable])
        bandwidths = [rate for model in models.values() for rate in model.bandwidths] + [f.kbps for f in folders]
        total = len(readable) * (1 + len(bandwidths) + len({*bandwidths} - {None}))
        result.examples = {int(n): {} for n in np.linspace(0, len(readable) - 1, EXAMPLES).round()}

        def keep(label: str, number: int, audio: np.ndarray) -> dict[str, str]:
            if number in result.examples:
                result.examples[number][label] = audio[:, : clips.SECONDS * result.sample_rate].copy()
            return {"audio": saver.save(label, readable[number].excerpt, audio, result.sample_rate)} if saver else {}

        for number, clip in enumerate(readable):
            keep(ORIGINAL, number, clip.original())
            if recogniser:
                result.recogniser = recogniser.name
                result.spoken.append(_spoken(clip, recogniser, result.sample_rate))
            progress(number + 1, total)
        versions = chain(
            *(_of_model(result, name, model, readable) for name, model in models.items()),
            *(_of_folder(result, folder, readable) for folder in folders),
            _of_opus(result, readable),
        )
        for done, (system, number, audio, entries) in enumerate(versions, len(readable) + 1):
            original = readable[number].original()
            taken = {
                key: _in_pieces(key, metric, original, audio, result.sample_rate) for key, metric in scores.items()
            }
            if recogniser:
                said, heard = result.spoken[number].words, recogniser.transcribe(audio, result.sample_rate)
                rate = words.errors(said, words.normalised(heard)) / len(said) if said else None
                entries |= {WER: rate, "heard": heard}
            system.clips.append(taken | entries)
            system.facts |= keep(system.label, number, audio)
            progress(done, total)
    return result


def _read(result: Evaluation, excerpts: Sequence[Excerpt], store: Path) -> list[Clip]:
    readable = []
    for number, excerpt in enumerate(excerpts):
        try:
            readable.append(clips.read(excerpt, result.sample_rate, result.channels, store / f"{number}.npy"))
        except CodecError as error:
            result.left_out.append(str(error))
    if not readable:
        raise CodecError(f"No clip could be scored. The first: {result.left_out[0]}")
    result.names = [str(clip.excerpt) for clip in readable]
    result.seconds = sum(clip.samples for clip in readable) / result.sample_rate
    return readable


def _spoken(clip: Clip, recogniser: Recogniser, sample_rate: int) -> Spoken:
    """A transcript says nothing of which words fall within a part of its recording."""
    heard = words.normalised(recogniser.transcribe(clip.original(), sample_rate))
    written = words.normalised(clip.excerpt.recording.text or "") if clips.is_whole(clip.excerpt) else []
    return Spoken(written or heard, bool(written), words.errors(written or heard, heard))


def _in_pieces(key: str, metric: Metric, original: np.ndarray, decoded: np.ndarray, sample_rate: int) -> float | None:
    """The mean score of equal pieces, of which most clips have one. Silent pieces of the original do not count."""
    count = math.ceil(original.shape[1] / (_SHORTER_PIECE_SECONDS.get(key, _PIECE_SECONDS) * sample_rate))
    pieces = zip(np.array_split(original, count, axis=1), np.array_split(decoded, count, axis=1), strict=True)
    scores = [metric(reference, estimate, sample_rate) for reference, estimate in pieces if reference.any()]
    taken = [score for score in scores if score is not None and np.isfinite(score)]
    return float(np.mean(taken)) if taken else None


def _of_model(result: Evaluation, name: str, model: Model, readable: Sequence[Clip]) -> Iterator[Version]:
    config, language = model.config, model.language_models.matching(model.fingerprint.codebooks)
    systems = {bandwidth: System(name, "model", [bandwidth]) for bandwidth in model.bandwidths}
    result.systems += systems.values()
    for number, clip in enumerate(readable):
        finest = model.encode(clip.excerpt.read(model.sample_rate, model.channels).T, model.bandwidths[-1])
        for bandwidth, system in systems.items():
            encoded = replace(finest, codes=finest.codes[: config.codebooks_at(bandwidth)])
            system.bits += encoded.codes.size * config.bits + 32 * np.size(
                () if finest.scales is None else finest.scales
            )
            if language:
                system.coded_bits += 8 * payloads.coded_size(config, encoded, language)
            counts = np.stack([np.bincount(row, minlength=config.codebook_size) for row in encoded.codes])
            system.counts = counts if system.counts is None else system.counts + counts
            decoded = resample(model.decode(encoded), model.sample_rate, result.sample_rate, result.channels)
            yield system, number, fit(decoded.T, clip.samples).T, {}


def _of_folder(result: Evaluation, folder: DecodedFolder, readable: Sequence[Clip]) -> Iterator[Version]:
    name = str(folder.path)
    if name in (opus.NAME, ORIGINAL) or any(system.name == name for system in result.systems if system.kind == "model"):
        name += "/"
    result.systems.append(system := System(name, "decoded", [folder.kbps] if folder.kbps else []))
    for number, clip in enumerate(readable):
        audio, delay = folder.read(clip.excerpt, clip.original(), result.sample_rate)
        yield system, number, audio, {"delay_seconds": delay}


def _of_opus(result: Evaluation, readable: Sequence[Clip]) -> Iterator[Version]:
    """Opus at the actual bitrate of the systems so far. Where those at one bandwidth differ, it gets the highest."""

    @cache
    def actual(request: float) -> float:
        size = sum(opus.encode(clip.original(), result.sample_rate, request)[1] for clip in readable)
        return 8 * size / result.seconds / 1000

    by_rate: dict[float, System] = {}
    for bandwidth in sorted({bandwidth for system in result.systems for bandwidth in system.bandwidths}):
        wanted = max(result.kbps(system) or 0 for system in result.systems if bandwidth in system.bandwidths)
        request = opus.request_for(wanted, result.channels, actual)
        system = by_rate.setdefault(actual(request), System(opus.NAME, "opus", [], facts={"requested_kbps": request}))
        system.bandwidths.append(bandwidth)
        if abs(actual(request) / wanted - 1) > opus.TOLERANCE:
            system.facts.setdefault("unmatched", []).append(bandwidth)
    result.systems += by_rate.values()
    for system in by_rate.values():
        for number, clip in enumerate(readable):
            audio, size = opus.round_trip(clip.original(), result.sample_rate, system.facts["requested_kbps"])
            system.bits += 8 * size
            yield system, number, audio, {}

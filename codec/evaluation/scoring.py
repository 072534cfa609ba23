"""Models, other codecs' outputs and Opus on the same clips, against the same originals."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import IO, Any

import numpy as np

from codec.audio.reading import fit, resample
from codec.bitstream import payloads
from codec.data.clips import Excerpt
from codec.errors import CodecError
from codec.evaluation import clips, metrics, opinion, opus, words
from codec.evaluation.clips import Clip
from codec.evaluation.decoded import DecodedFolder
from codec.evaluation.perceptual import Metric
from codec.evaluation.pieces import ClipScorer
from codec.evaluation.results import ORIGINAL, WER, Evaluation, Framing, Spoken, System
from codec.evaluation.saving import Saver
from codec.inference.model import Model
from codec.wav2vec2.recogniser import Recogniser

EXAMPLES = 3
SPECTRAL: dict[str, Metric] = {
    "si_snr": lambda reference, estimate, _: metrics.si_snr(reference, estimate),
    "mel_distance": metrics.mel_distance,
    "stft_distance": lambda reference, estimate, _: metrics.stft_distance(reference, estimate),
}

Version = tuple[System, int, np.ndarray, dict[str, Any]]
"""A system, the number of a clip, its decoded [channels, samples], and further entries for the clip's scores."""


def evaluate(
    models: Mapping[str, Model],
    excerpts: Sequence[Excerpt],
    scores: Mapping[str, Metric],
    progress: Callable[[float, float], None] = lambda done, total: None,
    *,
    bandwidths: Sequence[float] = (),
    folders: Sequence[DecodedFolder] = (),
    with_opus: bool = True,
    recogniser: Recogniser | None = None,
    saver: Saver | None = None,
) -> Evaluation:
    """Score every system. Models are scored at those of `bandwidths` that they have, or else at all of theirs."""
    chosen = _bandwidths_of(models, bandwidths)
    formats = [(model.output_rate, model.channels) for model in models.values()]
    formats += [found for folder in folders for found in folder.formats(excerpts)]
    sample_rate, channels = clips.common_format(formats, clips.formats_of(excerpt.recording for excerpt in excerpts))
    result = Evaluation(sample_rate, channels, [*scores, WER] if recogniser else [*scores])
    with _store() as store:
        readable = _read(result, excerpts, store)
        for folder in folders:
            folder.check([clip.excerpt for clip in readable])
        rates = [*chain(*chosen.values()), *(folder.kbps for folder in folders)]
        total = len(readable) * (1 + len(rates) + (len({*rates} - {None}) if with_opus else 0))
        result.examples = {int(n): {} for n in np.linspace(0, len(readable) - 1, EXAMPLES).round()}

        def keep(label: str, number: int, audio: np.ndarray) -> dict[str, str]:
            if number in result.examples:
                result.examples[number][label] = audio[:, : clips.SECONDS * sample_rate].copy()
            return {"audio": saver.save(label, readable[number].excerpt, audio, sample_rate)} if saver else {}

        scorers = []
        for number, clip in enumerate(readable):
            keep(ORIGINAL, number, clip.original())
            scorers.append(ClipScorer(scores, clip.original(), sample_rate))
            if recogniser:
                result.recogniser = recogniser.name
                result.spoken.append(_spoken(clip, recogniser, sample_rate))
            progress(number + 1, total)
        versions = chain(
            *(_of_model(result, name, model, chosen[name], readable) for name, model in models.items()),
            *(_of_folder(result, folder, readable) for folder in folders),
            _of_opus(result, readable) if with_opus else (),
        )
        for done, (system, number, audio, entries) in enumerate(versions, len(readable) + 1):
            original = readable[number].original()
            taken = {key: scorers[number].of_version(key, original, audio) for key in scores}
            if recogniser:
                said, heard = result.spoken[number].words, recogniser.transcribe(audio, sample_rate)
                rate = words.errors(said, words.normalised(heard)) / len(said) if said else None
                entries |= {WER: rate, "heard": heard}
            system.clips.append(taken | entries)
            system.facts |= keep(system.label, number, audio)
            progress(done, total)
    # The other scores compare with the original, so it gets their best.
    if predicted := [key for key in scores if key in opinion.KEYS]:
        own = [{key: scorer.of_original(key) for key in predicted} for scorer in scorers]
        result.systems.append(System(ORIGINAL, "original", [], clips=own))
    return result


def _bandwidths_of(models: Mapping[str, Model], wanted: Sequence[float]) -> dict[str, list[float]]:
    if not wanted:
        return {name: list(model.bandwidths) for name, model in models.items()}
    if not models:
        raise CodecError("-b chooses among a model's bandwidths, and there is no -m. For a folder, write FOLDER@KBPS.")
    chosen, unused = {}, set(wanted)
    for name, model in models.items():
        counts = set()
        for bandwidth in wanted:
            with suppress(CodecError):
                counts.add(model.config.codebooks_at(bandwidth))
                unused.discard(bandwidth)
        chosen[name] = [rate for rate in model.bandwidths if model.config.codebooks_at(rate) in counts]
    if unused or not all(chosen.values()):
        cause = f"No model has a bandwidth of {min(unused):g} kbps" if unused else "-b must name one for each model"
        offered = "; ".join(f"{name} has {model.config.describe_bandwidths()}" for name, model in models.items())
        raise CodecError(f"{cause}: {offered}.")
    return chosen


@contextmanager
def _store() -> Iterator[IO[bytes]]:
    """A file without a name, which is gone however the command ends."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # A write that has failed would fail again.
            file.close()


def _read(result: Evaluation, excerpts: Sequence[Excerpt], store: IO[bytes]) -> list[Clip]:
    readable = []
    for excerpt in excerpts:
        try:
            audio = excerpt.read(result.sample_rate, result.channels).T
        except CodecError as error:
            result.left_out.append(str(error))
            continue
        if not audio.any():
            result.left_out.append(f"{excerpt} is silent.")
            continue
        try:
            readable.append(Clip.stored(excerpt, audio, store))
        except OSError as error:
            raise CodecError(
                f"Could not write the originals in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR elsewhere."
            ) from None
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


def _of_model(
    result: Evaluation, name: str, model: Model, bandwidths: Sequence[float], readable: Sequence[Clip]
) -> Iterator[Version]:
    config, language = model.config, model.language_models.matching(model.fingerprint.codebooks)
    framing = Framing(
        config.sample_rate, config.hop, config.segment_length, config.segment_stride, config.codebook_size
    )
    systems = {bandwidth: System(name, "model", [bandwidth], framing=framing) for bandwidth in bandwidths}
    result.systems += systems.values()
    for number, clip in enumerate(readable):
        finest = model.encode(clip.excerpt.read(model.sample_rate, model.channels).T, max(bandwidths))
        for bandwidth, system in systems.items():
            encoded = replace(finest, codes=finest.codes[: config.codebooks_at(bandwidth)])
            system.bits += encoded.codes.size * config.bits + 32 * np.size(
                () if finest.scales is None else finest.scales
            )
            if language:
                system.coded_bits += 8 * payloads.coded_size(config, encoded, language)
            system.codes.append(encoded.codes)
            decoded = resample(model.decode(encoded), model.output_rate, result.sample_rate, result.channels)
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
            system.true_rate = actual(request)
    result.systems += by_rate.values()
    for system in by_rate.values():
        for number, clip in enumerate(readable):
            audio, size = opus.round_trip(clip.original(), result.sample_rate, system.facts["requested_kbps"])
            system.bits += 8 * size
            yield system, number, audio, {}

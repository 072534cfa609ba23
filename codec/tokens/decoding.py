"""From a token folder, or from a bare array of codes, to a new folder of WAV files."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches

from codec import files, outputs
from codec.audio import writing
from codec.audio.decoders import audio_stem
from codec.bitstream.encoded import Encoded, Segment, segment_frames
from codec.data.sources.token_folders import owner_of
from codec.errors import CodecError, CodecWarning
from codec.inference import checks
from codec.inference.model import Model
from codec.tokens import names
from codec.tokens.header import read_header, writer_of
from codec.tokens.reading import Tokens

_BLOCK_FRAMES = 4096
_BATCHED_SECONDS, _BATCHED_CLIPS = 120, 64
"""Short recordings are decoded together, up to this much at a time. A longer one goes through in blocks."""


class Work(NamedTuple):
    """What is to be decoded."""

    model: Model
    samples: int
    recordings: Iterator[tuple[str, Encoded]]
    """The path of each recording within the output folder, and its codes."""


def from_folder(tokens: Tokens, model: Model) -> Work:
    """If `model` is from a run, the work is for that run's model which made the tokens."""
    model = _writer(tokens.folder, model)
    stems, samples = Counter[str](), 0
    for row in tokens.rows():
        stems[audio_stem(row["name"]).casefold()] += 1
        samples += row["length"]

    def recordings() -> Iterator[tuple[str, Encoded]]:
        for number in range(len(tokens)):
            row, codes = tokens.read(number)
            name, scales = row["name"], row.get("scales")
            # With a.flac beside a.wav, the first keeps its ending.
            stem = audio_stem(name) if stems[audio_stem(name).casefold()] == 1 else name.removesuffix(".wav")
            try:
                encoded = Encoded(codes, row["length"], None if scales is None else np.array(scales, np.float32))
                _check(model, encoded)
            except (ValueError, TypeError) as error:
                raise CodecError(f"{name} in {tokens.folder} is damaged. {error}") from None
            yield names.path_for(stem, ".wav"), encoded

    return Work(model, samples, recordings())


def from_array(path: Path, model: Model, earlier: Sequence[str]) -> Work:
    """The file holds [codebooks, frames], or [batch, codebooks, frames] for several recordings.

    `earlier` names the models with other codebooks that the user may have meant. A token folder's array needs no guess.
    """
    stored = _load_array(path)
    if folder := owner_of(path) or owner_of(path.resolve()):
        model = _writer(folder, model)
    elif earlier:
        warnings.warn(
            f"{path} does not say which of the run's models it is for, so the newest decodes it. Codes of an earlier "
            f"one give noise: name that one, as in -m {earlier[0]}.",
            CodecWarning,
            stacklevel=2,
        )
    config = model.config
    if config.loudness_scale or config.segment_length:
        raise CodecError(
            f"This model has segments or a loudness scale, which {path} cannot tell. Give the token folder, or call "
            "model.decode(codec.Encoded(codes, length, scales)) in Python."
        )
    try:
        codes = checks.bare_codes(config, stored)
    except CodecError as error:
        raise CodecError(f"{path}: {error}") from None
    batch = codes if codes.ndim == 3 else codes[None]
    encoded = [Encoded(row, row.shape[1] * config.hop) for row in batch]
    try:
        for item in encoded:
            _check(model, item)
    except CodecError as error:
        raise CodecError(f"{path}: {error} Remove any padding or special tokens, and check -m.") from None
    stems = [path.stem] if len(batch) == 1 else [f"{path.stem}-{number}" for number in range(len(batch))]
    paths = [names.path_for(audio_stem(stem), ".wav") for stem in stems]
    return Work(model, sum(item.length for item in encoded), zip(paths, encoded, strict=True))


def write_all(work: Work, target: Path, rescale: bool, progress: Callable[[float, float], None]) -> int:
    """Make the folder `target`, and return the number of files in it. `progress` is told seconds done, and in all."""
    model, count, too_loud, done = work.model, 0, 0, 0

    def reported(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal done
        for block in blocks:
            yield block
            done += len(block)
            progress(done / model.output_rate, work.samples / model.sample_rate)

    with outputs.published(target, folder=True) as folder:
        folder.mkdir()
        for name, length, blocks in _decoded(model, work.recordings):
            (path := _free_path(folder / name)).parent.mkdir(parents=True, exist_ok=True)
            with files.new_file(path) as draft:
                shape = (model.config.output_samples(length), model.channels)
                peak = writing.write_audio(reported(blocks), draft, "WAV", model.output_rate, shape, rescale)
            count, too_loud = count + 1, too_loud + (peak > writing.LIMIT and not rescale)
    if too_loud:
        message = (
            f"{too_loud} of the {count} recordings peaked above full scale, so their loudest moments were turned down. "
            "-r (rescale) lowers their whole volume instead."
        )
        warnings.warn(message, CodecWarning, stacklevel=2)
    return count


def _writer(folder: Path, model: Model) -> Model:
    """Return the model that decodes the folder's tokens, which is `model` or another of its run."""
    header = read_header(folder)
    model, fingerprint = writer_of(header, model), header["model"]
    if model.fingerprint.codebooks != fingerprint.partition("-")[0] or model.config.hop != header["hop"]:
        raise CodecError(f"{folder} was made with another model ({fingerprint}). Give that one with -m.")
    if str(model.fingerprint) != fingerprint and not model.config.decoder:
        message = f"{folder} was made with these codebooks but other weights, as after fine-tuning."
        warnings.warn(message, CodecWarning, stacklevel=3)
    return model


def _load_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise CodecError(f"{path} is not a .npy file. Give one from numpy.save, or a folder from `codec tokenize`.")
    try:
        return np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A damaged header goes through Python's own parser, which raises many kinds.
        raise CodecError(f"{path} is damaged, or holds no plain array of numbers: {error}") from None


def _check(model: Model, encoded: Encoded) -> None:
    checks.as_encoded(model.config, encoded)
    if encoded.scales is not None and not np.isfinite(encoded.scales).all():
        raise CodecError("Its loudness scales are not all numbers.")
    for start in range(0, encoded.codes.shape[1], _BLOCK_FRAMES):
        checks.code_rows(model.config, encoded.codes[:, start : start + _BLOCK_FRAMES])


def _decoded(
    model: Model, recordings: Iterable[tuple[str, Encoded]]
) -> Iterator[tuple[str, int, Iterable[np.ndarray]]]:
    """Yield each recording's path, its length, and its audio in [samples, channels] blocks."""
    most_samples = _BATCHED_SECONDS * model.sample_rate
    for group in constrained_batches(
        recordings, most_samples, _BATCHED_CLIPS, lambda pair: pair[1].length, strict=False
    ):
        if len(group) == 1 and group[0][1].length:
            ((name, encoded),) = group
            yield name, encoded.length, model.decode_segments(_segments(model, encoded), encoded.length)
            continue
        for (name, encoded), audio in zip(group, model.decode([encoded for _, encoded in group]), strict=True):
            yield name, encoded.length, [audio.T]


def _segments(model: Model, encoded: Encoded) -> Iterator[Segment]:
    start = 0
    for number, frames in enumerate(segment_frames(model.config, encoded.length)):
        scale = None if encoded.scales is None else encoded.scales[number]
        yield Segment(scale, _blocks(encoded.codes[:, start : start + frames]))
        start += frames


def _blocks(codes: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, codes.shape[1], _BLOCK_FRAMES):
        yield np.ascontiguousarray(codes[:, start : start + _BLOCK_FRAMES].T, np.int32)


def _free_path(path: Path) -> Path:
    """Return `path`, or a numbered one beside it if another recording has come to the same file name."""
    numbered = (path.with_name(f"{path.stem[:50]}~{number}.wav") for number in itertools.count(2))
    return next(choice for choice in itertools.chain([path], numbered) if not choice.exists())

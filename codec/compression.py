"""`codec.compress` and `codec.decompress`: from file to file, in constant memory, with Meta's defaults."""

import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from codec import files, identity, outputs
from codec.audio import limiter, writing
from codec.audio.decoders import Decoder, open_decoder
from codec.audio.reading import conform
from codec.bitstream import ecdc
from codec.errors import CodecError, CodecWarning
from codec.inference.model import Model
from codec.loading import load

Place = str | os.PathLike[str]
Progress = Callable[[float, float], None]
"""Is told the seconds of audio done, and the seconds in all."""

PIPE = Path("-")


def compress(
    source: Place,
    output: Place | None = None,
    model: Model | Place | None = None,
    *,
    bandwidth: float | None = None,
    hq: bool = False,
    lm: bool = False,
    force: bool = False,
    rescale: bool = False,
    progress: Progress | None = None,
    note: Callable[[str], None] | None = None,
) -> Path:
    """Compress an audio file, by default to its own name with `.ecdc`. A WAV or FLAC output makes the round trip.

    Without a model this uses Meta's 24 kHz one from the hub, or with `hq` the 48 kHz one. `lm` entropy codes with the
    model's language model, if that is smaller. `-` is standard input or output. `note` is told if the audio is mixed
    down or resampled. Returns the output's path.
    """
    source = Path(source).expanduser()
    if hq and model is not None:
        raise CodecError("--hq chooses Meta's 48 kHz model, so it cannot go with -m.")
    with _readable(source) as path:
        target = _target(source, output, ".ecdc", [".ecdc", *writing.FORMATS])
        with path.open("rb") as file:
            if file.read(4) == b"ECDC":
                raise CodecError(f"{source} is compressed already. Use `codec decompress`.")
        with open_decoder(path, _name(source)) as decoder, _writable(target, force) as draft:
            model = _loaded(model or f"facebook/{identity.META_NAMES[hq]}")
            codebooks, rate = model.config.codebooks_at(bandwidth), decoder.sample_rate
            if note and (changes := _changes(decoder, model)):
                note(f"{_name(source)} is {' and '.join(changes)} for this model.")
            blocks = _reported(decoder.blocks(), rate, decoder.declared_frames, progress)
            audio = conform(blocks, rate, model.sample_rate, model.channels, _name(source))
            if target.suffix.lower() in writing.FORMATS:
                with tempfile.TemporaryFile() as file:
                    ecdc.write(model, audio, codebooks, file, lm)
                    file.seek(0)
                    _decode(ecdc.Reader(file, _name(source)), model, draft, target, rescale, progress)
            else:
                ecdc.write(model, audio, codebooks, draft, lm)
                model.keep_in_run()
    return target


def decompress(
    source: Place,
    output: Place | None = None,
    model: Model | Place | None = None,
    *,
    force: bool = False,
    rescale: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Decompress an `.ecdc` file to WAV or FLAC, by default to its own name with `_decompressed.wav`.

    Without a model this uses the one of Meta's that the file names. Audio that would clip is turned down
    around its peaks, or with `rescale` as a whole.
    """
    source = Path(source).expanduser()
    with _readable(source) as path, path.open("rb") as file:
        target = _target(source, output, "_decompressed.wav", list(writing.FORMATS))
        reader = ecdc.Reader(file, _name(source))
        if model is None and reader.header["m"] not in identity.META_NAMES:
            raise CodecError(f"{reader.name} was not made with one of Meta's models. Give the model with -m.")
        with _writable(target, force) as draft:
            writer = _loaded(model or f"facebook/{reader.header['m']}").writer_of(reader.fingerprint)
            _decode(reader, writer, draft, target, rescale, progress)
    return target


def _decode(
    reader: ecdc.Reader, model: Model, draft: files.Draft, target: Path, rescale: bool, progress: Progress | None
) -> None:
    length, kind = model.config.output_samples(reader.header["al"]), writing.FORMATS.get(target.suffix.lower(), "WAV")
    blocks = _reported(reader.decode(model), model.output_rate, length, progress)
    peak = writing.write_audio(blocks, draft, kind, model.output_rate, (length, model.channels), rescale)
    if peak > writing.LIMIT and not rescale:
        message = f"{limiter.describe(peak)} -r (rescale) lowers the whole recording's volume instead."
        warnings.warn(message, CodecWarning, stacklevel=3)


def _changes(decoder: Decoder, model: Model) -> list[str]:
    changes = []
    if decoder.channels > model.channels:
        changes.append(f"mixed down from {decoder.channels} channels to {model.channels}")
    if decoder.sample_rate != model.sample_rate:
        changes.append(f"resampled from {decoder.sample_rate} to {model.sample_rate} Hz")
    return changes


def _loaded(model: Model | Place) -> Model:
    return model if isinstance(model, Model) else load(model)


def _name(source: Path) -> str:
    return "standard input" if source == PIPE else str(source)


def _reported(blocks: Iterable[np.ndarray], rate: int, total: int, progress: Progress | None) -> Iterator[np.ndarray]:
    done = 0
    for block in blocks:
        yield block
        done += len(block)
        if progress:
            progress(done / rate, total / rate)


def _target(source: Path, output: Place | None, ending: str, suffixes: list[str]) -> Path:
    default = PIPE if source == PIPE else source.with_name(source.stem + ending)
    target = default if output is None else Path(output).expanduser()
    if target == PIPE:
        if sys.stdout.isatty():
            raise CodecError("Standard output is a terminal. Redirect it, or name an output file.")
    elif target.is_dir():
        raise CodecError(f"{target} is a folder. Name the output file.")
    elif target.suffix.lower() not in suffixes:
        raise CodecError(f"The output {target} must end in {' or '.join(suffixes)}.")
    elif source != PIPE:
        outputs.check_not_input(target, [source])
    else:
        with suppress(OSError):  # Standard input may have no descriptor.
            outputs.check_not_input(target, [sys.stdin.fileno()])
    return target


@contextmanager
def _readable(source: Path) -> Iterator[Path]:
    """A file that can be read more than once: a pipe is copied to one."""
    if source.is_file() and source != PIPE:
        yield source
        return
    if source != PIPE and (source.is_dir() or not source.exists()):
        raise CodecError(
            f"{source} is a folder. `codec tokenize` codes whole folders."
            if source.is_dir()
            else f"{source} does not exist."
        )
    with tempfile.TemporaryDirectory() as folder:
        with (
            (copy := Path(folder, "input")).open("wb") as file,
            nullcontext(sys.stdin.buffer) if source == PIPE else source.open("rb") as pipe,
        ):
            shutil.copyfileobj(pipe, file)
        yield copy


@contextmanager
def _writable(target: Path, force: bool) -> Iterator[files.Draft]:
    """A draft that reaches `target` only if it is finished."""
    if target != PIPE:
        with outputs.published(target, force=force) as place, files.new_file(place) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory() as folder:
        with files.new_file(place := Path(folder, "output")) as draft:
            yield draft
        with place.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()

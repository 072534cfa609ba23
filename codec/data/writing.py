"""Writing audio as 16-bit WAV or FLAC, in constant memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

from codec.data.decoders import BLOCK
from codec.errors import CodecError

FORMATS = {".wav": "WAV", ".flac": "FLAC"}
LIMIT = 0.99
_MAX_WAV_BYTES = (1 << 32) - 1024


def write_audio(
    blocks: Iterable[np.ndarray], path: Path, kind: str, sample_rate: int, shape: tuple[int, int], rescale: bool
) -> float:
    """Write [samples, channels] blocks, cut off at LIMIT or scaled down to it. Returns the peak before either."""
    samples, channels = shape
    kind = "RF64" if kind == "WAV" and 2 * samples * channels > _MAX_WAV_BYTES else kind
    peak = 0.0

    def measured() -> Iterator[np.ndarray]:
        nonlocal peak
        for block in blocks:
            peak = max(peak, float(np.abs(block).max(initial=0)))
            yield block

    def rescaled(spool: IO[bytes]) -> Iterator[np.ndarray]:
        spool.writelines(block.astype(np.float32).tobytes() for block in measured())
        spool.seek(0)
        while data := spool.read(4 * channels * BLOCK):
            yield np.frombuffer(data, np.float32).reshape(-1, channels) * (LIMIT / max(peak, LIMIT))

    try:
        with (
            tempfile.TemporaryFile(dir=path.parent) as spool,
            path.open("w+b") as target,
            soundfile.SoundFile(
                target.fileno(), "w", sample_rate, channels, "PCM_16", format=kind, closefd=False
            ) as file,
        ):
            for block in rescaled(spool) if rescale else measured():
                file.write(np.clip(block, -LIMIT, LIMIT))
    except soundfile.LibsndfileError as error:
        raise CodecError(f"Could not write in {path.parent}: {error.error_string} Is the disk full?") from None
    return peak

"""Writing audio as 16-bit WAV or FLAC, in constant memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np
import soundfile

from codec.audio import pcm
from codec.audio.decoders import BLOCK
from codec.audio.limiter import limited
from codec.errors import CodecError
from codec.files import Draft

FORMATS = {".wav": "WAV", ".flac": "FLAC"}
LIMIT = 1.0
"""Audio that peaks above this is turned down."""
_RESCALED_PEAK = 0.99
"""As in Meta's tool."""
_MAX_WAV_BYTES = (1 << 32) - 1024


class _Unfailing:
    """An exception cannot pass through libsndfile, so the draft is asked about failures afterwards."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self.tell = draft, draft.tell

    def write(self, data: bytes) -> int:
        with suppress(OSError):
            self._draft.write(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        with suppress(OSError):
            self._draft.seek(offset, whence)


def write_audio(
    blocks: Iterable[np.ndarray], target: Draft, kind: str, sample_rate: int, shape: tuple[int, int], rescale: bool
) -> float:
    """Write [samples, channels] blocks, turned down at their peaks or as a whole. Returns the peak before either."""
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
            yield np.frombuffer(data, np.float32).reshape(-1, channels) * (_RESCALED_PEAK / max(peak, _RESCALED_PEAK))

    # Ctrl-C inside one of libsndfile's calls back into Python would be lost. Signals reach only the main thread.
    with tempfile.TemporaryFile(dir=target.folder) as spool, ThreadPoolExecutor(1) as writer:
        try:
            opened = partial(soundfile.SoundFile, _Unfailing(target), "w", sample_rate, channels, "PCM_16", format=kind)
            file = writer.submit(opened).result()
            try:
                for block in rescaled(spool) if rescale else limited(measured(), sample_rate):
                    writer.submit(file.write, pcm.to_integers(block)).result()  # For WAV, libsndfile rounds down.
                    target.check()
            finally:
                writer.submit(file.close).result()
        except soundfile.LibsndfileError as error:
            raise CodecError(f"Cannot write {sample_rate} Hz audio as {kind}: {error.error_string}") from None
    return peak

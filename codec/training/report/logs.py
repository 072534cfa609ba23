"""What a run writes about itself: JSON lines, TensorBoard events and audio samples."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile

from codec import files
from codec.audio.limiter import limited
from codec.evaluation.pictures import spectrogram_image
from codec.runs.folder import METRICS, SAMPLES, TENSORBOARD, VALIDATION

with mock.patch.dict(os.environ):  # The import would leave a variable in the environment of the user's program.
    from tensorboardX import SummaryWriter


class Logs:
    def __init__(self, folder: Path, resumed_at: int) -> None:
        """Rows of steps that were lost after the checkpoint are dropped, as those steps will run again."""
        self._folder = folder
        for name in (METRICS, VALIDATION):
            rows = files.read_rows(folder / name, ["step"])
            kept = [row for row in rows if row["step"] <= resumed_at] if resumed_at else []
            files.write_rows(folder / name, kept)
        self._board = SummaryWriter(
            str(folder / TENSORBOARD), purge_step=resumed_at + 1 if resumed_at else 0, flush_secs=20
        )

    def scalars(self, name: str, step: int, values: Mapping[str, Any]) -> None:
        """Add a line to the file `name`, and the same values to TensorBoard."""
        # JSON has no NaN.
        numbers = {key: float(value) if math.isfinite(value) else None for key, value in values.items()}
        files.append_row(self._folder / name, {"step": step, **numbers})
        for key, number in numbers.items():
            if number is not None:
                self._board.add_scalar(key, number, step)

    def sample(self, name: str, step: int, audio: np.ndarray, sample_rate: int) -> None:
        """Write [channels, samples] audio over `samples/NAME.wav`, and add it and its spectrogram to TensorBoard."""
        (self._folder / SAMPLES).mkdir(exist_ok=True)
        audio = np.concatenate(list(limited([np.nan_to_num(audio.T)], sample_rate))).T
        content = io.BytesIO()
        soundfile.write(content, audio.T, sample_rate, format="WAV")
        files.write_bytes(self._folder / SAMPLES / f"{name}.wav", content.getvalue())
        self._board.add_audio(f"audio/{name}", audio.T, step, sample_rate)
        self._board.add_image(f"spectrogram/{name}", spectrogram_image(audio), step, dataformats="HWC")

    def close(self) -> None:
        self._board.close()

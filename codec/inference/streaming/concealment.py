"""What a decoder is given in place of lost frames, and how its output fades when many are lost."""

import numpy as np

HOLD_SECONDS, SILENT_SECONDS = 0.1, 0.3
"""A loss keeps its full volume for so long, and has faded out after so long. A held sound soon turns into a buzz."""


def latents(before: np.ndarray, after: np.ndarray | None, frames: int) -> np.ndarray:
    """[batch, frames, dim] on a straight line between two [batch, 1, dim] frames, or the first one repeated."""
    shares = np.arange(1, frames + 1, dtype=np.float32)[:, None] / (frames + 1)
    return before + shares * ((before if after is None else after) - before)


def gain(lost_frames: int, frame_rate: float) -> float:
    """The volume at the end of so many lost frames in a row."""
    return float(np.interp(lost_frames / frame_rate, [HOLD_SECONDS, SILENT_SECONDS], [1, 0]))


class Fader:
    """Moves the volume smoothly through each frame. A frame's audio may come some pushes after its gain."""

    def __init__(self, hop: int) -> None:
        self._hop = hop
        self._gains = [1.0]
        """At the end of the last frame that came out, and of each one since."""

    @property
    def is_silent(self) -> bool:
        """Whether all frames have come out, and the last one ended in silence."""
        return self._gains == [0]

    def expect(self, gains: list[float]) -> None:
        self._gains += gains

    def apply(self, audio: np.ndarray) -> np.ndarray:
        """`audio` is whole frames, with the samples on its last axis."""
        frames = audio.shape[-1] // self._hop
        gains, self._gains = self._gains[: frames + 1], self._gains[frames:]
        if min(gains) == 1:
            return audio
        positions = np.arange(1, audio.shape[-1] + 1) / self._hop
        return audio * np.interp(positions, np.arange(frames + 1), gains).astype(audio.dtype)

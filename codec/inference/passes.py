"""A pass of the encoder or the decoder over recordings of any length, as one or two programs that take windows.

`split_pass.py` says which programs suit a CPU, and `whole_pass.py` which suit an accelerator.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import jax
import numpy as np

from codec.audio.reading import fit
from codec.inference.network import State
from codec.inference.windows import Window, Windows


@dataclass
class Runner:
    """Runs one program over the windows of its input, and hands the state from each window to the next."""

    program: Callable[..., tuple[jax.Array, State]]
    """Takes a window's `x` and `lengths`, a state and the window's `spans`. Returns the output and the next state."""
    initial_state: Callable[[int], State]
    """Takes the number of rows."""
    windows: Windows
    batch_sizes: Sequence[int]
    """A batch is filled up with empty rows to the next of these, since each is a compilation of its own."""
    ahead: int
    """How many more windows are started before an output is waited for."""

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (y[0] for y in self._outputs(self.windows.over(chunk[None] for chunk in chunks), rows=1))

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for clips that go through as one batch."""
        lengths, longest = np.array([len(clip) for clip in clips]), max(map(len, clips))
        rows = min(size for size in self.batch_sizes if size >= len(clips))
        parts = self._outputs(self.windows.over([np.stack([fit(clip, longest) for clip in clips])], lengths), rows)
        first, start = next(parts), 0
        y = np.empty((len(clips), self.windows.output_steps(longest), first.shape[2]), first.dtype)
        # Each window is copied into place while the device works on the next.
        for part in chain([first], parts):
            y[:, start : start + part.shape[1]] = part[: len(clips)]
            start += part.shape[1]
        return [row[: self.windows.output_steps(len(clip))] for row, clip in zip(y, clips, strict=True)]

    def _outputs(self, windows: Iterable[Window], rows: int) -> Iterator[np.ndarray]:
        """The kept part of each window's output."""
        state, running = self.initial_state(rows), deque[tuple[jax.Array, slice]]()
        for window in windows:
            lengths = np.maximum(fit(window.lengths, rows), 1)
            y, state = self.program(fit(window.x, rows), lengths, state, window.spans)
            y.copy_to_host_async()
            running.append((y, window.kept))
            if len(running) > self.ahead:
                y, kept = running.popleft()
                yield np.asarray(y)[:, kept]
        yield from (np.asarray(y)[:, kept] for y, kept in running)


@dataclass(frozen=True)
class Pass:
    """From audio to codes or latents, or from either of those to audio. All arrays are [steps, features]."""

    runners: Sequence[Runner]
    """Each takes the output of the one before."""
    rows: int
    """The most clips in a batch."""
    fewest_rows: int = 1
    """Fewer clips than this go one by one, which lets the runners work at the same time."""
    long_frames: float = math.inf
    """Every row runs for as long as the longest. If that has more frames than this, all have at least half as many."""
    check: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Returns an output as it is, or raises."""

    def chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The output for one recording that arrives in chunks."""
        for runner in self.runners:
            chunks = runner.chunks(chunks)
        return map(self.check, chunks)

    def clips(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The output for each clip, which is the one that it gets alone."""
        frames = [self.runners[0].windows.frames(len(clip)) for clip in clips]
        order = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        outputs: dict[int, np.ndarray] = {}
        while order:
            longest = frames[order[0]]
            least = longest / 2 if longest > self.long_frames else 0
            batch = [index for index in order[: self.rows] if frames[index] >= least]
            outputs |= zip(batch, self._batch([clips[index] for index in batch]), strict=True)
            order = order[len(batch) :]
        return [outputs[index] for index in range(len(clips))]

    def _batch(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        if len(clips) < self.fewest_rows:
            return [np.concatenate(list(self.chunks([clip]))) for clip in clips]
        for runner in self.runners:
            clips = runner.clips(clips)
        return list(map(self.check, clips))

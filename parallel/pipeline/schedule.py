"""Pipeline schedules as plain tables.

A tick is one forward pass and then one backward pass on each stage. With a single operation a tick, neighbours would
be in opposite phases and every tick would last as long as a backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from parallel.errors import ParallelError

IDLE = -1


@dataclass(frozen=True, eq=False)
class Schedule:
    """Which microbatch each stage works on, in each tick and direction."""

    forward: np.ndarray
    """[ticks, stages]: the microbatch that goes forward, or IDLE."""
    backward: np.ndarray
    """[ticks, stages]: the microbatch that goes backward, or IDLE."""

    @property
    def depth(self) -> int:
        """The most inputs that a stage holds at once."""
        arrived = np.cumsum(self.forward != IDLE, axis=0)
        finishing = self.backward != IDLE
        finished_before = np.cumsum(finishing, axis=0) - finishing
        return int((arrived - finished_before).max())

    def check(self) -> None:
        """Refuse a table in which a value would wait between stages, or a stage's inputs would not form a queue."""
        expected = np.arange(self.forward.max() + 1)
        for column in (*self.forward.T, *self.backward.T):
            if not np.array_equal(column[column != IDLE], expected):
                raise ParallelError("A stage must run each microbatch once in each direction, in order.")
        forward, backward = _ticks_of(self.forward), _ticks_of(self.backward)
        if (np.diff(forward, axis=0) != 1).any() or (np.diff(backward, axis=0) != -1).any():
            raise ParallelError("A stage must use what its neighbour sends on the very next tick.")
        if (backward < forward).any():
            raise ParallelError("A microbatch cannot go backward before it has gone forward.")

    def idle_share(self, forward_cost: Sequence[float], backward_cost: Sequence[float]) -> float:
        """Return the share of device time spent waiting, if each tick lasts as long as its busiest stage."""
        busy = (self.forward != IDLE) * np.array(forward_cost) + (self.backward != IDLE) * np.array(backward_cost)
        return float(1 - busy.mean(1).sum() / max(busy.max(1).sum(), 1e-30))

    def picture(self, width: int = 110) -> str:
        """Draw the table with a row for each stage and a column for each tick. A long one loses its middle."""
        digits = len(str(self.forward.max()))

        def cell(letter: str, microbatch: int) -> str:
            return "." * (digits + 1) if microbatch == IDLE else f"{letter}{microbatch:0{digits}}"

        ticks_at_each_end = max(1, width // (2 * digits + 3) // 2)
        rows = []
        for stage, columns in enumerate(zip(self.forward.T, self.backward.T, strict=True)):
            ticks = [cell("F", forward) + cell("B", backward) for forward, backward in zip(*columns, strict=True)]
            if len(ticks) > 2 * ticks_at_each_end:
                ticks = [*ticks[:ticks_at_each_end], "~", *ticks[-ticks_at_each_end:]]
            rows.append(f"{stage:>3} | " + " ".join(ticks))
        return "\n".join(rows)


def _ticks_of(table: np.ndarray) -> np.ndarray:
    """Return the tick at which each stage works on each microbatch, as [stages, microbatches]."""
    return np.array([np.flatnonzero(column != IDLE) for column in table.T])


def _staggered(stages: int, microbatches: int, first_backward: int) -> Schedule:
    """Move microbatches one stage in each tick. The last stage starts to send them back at tick `first_backward`."""
    tick = np.arange(first_backward + microbatches + stages - 1)[:, None]
    stage = np.arange(stages)

    def idle_outside_range(table: np.ndarray) -> np.ndarray:
        return np.where((table >= 0) & (table < microbatches), table, IDLE).astype(np.int32)

    forward = tick - stage
    backward = tick - first_backward - (stages - 1 - stage)
    return Schedule(idle_outside_range(forward), idle_outside_range(backward))


def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """Each microbatch turns back as soon as it reaches the last stage. A stage holds at most 2 * stages - 1 inputs."""
    return _staggered(stages, microbatches, stages - 1)


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All microbatches go forward before any comes back. A stage holds every input."""
    return _staggered(stages, microbatches, stages - 1 + microbatches)


SCHEDULES: dict[str, Callable[[int, int], Schedule]] = {"1f1b": one_forward_one_backward, "gpipe": gpipe}

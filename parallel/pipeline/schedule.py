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
    forward: np.ndarray
    """[ticks, stages]: the microbatch that goes forward, or IDLE."""
    backward: np.ndarray

    @property
    def depth(self) -> int:
        """The most inputs that a stage holds at once."""
        arrived, finished = (np.cumsum(table != IDLE, axis=0) for table in (self.forward, self.backward))
        return int((arrived - finished + (self.backward != IDLE)).max())

    def check(self) -> None:
        """What the engine relies on: nothing waits in transit, and a stage's inputs form a queue."""
        expected = np.arange(self.forward.max() + 1)
        for column in (*self.forward.T, *self.backward.T):
            if not np.array_equal(column[column != IDLE], expected):
                raise ParallelError("A stage must run each microbatch once in each direction, in order.")
        forward, backward = (
            np.array([np.flatnonzero(column != IDLE) for column in table.T]) for table in (self.forward, self.backward)
        )
        if (np.diff(forward, axis=0) != 1).any() or (np.diff(backward, axis=0) != -1).any():
            raise ParallelError("A stage must use what its neighbour sends on the very next tick.")
        if (backward < forward).any():
            raise ParallelError("A microbatch cannot go backward before it has gone forward.")

    def idle_share(self, forward_cost: Sequence[float], backward_cost: Sequence[float]) -> float:
        """The share of device time spent waiting, if each tick lasts as long as its busiest stage."""
        busy = (self.forward != IDLE) * np.array(forward_cost) + (self.backward != IDLE) * np.array(backward_cost)
        return float(1 - busy.mean(1).sum() / max(busy.max(1).sum(), 1e-30))

    def picture(self, width: int = 110) -> str:
        """A row for each stage, and a column for each tick. The middle of a long schedule is left out."""
        digits = len(str(self.forward.max()))

        def cell(letter: str, microbatch: int) -> str:
            return "." * (digits + 1) if microbatch == IDLE else f"{letter}{microbatch:0{digits}}"

        rows, side = [], max(1, width // (2 * digits + 3) // 2)
        for stage, columns in enumerate(zip(self.forward.T, self.backward.T, strict=True)):
            ticks = [cell("F", forward) + cell("B", backward) for forward, backward in zip(*columns, strict=True)]
            rows.append(
                f"{stage:>3} | " + " ".join(ticks if len(ticks) <= 2 * side else [*ticks[:side], "~", *ticks[-side:]])
            )
        return "\n".join(rows)


def _staggered(stages: int, microbatches: int, first_backward: int) -> Schedule:
    """Microbatches move one stage a tick; the last stage starts to send them back at `first_backward`."""
    ticks, stage = np.arange(first_backward + microbatches + stages - 1)[:, None], np.arange(stages)
    tables = ticks - stage, ticks - first_backward - (stages - 1 - stage)
    return Schedule(
        *(np.where((table >= 0) & (table < microbatches), table, IDLE).astype(np.int32) for table in tables)
    )


def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """Each microbatch turns back as soon as it reaches the last stage. A stage holds at most 2 * stages - 1 inputs."""
    return _staggered(stages, microbatches, stages - 1)


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All microbatches go forward before any comes back. A stage holds every input."""
    return _staggered(stages, microbatches, stages - 1 + microbatches)


SCHEDULES: dict[str, Callable[[int, int], Schedule]] = {"1f1b": one_forward_one_backward, "gpipe": gpipe}

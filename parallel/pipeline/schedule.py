"""A pipeline's schedule: when each microbatch passes each chunk, and the table that the devices follow.

A chunk is a run of consecutive blocks, and a stage holds one or more chunks. In a tick each stage does a forward and a
backward pass for each lane, or leaves them out, and then all stages exchange their results. With a single pass a tick,
neighbours would be in opposite phases and every tick would last as long as a backward pass. Most schedules have one
lane; a second lets a stage do two short passes while another does one long pass.
"""

import heapq
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from parallel.errors import ParallelError
from parallel.pipeline.costs import Work

IDLE = -1


class Operations(NamedTuple):
    """The passes in one direction. Each array is [ticks, lanes, stages], and IDLE where it does not apply."""

    chunk: np.ndarray
    microbatch: np.ndarray
    slot: np.ndarray
    """Where the chunk's input waits. The first chunk reads the batch instead."""


class Table(NamedTuple):
    """What each stage does in each tick and lane. Inputs and cotangents have separate slots."""

    forward: Operations
    backward: Operations
    cotangent_slot: np.ndarray
    """Where the backward pass finds its cotangent. The last chunk has none."""
    arriving_input: np.ndarray
    """The slot for the input that arrives at the end of the tick."""
    arriving_cotangent: np.ndarray
    """The slot for the cotangent that arrives at the end of the tick."""


class Step(NamedTuple):
    """One pass on a microbatch's way through the chain and back."""

    chunk: int
    is_backward: bool


def route(chunks: int) -> list[Step]:
    """Return the passes that every microbatch takes. Nothing reads the last chunk's value, so it only goes backward."""
    forward = [Step(chunk, False) for chunk in range(chunks - 1)]
    return forward + [Step(chunk, True) for chunk in reversed(range(chunks))]


def step_costs(work: Work) -> list[float]:
    """Return the cost of each step of the `route`."""
    return [*work.forward[:-1], *reversed(work.backward)]


@dataclass(frozen=True, eq=False)
class Schedule:
    """The stage of each chunk, and the tick of each pass. A value may wait for any number of ticks."""

    owners: tuple[int, ...]
    """The stage that holds each chunk."""
    ticks: np.ndarray
    """[microbatches, steps]: the tick in which each microbatch takes each step of the `route`."""

    @property
    def stages(self) -> int:
        return max(self.owners) + 1

    @property
    def lanes(self) -> int:
        """The most passes that a stage does in one direction in one tick."""
        return int(self._lane.max()) + 1

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of stages of which the first sends inputs to the second, and gets cotangents back."""
        return sorted(set(pairwise(self.owners)))

    @property
    def depth(self) -> int:
        """The most inputs that a stage holds at once."""
        return int(self.table.arriving_input.max()) + 1

    @property
    def cotangent_depth(self) -> int:
        """The most cotangents that a stage holds at once."""
        return int(self.table.arriving_cotangent.max()) + 1

    def check(self) -> None:
        """Refuse a schedule that the devices could not follow."""
        if self.ticks.shape[1] != len(route(len(self.owners))) or self.ticks.min() < 0:
            raise ParallelError("A schedule needs a tick from 0 up for each pass of each microbatch.")
        if any(len(set(ends)) < len(self.links) for ends in zip(*self.links, strict=True)):
            raise ParallelError("All chunks of a stage must send to one stage, and receive from one.")
        if (np.diff(self.ticks, axis=1) < 1).any():
            raise ParallelError("A pass cannot run before the tick after the one that makes its input.")
        if (np.diff(self.ticks, axis=0) < 0).any():
            raise ParallelError("A chunk must take the microbatches in order.")

    def duration(self, work: Work) -> float:
        """Return how long the schedule takes. The stages run in lockstep, so a tick lasts as long as its busiest."""
        busy = np.zeros((self.ticks.max() + 1, self.stages))
        np.add.at(busy, (self.ticks, self._step_stages), step_costs(work))
        return float(busy.max(1).sum() + len(busy) * self.lanes * work.exchange)

    def idle_share(self, work: Work) -> float:
        """Return the share of device time that is spent waiting or exchanging."""
        busy = len(self.ticks) * (sum(work.forward) + sum(work.backward)) / self.stages
        return max(0.0, 1 - busy / duration) if (duration := self.duration(work)) else 0.0

    @cached_property
    def table(self) -> Table:
        """The schedule by tick and stage, with a slot for every value that is sent."""
        steps, last = route(len(self.owners)), len(self.owners) - 1
        chunk = np.array([step.chunk for step in steps])
        microbatch = np.arange(len(self.ticks))[:, None]
        forward, backward = np.arange(last), np.arange(last, len(steps))
        own_backward = 2 * last - chunk  # For each step, the step in which its chunk goes backward.

        # Each step but the last sends a value, which waits on the next step's stage until the backward pass there.
        # An input stays so long because that pass recomputes from it.
        sent_to = np.full(self.ticks.shape, IDLE)
        for senders in (forward, backward[:-1]):
            for stage in range(self.stages):
                own = senders[self._step_stages[senders + 1] == stage]
                sent_to[:, own] = _allocate(self.ticks[:, own], self.ticks[:, own_backward[own + 1]])
        input_slot = np.where(chunk == 0, IDLE, sent_to[:, chunk - 1])
        cotangent_slot = np.where(chunk == last, IDLE, sent_to[:, own_backward - 1])

        def column(values: np.ndarray, chosen: np.ndarray, at_receiver: bool = False) -> np.ndarray:
            """Rearrange the `chosen` steps of a [microbatches, steps] array by tick, lane and stage."""
            cells = np.full((self.ticks.max() + 1, self.lanes, self.stages), IDLE, np.int32)
            place = self.ticks[:, chosen], self._lane[:, chosen], self._step_stages[chosen + at_receiver]
            cells[place] = np.broadcast_to(values, self.ticks.shape)[:, chosen]
            return cells

        return Table(
            forward=Operations(*(column(values, forward) for values in (chunk, microbatch, input_slot))),
            backward=Operations(*(column(values, backward) for values in (chunk, microbatch, input_slot))),
            cotangent_slot=column(cotangent_slot, backward),
            arriving_input=column(sent_to, forward, at_receiver=True),
            arriving_cotangent=column(sent_to, backward[:-1], at_receiver=True),
        )

    @cached_property
    def _step_stages(self) -> np.ndarray:
        """The stage of each step of the route."""
        return np.array([self.owners[step.chunk] for step in route(len(self.owners))])

    @cached_property
    def _lane(self) -> np.ndarray:
        """[microbatches, steps]: how many earlier microbatches go the same way on the same stage in the same tick."""
        is_backward = [step.is_backward for step in route(len(self.owners))]
        place = (2 * (self.ticks * self.stages + self._step_stages) + is_backward).ravel()
        order = np.argsort(place, kind="stable")
        lane = np.empty_like(place)
        lane[order] = np.arange(place.size) - np.searchsorted(place[order], place[order])
        return lane.reshape(self.ticks.shape)


def _allocate(arrivals: np.ndarray, last_uses: np.ndarray) -> np.ndarray:
    """Return a slot for each value, using as few as possible. A value arrives after the passes of its tick."""
    slots = np.zeros(arrivals.size, np.int32)
    taken: list[tuple[int, int]] = []  # A heap of the last use and the slot.
    for index in np.argsort(arrivals, axis=None):
        has_free_slot = taken and taken[0][0] <= arrivals.flat[index]
        slots[index] = slot = heapq.heappop(taken)[1] if has_free_slot else len(taken)
        heapq.heappush(taken, (last_uses.flat[index], slot))
    return slots.reshape(arrivals.shape)


def one_forward_one_backward(stages: int, microbatches: int, chunks: int | None = None) -> Schedule:
    """Each microbatch turns back as soon as it reaches the last chunk, and nothing waits.

    `chunks` counts those of all stages, which take them in turn. If there are more chunks than stages, this is
    interleaved 1F1B: `stages` microbatches enter together, and the next enter when these have made all their rounds.
    """
    chunks = chunks or stages
    rounds = -(-chunks // stages)
    group, place = np.divmod(np.arange(microbatches), stages)
    entry = group * stages * rounds + place
    return Schedule(tuple(chunk % stages for chunk in range(chunks)), entry[:, None] + np.arange(2 * chunks - 1))


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All microbatches go forward before any comes back. A stage holds every input."""
    prompt = one_forward_one_backward(stages, microbatches)
    delay = [microbatches if step.is_backward else 0 for step in route(stages)]
    return Schedule(prompt.owners, prompt.ticks + delay)

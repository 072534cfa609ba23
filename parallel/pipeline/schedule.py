"""A pipeline's schedule: when each microbatch passes each chunk, and the table that the devices follow.

A chunk is a run of consecutive blocks, and the chunks are dealt to the stages in turn. In a tick each stage does one
forward and one backward pass, or leaves them out, and then all stages exchange their results. With a single pass a
tick, neighbours would be in opposite phases and every tick would last as long as a backward pass.
"""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from parallel.pipeline.costs import Work

IDLE = -1


class Passes(NamedTuple):
    """The passes in one direction. Each array is [ticks, stages], and IDLE where a stage has no pass."""

    chunk: np.ndarray
    microbatch: np.ndarray
    slot: np.ndarray
    """Where the chunk's input waits. The first chunk reads the batch instead."""


class Table(NamedTuple):
    """What each stage does in each tick. A cotangent needs no slot, as it is used in the tick after it arrives."""

    forward: Passes
    backward: Passes
    arriving_slot: np.ndarray
    """The slot for the input that arrives at the end of the tick."""


@dataclass(frozen=True)
class Schedule:
    """1F1B: a microbatch moves on by one chunk in every tick, and turns back as soon as it reaches the last.

    With more chunks than stages this is interleaved 1F1B. As many microbatches enter together as there are stages,
    and the next group enters when these have made all their rounds of the stages.
    """

    stages: int
    chunks: int
    """The number of chunks on all stages together."""
    microbatches: int
    gpipe: bool = False
    """Whether all microbatches go forward before any turns back. A stage then holds every input."""

    @property
    def owners(self) -> list[int]:
        """The stage that holds each chunk."""
        return [chunk % self.stages for chunk in range(self.chunks)]

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of stages of which the first sends inputs to the second, and gets cotangents back."""
        return sorted(set(pairwise(self.owners)))

    @property
    def depth(self) -> int:
        """The most inputs that a stage holds at once."""
        return int(self.table.arriving_slot.max()) + 1

    def chunks_of(self, stage: int) -> range:
        """Return the chunks that a stage holds."""
        return range(stage, self.chunks, self.stages)

    def duration(self, work: Work) -> float:
        """Return how long the schedule takes. The stages run in lockstep, so a tick lasts as long as its busiest."""
        forward_ticks, backward_ticks = self._ticks
        busy = np.zeros((backward_ticks.max() + 1, self.stages))
        busy[forward_ticks, self.owners[:-1]] += work.forward[:-1]
        busy[backward_ticks, self.owners] += work.backward
        return float(busy.max(1).sum() + len(busy) * work.exchange)

    def idle_share(self, work: Work) -> float:
        """Return the share of device time that is spent waiting or exchanging."""
        busy = self.microbatches * (sum(work.forward) + sum(work.backward)) / self.stages
        duration = self.duration(work)
        return max(0.0, 1 - busy / duration) if duration else 0.0

    @cached_property
    def table(self) -> Table:
        """The schedule by tick and stage."""
        forward_ticks, backward_ticks = self._ticks
        microbatch, chunk = np.mgrid[: self.microbatches, : self.chunks]
        # An input stays in its slot until the backward pass, which recomputes from it.
        slot = np.full(backward_ticks.shape, IDLE)
        for stage in range(self.stages):
            own = np.array([index for index in self.chunks_of(stage) if index > 0], int)
            slot[:, own] = _allocate(forward_ticks[:, own - 1], backward_ticks[:, own])

        def by_tick(ticks: np.ndarray, chunks: slice, values: np.ndarray) -> np.ndarray:
            """Rearrange some chunks' values from [microbatches, chunks] to [ticks, stages]."""
            cells = np.full((backward_ticks.max() + 1, self.stages), IDLE, np.int32)
            cells[ticks, self.owners[chunks]] = values[:, chunks]
            return cells

        every, senders, receivers = slice(None), slice(None, -1), slice(1, None)
        return Table(
            forward=Passes(*(by_tick(forward_ticks, senders, values) for values in (chunk, microbatch, slot))),
            backward=Passes(*(by_tick(backward_ticks, every, values) for values in (chunk, microbatch, slot))),
            arriving_slot=by_tick(forward_ticks, receivers, slot),
        )

    @cached_property
    def _ticks(self) -> tuple[np.ndarray, np.ndarray]:
        """The tick of each forward pass and of each backward pass, as [microbatches, chunks].

        Nothing reads the last chunk's value, so that chunk has no forward pass.
        """
        rounds, last = math.ceil(self.chunks / self.stages), self.chunks - 1
        group, place = np.divmod(np.arange(self.microbatches)[:, None], self.stages)
        entry = group * self.stages * rounds + place
        turn = entry + last + (self.microbatches if self.gpipe else 0)
        return entry + np.arange(last), turn + last - np.arange(self.chunks)


def _allocate(arrivals: np.ndarray, last_uses: np.ndarray) -> np.ndarray:
    """Return a slot for each value, using as few as possible. A value arrives after the passes of its tick."""
    slots = np.zeros(arrivals.size, np.int32)
    taken: list[tuple[int, int]] = []  # A heap of the last use and the slot.
    for index in np.argsort(arrivals, axis=None):
        has_free_slot = taken and taken[0][0] <= arrivals.flat[index]
        slots[index] = slot = heapq.heappop(taken)[1] if has_free_slot else len(taken)
        heapq.heappush(taken, (last_uses.flat[index], slot))
    return slots.reshape(arrivals.shape)

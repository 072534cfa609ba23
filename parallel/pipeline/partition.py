"""Cutting a chain into chunks, which the stages take in turn."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product

from parallel.errors import ParallelError
from parallel.pipeline.costs import FLOPS_PER_BYTE, Cost, work_of
from parallel.pipeline.fitting import RULES, fitted
from parallel.pipeline.schedule import Schedule, one_forward_one_backward

MICROBATCHES_PER_STAGE = 4
"""Cuts are judged with this many microbatches for each stage, so that they do not depend on the real number.

With fewer, a cut that shortens the pipeline's start can win although it overloads one stage for the rest of the step.
"""
INTERLEAVED_MICROBATCHES_PER_STAGE = 2
"""The same for an interleaved pipeline, whose purpose is to idle less with few microbatches."""
LEAST_GAIN = 0.002
"""A cut is moved only if that saves this share of the time."""
SEARCH_PASSES = 400_000
"""The search for an interleaved pipeline's cuts ends when it has scheduled this many passes, in a second or two."""
SHORTLIST = 1.1
"""That search skips cuts with which the regular schedule is slower than at its start by this factor."""
HEAVY_BYTES = 128e6
"""A stage with more weights than this is worth making lighter."""
WEIGHT_ALLOWANCE = 0.06
"""The share by which the busiest stage's work may grow to make a heavy stage lighter."""
LEAST_RELIEF = 0.2
"""That is done only if it takes off this share of the stage's weights."""


def automatic(costs: Sequence[Cost], stages: int, chunks: int) -> list[range]:
    """Return the range of blocks of each of `chunks` chunks, for a short step.

    Even chunks are only the start, since the step's length depends on which of them share a stage, and which a tick.
    """
    per_stage = MICROBATCHES_PER_STAGE if chunks == stages else INTERLEAVED_MICROBATCHES_PER_STAGE
    regular = one_forward_one_backward(stages, per_stage * stages, chunks)
    ranges = _quickest_regular(costs, balanced(costs, chunks), regular)
    return _lightened(costs, ranges) if chunks == stages else _quickest_fitted(costs, ranges, regular)


def stage_cost(costs: Sequence[Cost], stage: range) -> float:
    """Return the cost, in floating-point operations, of a stage that holds this range of blocks."""
    work = work_of(costs, [stage])
    traffic = sum(costs[edge].boundary for edge in (stage.start, stage.stop) if 0 < edge < len(costs))
    return work.forward[0] + work.backward[0] + FLOPS_PER_BYTE * traffic


def balanced(costs: Sequence[Cost], stages: int, weight_limit: float = math.inf) -> list[range]:
    """Return each stage's range of blocks, so that the busiest stage does least. Ties go to the most even split.

    No stage gets more than `weight_limit` bytes of weights, unless that is impossible.
    """
    stage_costs = {}
    for stop in range(len(costs) + 1):
        for start in range(stop):
            fits = _heaviest(costs, [range(start, stop)]) <= weight_limit
            stage_costs[start, stop] = stage_cost(costs, range(start, stop)) if fits else math.inf

    def best_split(add_stage: Callable[[float, float], float]) -> tuple[float, list[int]]:
        """Return the lowest score and its stages' edges. `add_stage(score, cost)` is the score with one more stage."""
        # Dynamic programming: best[n] is the best way to put the first n blocks on the stages so far.
        best = {0: (0.0, [0])}
        for _ in range(stages):
            previous, best = best, {}
            for stop in range(min(previous) + 1, len(costs) + 1):
                candidates = []
                for start, (score, edges) in previous.items():
                    if start < stop:
                        candidates.append((add_stage(score, stage_costs[start, stop]), [*edges, stop]))
                best[stop] = min(candidates)
        return best[len(costs)]

    busiest, _ = best_split(max)
    _, edges = best_split(lambda score, cost: score + cost**2 if cost <= busiest else math.inf)
    return _ranges(edges)


def _quickest_regular(costs: Sequence[Cost], ranges: list[range], regular: Schedule) -> list[range]:
    """Move cuts for as long as that shortens the regular schedule."""

    def duration(ranges: list[range]) -> float:
        return regular.duration(work_of(costs, ranges))

    while True:
        best = min(_neighbours(ranges), key=duration, default=ranges)
        if duration(best) >= (1 - LEAST_GAIN) * duration(ranges):
            return ranges
        ranges = best


def _quickest_fitted(costs: Sequence[Cost], start: list[range], regular: Schedule) -> list[range]:
    """Search for the cuts with the shortest fitted schedule, always going on from the best unexplored ones."""
    trials = SEARCH_PASSES // (regular.ticks.size * len(RULES))
    slowest = SHORTLIST * regular.duration(work_of(costs, start))
    durations: dict[tuple[range, ...], float] = {}
    unexplored, candidates = [], [start]
    while len(durations) < trials:
        by_promise = sorted(
            (regular.duration(work_of(costs, ranges)), index) for index, ranges in enumerate(candidates)
        )
        for regular_duration, index in by_promise:
            ranges = tuple(candidates[index])
            if ranges not in durations and regular_duration <= slowest and len(durations) < trials:
                work = work_of(costs, ranges)
                durations[ranges] = fitted(regular.stages, len(regular.ticks), work).duration(work)
                unexplored.append(ranges)
        if not unexplored:
            break
        unexplored.sort(key=durations.__getitem__)
        candidates = list(_neighbours(unexplored.pop(0)))
    return list(min(durations, key=durations.__getitem__, default=start))


def _neighbours(ranges: Sequence[range]) -> Iterator[list[range]]:
    """Yield the partitions in which one cut has moved anywhere, or several adjacent cuts by one block."""
    edges = [*(part.start for part in ranges), ranges[-1].stop]
    for first in range(1, len(ranges)):
        for edge in range(edges[-1]):
            if edge not in edges:
                yield _ranges(sorted([*edges[:first], edge, *edges[first + 1 :]]))
        for stop, shift in product(range(first + 2, len(edges)), (-1, 1)):
            shifted = _ranges([*edges[:first], *(edge + shift for edge in edges[first:stop]), *edges[stop:]])
            if all(shifted):
                yield shifted


def _lightened(costs: Sequence[Cost], ranges: list[range]) -> list[range]:
    """Take weights off the heaviest stage for as long as it is heavy and the work stays nearly as well balanced."""

    def busiest(ranges: list[range]) -> float:
        return max(stage_cost(costs, part) for part in ranges)

    allowed, lightest = (1 + WEIGHT_ALLOWANCE) * busiest(ranges), ranges
    while (heaviest := _heaviest(costs, lightest)) > HEAVY_BYTES:
        lighter = balanced(costs, len(ranges), weight_limit=heaviest - 1)
        if _heaviest(costs, lighter) >= heaviest or busiest(lighter) > allowed:
            break
        lightest = lighter
    return lightest if heaviest <= (1 - LEAST_RELIEF) * _heaviest(costs, ranges) else ranges


def _heaviest(costs: Sequence[Cost], ranges: Sequence[range]) -> int:
    return max(sum(costs[index].weight_bytes for index in part) for part in ranges)


def chunk_count(blocks: int, stages: int, rounds: int) -> int:
    """Return the number of chunks in all, for `rounds` on each stage. A short chain leaves the last round unfilled."""
    if stages > blocks:
        raise ParallelError(f"A chain of {blocks} blocks cannot fill {stages} stages. Use at most {blocks}.")
    if rounds > (most := math.ceil(blocks / stages)):
        raise ParallelError(
            f"A chain of {blocks} blocks on {stages} stages cannot give a stage {rounds} chunks. Use at most {most}."
        )
    return min(blocks, stages * rounds)


def at_cuts(names: Sequence[str], cuts: Sequence[str], stages: int, chunks: int | None = None) -> list[range]:
    """Return each chunk's range of the blocks in `names`. `cuts` names the first block of each chunk but the first."""
    if isinstance(cuts, str):
        raise ParallelError(f"The cuts must be a list of block names, such as [{cuts!r}].")
    chunks = chunks or stages
    if len(cuts) != chunks - 1:
        parts = f"{stages} stages" if chunks == stages else f"{chunks} chunks on {stages} stages"
        raise ParallelError(f"{parts} need {chunks - 1} cuts, not {len(cuts)}: {list(cuts)}.")
    for cut in cuts:
        if cut not in names:
            close = difflib.get_close_matches(cut, names, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ParallelError(f"There is no block {cut} to cut at.{hint} The blocks are {', '.join(names)}.")
    ranges = _ranges([0, *map(names.index, cuts), len(names)])
    if not all(ranges):
        part = "stage" if chunks == stages else "chunk"
        raise ParallelError(
            f"The cuts {list(cuts)} leave a {part} empty. Give them in this order, after the first: {', '.join(names)}."
        )
    return ranges


def _ranges(edges: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(edges)]

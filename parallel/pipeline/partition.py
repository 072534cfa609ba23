"""Cutting a chain into chunks, which the stages take in turn."""

import difflib
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from parallel.errors import ParallelError
from parallel.pipeline.costs import FLOPS_PER_BYTE, Cost, work_of

HEAVY_BYTES = 128e6
"""A stage with more weights than this is worth making lighter."""
WEIGHT_ALLOWANCE = 0.06
"""The share by which the busiest stage's work may grow to make a heavy stage lighter."""
LEAST_RELIEF = 0.2
"""That is done only if it takes off this share of the stage's weights."""


def automatic(costs: Sequence[Cost], stages: int, chunks: int) -> list[range]:
    """Return the range of blocks of each of `chunks` chunks, which cost about the same."""
    ranges = balanced(costs, chunks)
    return _lightened(costs, ranges) if chunks == stages else ranges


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


def at_cuts(names: Sequence[str], cuts: Sequence[str], stages: int, chunks: int) -> list[range]:
    """Return each chunk's range of the blocks in `names`. `cuts` names the first block of each chunk but the first."""
    if isinstance(cuts, str):
        raise ParallelError(f"The cuts must be a list of block names, such as [{cuts!r}].")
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

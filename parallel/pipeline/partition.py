"""Cutting a chain into stages."""

import difflib
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from parallel.errors import ParallelError

FLOPS_PER_BYTE = 100
"""Sending one byte to the next stage is assumed to take as long as this many floating-point operations."""


class Cost(NamedTuple):
    """The estimated cost of one block, for one microbatch."""

    forward: float
    """Floating-point operations to compute the block's value."""
    backward: float
    """Floating-point operations for its gradients, loss and report, including the recomputed forward pass."""
    boundary: float
    """Bytes that cross a cut just before the block: its input, and the cotangent that it sends back."""


def stage_cost(costs: Sequence[Cost], stage: range) -> float:
    """Return the cost, in floating-point operations, of a stage that holds this range of blocks."""
    own = costs[stage.start : stage.stop]
    is_first, is_last = stage.start == 0, stage.stop == len(costs)
    # The last stage needs no separate forward pass, since nothing waits for its value.
    operations = sum(cost.backward + (0 if is_last else cost.forward) for cost in own)
    traffic = (0 if is_first else own[0].boundary) + (0 if is_last else costs[stage.stop].boundary)
    return operations + FLOPS_PER_BYTE * traffic


def balanced(costs: Sequence[Cost], stages: int) -> list[range]:
    """Return each stage's range of blocks, so that the busiest stage does least. Ties go to the most even split."""
    if stages > len(costs):
        raise ParallelError(f"A chain of {len(costs)} blocks cannot fill {stages} stages. Use at most {len(costs)}.")
    stage_costs = {}
    for stop in range(len(costs) + 1):
        for start in range(stop):
            stage_costs[start, stop] = stage_cost(costs, range(start, stop))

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


def at_cuts(names: Sequence[str], cuts: Sequence[str], stages: int) -> list[range]:
    """Return each stage's range of the blocks in `names`. `cuts` names the first block of each stage but the first."""
    if isinstance(cuts, str):
        raise ParallelError(f"The cuts must be a list of block names, such as [{cuts!r}].")
    if len(cuts) != stages - 1:
        raise ParallelError(f"{stages} stages need {stages - 1} cuts, not {len(cuts)}: {list(cuts)}.")
    for cut in cuts:
        if cut not in names:
            close = difflib.get_close_matches(cut, names, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ParallelError(f"There is no block {cut} to cut at.{hint} The blocks are {', '.join(names)}.")
    ranges = _ranges([0, *map(names.index, cuts), len(names)])
    if not all(ranges):
        raise ParallelError(
            f"The cuts {list(cuts)} leave a stage empty. Give them in this order, after the first: {', '.join(names)}."
        )
    return ranges


def _ranges(edges: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(edges)]

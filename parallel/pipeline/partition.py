"""Cutting a chain into stages."""

import difflib
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from parallel.errors import ParallelError

FLOPS_A_BYTE = 100
"""What sending one byte to a neighbour is taken to cost."""


class Cost(NamedTuple):
    """Of one block, for one microbatch."""

    forward: float
    """Operations for its value alone."""
    backward: float
    """Operations for its gradients, losses and reports, starting again from its input."""
    boundary: float
    """Bytes of its input and of the cotangent that it sends back."""


def stage_cost(costs: Sequence[Cost], stage: range) -> float:
    """The last stage needs no forward pass of its own: nothing waits for its value."""
    own, last = costs[stage.start : stage.stop], stage.stop == len(costs)
    traffic = (own[0].boundary if stage.start else 0) + (0 if last else costs[stage.stop].boundary)
    return sum(cost.backward + (0 if last else cost.forward) for cost in own) + FLOPS_A_BYTE * traffic


def balanced(costs: Sequence[Cost], stages: int) -> list[range]:
    """The cut whose busiest stage does least, and among those the one that is most even."""
    if stages > len(costs):
        raise ParallelError(f"A chain of {len(costs)} blocks cannot fill {stages} stages. Use at most {len(costs)}.")
    table = {(a, b): stage_cost(costs, range(a, b)) for b in range(len(costs) + 1) for a in range(b)}

    def best(extend: Callable[[float, float], float]) -> tuple[float, list[int]]:
        ways = {0: (0.0, [0])}
        for _ in range(stages):
            ways = {
                b: min((extend(score, table[a, b]), [*cuts, b]) for a, (score, cuts) in ways.items() if a < b)
                for b in range(min(ways) + 1, len(costs) + 1)
            }
        return ways[len(costs)]

    busiest = best(max)[0]
    return _ranges(best(lambda score, cost: score + cost**2 if cost <= busiest else math.inf)[1])


def at_cuts(names: Sequence[str], cuts: Sequence[str], stages: int) -> list[range]:
    """`cuts` names the first block of each stage but the first."""
    if isinstance(cuts, str):
        raise ParallelError(f"The cuts must be a list of block names, such as [{cuts!r}].")
    if len(cuts) != stages - 1:
        raise ParallelError(f"{stages} stages need {stages - 1} cuts, not {len(cuts)}: {list(cuts)}.")
    for cut in cuts:
        if cut not in names:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(cut, names, n=1))
            raise ParallelError(f"There is no block {cut} to cut at.{hint} The blocks are {', '.join(names)}.")
    ranges = _ranges([0, *map(names.index, cuts), len(names)])
    if not all(ranges):
        raise ParallelError(
            f"The cuts {list(cuts)} leave a stage empty. Give them in this order, after the first: {', '.join(names)}."
        )
    return ranges


def _ranges(edges: Sequence[int]) -> list[range]:
    return [range(a, b) for a, b in pairwise(edges)]

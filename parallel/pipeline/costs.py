"""What blocks and chunks cost. Time is measured in floating-point operations."""

from collections.abc import Sequence
from typing import NamedTuple

FLOPS_PER_BYTE = 100
"""Sending one byte to the next stage is assumed to take as long as this many floating-point operations."""


class Cost(NamedTuple):
    """The estimated cost of one block, for one microbatch."""

    forward: float
    """Floating-point operations to compute the block's value."""
    backward: float
    """Floating-point operations for its gradients, loss and report, including what they need of the forward pass."""
    boundary: float
    """Bytes that cross a cut just before the block: its input, and the cotangent that it sends back."""
    recomputed: float = 0
    """The rest of the forward pass, which the backward pass repeats only if a later block of its chunk follows."""
    weight_bytes: int = 0


class Work(NamedTuple):
    """The estimated cost of a chain that is cut into chunks, for one microbatch."""

    forward: list[float]
    """The forward pass of each chunk."""
    backward: list[float]
    """The backward pass of each chunk, including what it recomputes."""
    exchange: float = 0
    """The sending that ends every tick. Each buffer has the size of the largest boundary."""


def work_of(costs: Sequence[Cost], chunks: Sequence[range]) -> Work:
    """Return the work of chunks that hold these ranges of blocks."""
    forward, backward = [], []
    for chunk in chunks:
        own = costs[chunk.start : chunk.stop]
        # The last chunk needs no separate forward pass, since nothing waits for its value.
        forward.append(0 if chunk.stop == len(costs) else sum(cost.forward for cost in own))
        backward.append(sum(cost.backward for cost in own) + sum(cost.recomputed for cost in own[:-1]))
    largest_boundary = max((costs[chunk.start].boundary for chunk in chunks[1:]), default=0)
    return Work(forward, backward, FLOPS_PER_BYTE * largest_boundary)

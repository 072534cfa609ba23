"""Meshes, pipeline parallelism and collectives, for any JAX model."""

from parallel.collectives.groups import Group, axis_group, new_group
from parallel.collectives.operations import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    reduce,
    reduce_scatter,
    scatter,
    send_recv,
)
from parallel.errors import ParallelError
from parallel.mesh import make_mesh
from parallel.pipeline.blocks import Backward, Block, Context, Output, block
from parallel.pipeline.pipeline import Pipeline
from parallel.runtime.host import barrier, wait

__all__ = [
    "Backward", "Block", "Context", "Group", "Output", "ParallelError", "Pipeline", "all_gather", "all_reduce",
    "all_to_all", "axis_group", "barrier", "block", "broadcast", "make_mesh", "new_group", "reduce", "reduce_scatter",
    "scatter", "send_recv", "wait",
]  # fmt: skip

"""Everything about devices, for any JAX model."""

from parallel.blocks import Backward, Block, Context, Output, block
from parallel.errors import ParallelError
from parallel.mesh import make_mesh
from parallel.pipeline import Pipeline

__all__ = ["Backward", "Block", "Context", "Output", "ParallelError", "Pipeline", "block", "make_mesh"]

"""Gradients of a chain of blocks over data shards and microbatches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from parallel.blocks import Block, Context, PyTree, run
from parallel.mesh import DATA


class Result(NamedTuple):
    loss: jax.Array
    grads: PyTree
    reports: dict[str, PyTree]


class Pipeline:
    def __init__(self, blocks: Sequence[Block], mesh: Mesh, microbatches: int = 1) -> None:
        self.blocks, self.mesh, self.microbatches = blocks, mesh, microbatches

    def __call__(self, params: Mapping[str, PyTree], batch: PyTree, shared: PyTree = None) -> Result:
        def on_device(params: Mapping[str, PyTree], batch: PyTree, shared: PyTree) -> Result:
            def one(piece: PyTree) -> Result:
                back = run(self.blocks, params, piece, Context(piece, shared))[1](None)
                return Result(back.loss, back.grads, back.report)

            if self.microbatches == 1:
                total = one(batch)
            else:
                pieces = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, *x.shape[1:]), batch)
                zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, jax.tree.map(lambda x: x[0], pieces)))
                total, _ = jax.lax.scan(
                    lambda total, piece: (jax.tree.map(jnp.add, total, one(piece)), None), zeros, pieces
                )
            return jax.tree.map(lambda x: jax.lax.pmean(x / self.microbatches, DATA), total)

        return jax.shard_map(on_device, mesh=self.mesh, in_specs=(P(), P(DATA), P()), out_specs=P(), check_vma=False)(
            params, batch, shared
        )

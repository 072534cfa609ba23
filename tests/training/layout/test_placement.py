"""With stages, each block's weights, moments and averages live on its stage alone."""

import jax
import numpy as np
import pytest

from codec.config import resolve
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from parallel.pipeline.packing import bytes_of
from tests.support.cases import assert_close, assert_identical
from tests.support.layouts import sampler, take
from tests.training.layout.test_local_steps import SHALLOW


def step_of(preset, phase, *overrides):
    config = resolve(preset, ["mesh.data=1", *overrides])
    return build_step(config, meshes.mesh_for(config), phase)


def bytes_a_device(step):
    def own(shape, sharding):
        return np.prod(sharding.shard_shape(shape.shape)) * shape.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(own, step.placed_shapes, step.shardings)))


def test_a_state_comes_back_from_the_stages_whole_with_a_discriminator_that_has_not_started():
    mesh = "mesh.data=3", "mesh.stages=2", "mesh.shard_optimizer=true", "train.batch_size=3"
    step = step_of("tiny", Phase.RECONSTRUCTION, *SHALLOW, *mesh)
    random = np.random.default_rng(0)
    whole = jax.tree.map(lambda x: (1 + x.ndim * random.random(x.shape)).astype(x.dtype), step.state_shapes)
    assert_identical(step.gather(step.place(whole)), whole)
    assert bytes_a_device(step) < 0.6 * bytes_of(whole)


@pytest.mark.slow
def test_no_stage_of_four_holds_more_than_half_of_dacs_state():
    step = step_of("dac_44khz", Phase.ADVERSARIAL, "mesh.stages=4", "mesh.microbatches=8")
    print(f"{bytes_a_device(step) / 1e6:,.0f} of {bytes_of(step.state_shapes) / 1e6:,.0f} MB")
    assert bytes_a_device(step) <= bytes_of(step.state_shapes) / 2


@pytest.mark.slow
def test_clipping_muon_decay_and_sharded_moments_act_on_stages_as_on_one_device():
    recipe = [*SHALLOW, "optimizer.name=muon", "optimizer.weight_decay=0.1", "optimizer.clip_norm=1e-3"]
    recipe += ["optimizer.discriminator_clip_norm=1e-4"]
    first = state.initial(resolve("tiny", recipe), sampler())
    first = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, first)

    @jax.enable_x64(True)
    def change(*mesh):
        step, current = step_of("tiny", Phase.ADVERSARIAL, *recipe, "train.precision=float64", *mesh), first
        for number in (1, 1, 2, 3):
            current, metrics = take(step, current, number)
        assert metrics["train/gradient_norm"] > 1e-3
        return jax.tree.map(np.subtract, to_host(step.gather(current)), first), to_host(metrics)

    assert_close(change("mesh.data=2", "mesh.stages=3", "mesh.shard_optimizer=true"), change(), 1e-5)

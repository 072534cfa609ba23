"""DAC's and Mimi's own recipes take the same five float64 steps in any layout, and on several processes."""

import pickle
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

import parallel
from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.support.cases import assert_close
from tests.support.layouts import take
from tests.support.processes import started

pytestmark = pytest.mark.slow

# The tiny presets with one stride, since most of the time goes to compiling each layer.
SHALLOW = {
    "dac_tiny": ["model.strides=[20]", "loss.mel_windows=[32,128]"],
    "mimi_tiny": ["model.strides=[64]", "model.transformer_layers=1", "discriminator.windows=[64]"],
}
ON_TWO_PROCESSES = {"dac_tiny": ["mesh.data=2"], "mimi_tiny": ["mesh.stages=2", "mesh.microbatches=2"]}


def config_of(preset, *overrides):
    return resolve(preset, [*SHALLOW[preset], "mesh.data=1", *overrides])


@cache
def sampler_of(preset):
    return ClipSampler(sources.index(str(SAMPLE)).recordings, config_of(preset))


@jax.enable_x64(True)
def five_steps(preset, first, *mesh):
    """How the state changed, and each step's metrics."""
    config, history = config_of(preset, "train.precision=float64", *mesh), []
    step, audio = build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL), sampler_of(preset).batch
    step.compile()
    parallel.barrier()
    everything = range(config.train.batch_size)
    current = take(step, first, 1, audio(1, everything))[0] if config.loss.balancer else first
    for number in range(1, 6):
        current, metrics = take(step, current, number, audio(number, everything))
        history.append(to_host(metrics))
    return jax.tree.map(np.subtract, to_host(step.gather(current)), first), history


@cache
def on_one_device(preset):
    first = state.initial(config_of(preset), sampler_of(preset))
    first = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, first)
    change, history = five_steps(preset, first)
    assert all(leaf.any() for leaf in jax.tree.leaves(change.generator)) and not change.skipped
    # Under the hinge loss, the two gradients of the last bias cancel while all scores lie between -1 and 1.
    assert all(layer["kernel"].any() for network in change.discriminator.values() for layer in network.values())
    assert len({float(metrics["codebook/active"]) for metrics in history}) > 1
    return first, (change, history)


def test_dacs_recipe_takes_the_same_steps_on_shards_stages_and_microbatches():
    first, expected = on_one_device("dac_tiny")
    divided = five_steps("dac_tiny", first, "mesh.data=2", "mesh.stages=2", "mesh.microbatches=2")
    assert_close(divided, expected, 1e-5)


@pytest.mark.parametrize("preset", SHALLOW)
def test_two_processes_take_the_steps_of_one_device(preset, tmp_path):
    (tmp_path / "expected").write_bytes(pickle.dumps(on_one_device(preset)))
    with started(tmp_path, [["recipe", preset, tmp_path / "expected"]] * 2) as processes:
        assert [process.finish(900) for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert all("agrees on 2 processes" in process.output for process in processes)


def main(preset, known):
    """What each of the two processes runs."""
    first, expected = pickle.loads(Path(known).read_bytes())
    assert_close(five_steps(preset, first, *ON_TWO_PROCESSES[preset]), expected, 1e-5)
    print(f"agrees on {jax.process_count()} processes")

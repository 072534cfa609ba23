"""`mesh.sync_every`: data shards that step on their own, and now and then sync."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.runs.checkpoints import Checkpoints
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.step import Step
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from codec.training.report.display import Display
from parallel import make_mesh
from parallel.mesh import on_each_device, to_host
from parallel.replicas import REPLICA, average_replicas, mesh_of_replicas
from tests.support.cases import assert_close, assert_identical
from tests.support.layouts import FAR, take
from tests.support.processes import started
from tests.support.runs import stop_after

slow = pytest.mark.slow
SHALLOW = ["model.strides=[20]", "model.lstm_layers=0", "model.residual_layers=0", "model.norm=none"]
SHALLOW += ["loss.mel_windows=[64]", "discriminator.windows=[64]"]


def step_of(*overrides):
    config = resolve("tiny", [*SHALLOW, *overrides])
    return build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)


def agreed(tree, rounded):
    mesh = mesh_of_replicas(make_mesh(3))
    return to_host(
        jax.jit(on_each_device(mesh, lambda own: average_replicas(own, rounded), P(REPLICA), P(REPLICA)))(tree)
    )


def test_replicas_agree_on_the_mean_and_keep_what_they_share_exactly():
    own = np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32)
    tree = {"own": own, "frozen": own[[0, 0, 0], :7], "count": np.int32([4, 6, 5])}
    exact, rounded = agreed(tree, False), agreed(tree, True)
    assert_identical(exact["frozen"], tree["frozen"])
    for result, tolerance in ((exact, 1e-6), (rounded, 2e-2)):
        assert result["count"].tolist() == [6, 6, 6] and (result["own"] == result["own"][0]).all()
        np.testing.assert_allclose(result["own"][0], own.mean(0), atol=tolerance)


def test_one_data_shard_or_a_sync_after_every_step_is_the_ordinary_step():
    assert type(step_of("mesh.data=2", "mesh.sync_every=1")) is Step
    assert type(step_of("mesh.data=1", "mesh.sync_every=8")) is Step


def test_whatever_needs_one_state_brings_about_a_sync():
    periods = "train.checkpoint_every=13", "train.validate_every=0", "train.keep_every=21", "train.steps=27"
    step = step_of("mesh.data=2", "mesh.sync_every=8", "discriminator.start_step=6", *periods)
    assert [number for number in range(1, 28) if step.syncs_after(number)] == [5, 8, 13, 16, 21, 24, 26, 27]


def test_settings_without_effect_and_extra_syncs_are_pointed_out(capsys):
    def notes(shards, *overrides):
        meshes.explain_settings(resolve("tiny", overrides), make_mesh(shards), Display())
        return capsys.readouterr().out

    assert notes(2) == ""
    assert "no effect with one stage" in notes(2, "mesh.schedule=interleaved")
    assert "no effect with one data shard" in (alone := notes(1, "mesh.sync_every=7")) and "differs" not in alone
    assert "The result differs" in (even := notes(2, "mesh.sync_every=4")) and "Warning" not in even
    assert "also sync for train.validate_every=10," in notes(2, "mesh.sync_every=4", "train.validate_every=10")


def test_sharded_moments_are_refused(refused):
    assert "drop shard_optimizer" in refused("train", "tiny", "mesh.sync_every=2", "mesh.shard_optimizer=true")


def _within_a_device(line):
    """Whether a collective's groups have one device each, in any of the three ways that XLA writes groups."""
    if named := re.search(r"replica_groups=mesh\[(.*?)\] \{(.*?)\}", line):
        return all(f"{axis}=1," in f"{named[1]}," for axis in named[2].split(","))
    return bool(re.search(r"replica_groups=(\{\{0\},|\[\d+,1\])", line))


def bytes_exchanged(compiled):
    """What a device sends in a program's collectives, in units that leave out the factor (devices - 1) / devices."""
    total = 0
    for line in compiled.as_text().splitlines():
        match = re.search(r"= (.*?) (all-[\w-]+|collective-permute|reduce-scatter)\(", line)
        if not match or _within_a_device(line):
            continue
        result, kind = match.groups()
        for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", result):
            size = int(bits) // 8 * int(np.prod([int(length) for length in shape.split(",") if length]))
            total += size * (2 if kind == "all-reduce" else 1)
    return total


@slow
@jax.enable_x64(True)
@pytest.mark.parametrize("stages", [1, 2])
def test_replicas_take_their_own_steps_and_are_their_mean_after_a_sync(stages):
    # In `alone`, each shard's half of the batch is the whole batch.
    alone = step_of("mesh.data=1", "train.batch_size=4", "quantizer.replace_below=0", "train.precision=float64")
    local = step_of("mesh.data=2", f"mesh.stages={stages}", "mesh.sync_every=3", "train.precision=float64")
    sampler = ClipSampler(sources.index(str(SAMPLE)).recordings, local.config)
    with jax.enable_x64(False):
        first = state.initial(resolve("tiny", SHALLOW), sampler)
    first = jax.tree.map(lambda x: np.array(x, float if x.dtype.kind == "f" else None), first)
    first.quantizer["codebook"]["centroids"][:, 0] = FAR
    first.quantizer["ema"]["usage"][:, 0], first.quantizer["ema"]["sums"][:, 0] = 1e-4, 1e-4 * FAR

    def after_three_steps(step, rows):
        current, replaced = first, []
        for number in (1, 1, 2, 3):  # The first call only measures for the balancer.
            current, metrics = take(step, current, number, sampler.batch(number, rows))
            replaced.append(metrics["codebook/replaced"].item())
        return current, replaced

    halves = [to_host(after_three_steps(alone, rows)[0]) for rows in (range(4), range(4, 8))]
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *halves)
    replicas, replaced = after_three_steps(local, range(8))
    for leaf in jax.tree.leaves(to_host(replicas)):
        assert leaf[0].tobytes() == leaf[1].tobytes()
    synced = to_host(local.gather(replicas))

    def change(new):
        return jax.tree.map(np.subtract, (new.generator, new.discriminator), (first.generator, first.discriminator))

    assert_close(change(synced), change(mean), 1e-6, floor=1e-3)
    assert_close(synced.balancer, mean.balancer, 1e-6)
    assert_close(synced.generator_optimizer, mean.generator_optimizer, 2e-2)
    assert_close(synced.average.generator, synced.generator, 1e-9)
    assert synced.average.weight == pytest.approx(mean.average.weight)
    assert replaced[:3] == [0, 0, 0] and replaced[3] > 0
    assert np.abs(synced.quantizer["codebook"]["centroids"][0, 0]).max() < FAR / 10
    alive = mean.quantizer["ema"]["usage"] > 0.11 * mean.quantizer["ema"]["usage"].mean(-1, keepdims=True)
    assert_close(synced.quantizer["ema"]["sums"][alive], mean.quantizer["ema"]["sums"][alive], 1e-6)


@slow
def test_shards_exchange_nothing_between_syncs_and_a_quarter_as_much_in_all():
    local, ordinary = step_of("mesh.data=2", "mesh.sync_every=8"), step_of("mesh.data=2")
    assert bytes_exchanged(local.compile()) == 0
    assert 0 < bytes_exchanged(local.compile_sync()) <= 8 * bytes_exchanged(ordinary.compile()) / 4


def checkpoint(folder, config):
    return Checkpoints(Path(folder, "checkpoints")).read_newest(state.shapes(config))


@slow
def test_a_run_stops_at_a_sync_and_resumes_exactly_or_in_another_layout(recipe, ok, run, monkeypatch):
    settings = ["mesh.data=2", "mesh.stages=2", "mesh.sync_every=3", "discriminator.start_step=5", "train.steps=9"]
    settings += ["train.checkpoint_every=100", "train.validate_every=0"]
    assert "The result differs" in ok("train", recipe, *settings, "--out", "whole")
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        output = run("train", recipe, *settings, "--out", "broken")[1]
        assert output.count("Stopping at step 3,") == 1 and "Saved step 3" in output
    ok("train", "broken")
    config = resolve(recipe, settings)
    assert_identical(checkpoint("broken", config), checkpoint("whole", config))
    assert "Resuming from step 9" in ok("train", "whole", "mesh.data=1", "mesh.stages=1", "train.steps=10")


@slow
def test_two_processes_stop_together_at_the_next_sync(tmp_path):
    settings = [*SHALLOW, "discriminator.start_step=null", "mesh.sync_every=4", "train.checkpoint_every=4"]
    command = ["tiny", *settings, "train.steps=16", "train.validate_every=0", "--out", tmp_path / "run"]
    with started(tmp_path, [["healthy", *command], ["SIGTERM@6", *command]]) as processes:
        assert [process.finish() for process in processes] == [143, 143], processes[0].output + processes[1].output
    assert "Saved step 8" in processes[0].output

"""The number of microbatches that a run takes when its config names none."""

from types import SimpleNamespace

import jax
import pytest

from codec.config import resolve
from codec.training.codec.task import CodecTask
from codec.training.layout import compiling, memory, meshes, microbatches
from codec.training.layout.mesh_step import MeshStep


def chosen(preset, *overrides):
    config = resolve(preset, ["mesh.data=1", *overrides])
    return microbatches.preferred(config, meshes.mesh_for(config))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (["tiny"], 1),
        (["tiny", "mesh.microbatches=4"], 4),
        (["tiny", "mesh.stages=2", "train.batch_size=32"], 8),
        (["tiny", "mesh.stages=2", "train.batch_size=18"], 9),
        (["tiny", "mesh.stages=4", "train.batch_size=7"], 7),
        (["encodec_24khz"], 64),
        (["encodec_24khz", "mesh.data=4"], 16),
        (["encodec_24khz", "mesh.microbatches=1"], 1),
    ],
)
def test_a_cpu_takes_what_fits_its_cache_and_keeps_stages_busy(settings, count):
    assert chosen(*settings) == count


def test_more_microbatches_divide_the_clips_and_never_replace_the_users_number():
    config = resolve("tiny", ["mesh.data=1", "train.batch_size=12"])
    mesh = meshes.mesh_for(config)
    tried = [(1, 1.01), (1, 4.5), (4, 1.01), (2, 100), (12, 1.01)]
    assert [microbatches.more(config, mesh, *attempt) for attempt in tried] == [2, 6, 6, 12, None]
    assert microbatches.more(microbatches.fixed(config, 1), mesh, 1, 2) is None


@pytest.mark.slow
def test_a_run_that_does_not_fit_goes_on_in_more_microbatches(recipe, ok, refused, monkeypatch):
    config = resolve(recipe, [])
    whole = memory.of_step(CodecTask(config).step(meshes.mesh_for(config), 1).compile(), 1)
    monkeypatch.setattr(compiling.memory, "host_bytes", lambda: whole.host + whole.device - 1)
    monkeypatch.setattr(memory, "check", lambda needs: None)
    assert "is for the compiled step" in refused("train", recipe, "mesh.microbatches=1")
    output = ok("train", recipe)
    assert "x 1 microbatch on" in output and "That does not fit in memory." in output
    assert "x 2 microbatches on" in output


def attempts(monkeypatch, gigabytes, *overrides):
    """The numbers that are compiled for a device of 10 GB, on which a step takes `gigabytes(microbatches)`."""
    tried = []

    def compile_(step):
        tried.append(step.microbatches)
        return gigabytes(step.microbatches)

    def traced(step):
        return SimpleNamespace(lower=lambda: SimpleNamespace(compile=lambda: compile_(step)))

    monkeypatch.setattr(MeshStep, "traced", property(traced))
    monkeypatch.setattr(memory, "of_step", lambda size, devices: memory.Need("the step", "", 0, size * 1e9))
    monkeypatch.setattr(microbatches, "_CACHED_VALUES", 1 << 60)
    task = CodecTask(resolve("tiny", ["mesh.data=1", *overrides]))
    compiling.compiled_step(task, task.mesh(), 1, print, memory.Accelerator("card", 10e9))
    return tried


def test_a_step_leaves_a_tenth_of_the_memory_free_where_it_can(monkeypatch):
    assert attempts(monkeypatch, lambda count: 8.9 / count) == [1]
    assert attempts(monkeypatch, lambda count: 9.5 / count) == [1, 2]
    assert attempts(monkeypatch, lambda count: 9.5, "mesh.microbatches=1") == [1]


def test_a_step_that_is_far_too_large_is_not_compiled(monkeypatch):
    assert attempts(monkeypatch, lambda count: 1, "train.batch_size=65536")[0] > 1


def test_an_autotuner_without_memory_gets_more_microbatches(monkeypatch):
    def gigabytes(count):
        if count == 1:
            raise jax.errors.JaxRuntimeError("NOT_FOUND: Autotuning failed for HLO: No valid config found!")
        return 1

    assert attempts(monkeypatch, gigabytes) == [1, 2]

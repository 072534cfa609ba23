"""Several real processes: they agree with one device, and whatever goes wrong they end with a message."""

import os
import pickle
import re
import time

import pytest

from benchmarks.kills import survives, wait_until
from codec.config import resolve
from codec.data import SAMPLE
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import steps_in
from codec.training.codec import state
from tests.support import layouts
from tests.support.cases import assert_close, assert_identical
from tests.support.processes import free_port, started

slow = pytest.mark.slow
DEADLINE = 8
SETTINGS = ["train.steps=12", "train.checkpoint_every=4", "train.validate_every=0", "discriminator.start_step=null"]
SMALL = [
    "tiny",
    *SETTINGS,
    "model.lstm_layers=0",
    "model.residual_layers=0",
    "model.norm=none",
    "loss.mel_windows=[64]",
]


def command(role, folder, *more):
    # A short deadline only where a test waits for it: under load, a healthy start can take longer.
    return [role, *SMALL, "--out", folder / "run", *more]


def weights(folder):
    return Checkpoints(folder / "run" / "checkpoints").read_newest(state.shapes(resolve(SMALL[0], SMALL[1:])))


def finish(folder, **options):
    with started(folder, [command("healthy", folder)] * 2, **options) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
        return processes[0].output


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("unbroken"), free_port()
    flags = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", 2, "--process-id"]
    with started(
        folder, [command("healthy", folder, *flags, index) for index in (0, 1)], variables=[{}, {}]
    ) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert "2 data shards" in processes[0].output and "Training on" not in processes[1].output
    return weights(folder)


@slow
def test_collectives_match_numpy_across_two_processes(tmp_path):
    with started(tmp_path, [["collectives"]] * 2, devices=2) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert "process 1 did not reach the barrier within 1 s" in processes[0].output


def assert_two_processes_agree_with_one_device(tmp_path, meshes):
    precision = "float64"
    known = {precision: layouts.on_one_device(precision), "initial": layouts._initial()}
    (tmp_path / "expected").write_bytes(pickle.dumps(known))
    arguments = ["layouts", tmp_path / "expected", *(f"{mesh},train.precision={precision}" for mesh in meshes)]
    with started(tmp_path, [arguments] * 2, devices=2) as processes:
        assert [process.finish(900) for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert all(process.output.count("agrees") == len(meshes) for process in processes)


@slow
def test_two_processes_of_two_devices_take_the_step_of_one_device(tmp_path):
    meshes = ["mesh.data=4", "mesh.stages=4,mesh.microbatches=8", "mesh.data=4,mesh.shard_optimizer=true"]
    assert_two_processes_agree_with_one_device(tmp_path, meshes)


@slow
def test_an_interleaved_pipeline_through_two_processes_does_too(tmp_path):
    meshes = ["mesh.stages=4,mesh.microbatches=8,mesh.schedule=interleaved"]
    assert_two_processes_agree_with_one_device(tmp_path, meshes)


@slow
@pytest.mark.parametrize(
    ("fault", "culprit", "message"),
    [
        ("stuck", 1, "process 1 is behind: step 7, loading data"),
        ("SIGKILL", 1, r"process 1 is behind: .*silent"),
        ("SIGKILL", 0, r"process 0 is behind: .*silent"),
        ("SIGSTOP", 1, r"process 1 is behind: .*silent"),
        ("SIGSTOP", 0, r"process 0 is behind: .*silent"),
        ("raises", 1, "process 1 failed: .*the loader broke"),
        ("raises", 0, "process 0 failed: .*the loader broke"),
    ],
)
def test_the_rest_name_a_failed_process_and_the_command_goes_on(tmp_path, unbroken, fault, culprit, message):
    roles = [f"{fault}@7" if index == culprit else "healthy" for index in (0, 1)]
    with started(
        tmp_path, [command(role, tmp_path, f"mesh.timeout_seconds={DEADLINE}") for role in roles]
    ) as processes:
        survivor = processes[1 - culprit]
        assert survivor.finish() == 1, survivor.output
        seconds = time.time() - float(re.search(r"fault at (\S+)", processes[culprit].output)[1])
    print(f"{fault} in process {culprit}: ended after {seconds:.1f} s")
    assert re.search(message, survivor.output), survivor.output
    assert fault != "stuck" or "in failing" in processes[culprit].output, "the stack should show where it is stuck"
    assert seconds < DEADLINE + 15
    assert "Resuming from step 4" in finish(tmp_path)
    assert_identical(weights(tmp_path), unbroken)


@slow
def test_sigterm_to_a_process_that_waits_for_a_validation_ends_it(tmp_path):
    with started(tmp_path, [command("validating", tmp_path, "train.validate_every=2")] * 2) as processes:
        wait_until(lambda: "validating for ever" in processes[0].output, processes[0])
        processes[1].popen.terminate()
        assert [process.finish() for process in processes] == [143, 143]
    assert steps_in(tmp_path / "run" / "checkpoints") == [4] and "Saved step 4" in processes[0].output


@slow
def test_sigterm_to_one_process_makes_all_save_one_step(tmp_path, unbroken):
    with started(tmp_path, [command(role, tmp_path) for role in ("healthy", "SIGTERM@5")]) as processes:
        assert [process.finish() for process in processes] == [143, 143]
    assert steps_in(tmp_path / "run" / "checkpoints") == [4, 6] and "Saved step 6" in processes[0].output
    # The rest of the run is launched as SLURM would.
    slurm = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
    slurm |= {"JAX_COORDINATOR_PORT": (port := free_port()), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    finish(tmp_path, variables=[slurm | {"SLURM_PROCID": index, "SLURM_LOCALID": index} for index in (0, 1)])
    assert_identical(weights(tmp_path), unbroken)


@slow
def test_two_processes_fine_tune_a_run(tmp_path):
    finish(tmp_path)
    tuning = ["healthy", "--init", tmp_path / "run", "--out", tmp_path / "tuned", "discriminator.start_step=null"]
    tuning.append("train.steps=12")
    with started(tmp_path, [tuning] * 2) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert "Fine-tuning" in processes[0].output and steps_in(tmp_path / "tuned" / "checkpoints")[-1] == 12


@slow
def test_a_process_that_never_joins_is_named(tmp_path):
    with started(
        tmp_path, [command("healthy", tmp_path, f"mesh.timeout_seconds={DEADLINE}")] * 2, count=3
    ) as processes:
        for process in processes:
            assert process.finish(DEADLINE + 60) == 1 and "process 2 never joined" in process.output


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        (["train.seed=1"], "process 1 differs from process 0: train.seed is 1, not 0"),
        pytest.param(
            ["--data", SAMPLE / "music"], "process 1 differs from process 0: the training data is 3 files", marks=slow
        ),
        pytest.param(["--out", "{}/elsewhere"], "does not share its run folder with process", marks=slow),
    ],
)
def test_a_difference_between_processes_is_named(tmp_path, difference, message):
    difference = [str(item).format(tmp_path) for item in difference]
    with started(tmp_path, [command("healthy", tmp_path), command("healthy", tmp_path, *difference)]) as processes:
        for process in processes:
            assert process.finish() == 1 and message in process.output and "Traceback" not in process.output


@slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    assert survives(tmp_path, kills=3, settings=SMALL)


@slow
def test_process_0_killed_while_the_others_wait_at_a_barrier_is_named_whatever_the_deadline(tmp_path):
    with started(tmp_path, [command("healthy", tmp_path, "train.steps=100000")] * 2) as processes:
        wait_until(lambda: steps_in(tmp_path / "run" / "checkpoints"), processes[0])
        processes[0].popen.kill()
        assert processes[1].finish(120) == 1 and "process 0 is behind" in processes[1].output


@slow
def test_processes_whose_index_is_not_their_id_save_resume_and_agree_with_one_device(tmp_path, run):
    exact = ["train.precision=float64", "train.validate_every=4"]
    for steps in (3, 5):
        with started(tmp_path, [command("swapped", tmp_path, *exact, f"train.steps={steps}")] * 2) as processes:
            assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
    assert "process 0 has index 1" in processes[0].output and "Resuming from step 3" in processes[0].output
    assert "damaged" not in processes[0].output and "Training on" not in processes[1].output
    assert run("train", *SMALL, *exact, "train.steps=5", "mesh.data=1", "--out", tmp_path / "one")[0] == 0
    two, one = (Checkpoints(tmp_path / name / "checkpoints").read(5) for name in ("run", "one"))
    assert_close(two, one, 1e-5)


@slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("devices", "pinned"), [(1, [1]), (2, [0, 1])])
def test_processes_that_are_pinned_to_one_core_run_the_program_of_the_others(tmp_path, unbroken, devices, pinned):
    """`unbroken` has put a program for all cores in the cache."""
    roles = ["pinned" if index in pinned else "healthy" for index in (0, 1)]
    with started(tmp_path, [command(role, tmp_path) for role in roles], devices=devices) as processes:
        assert [process.finish(200) for process in processes] == [0, 0], processes[0].output + processes[1].output


@slow
def test_a_third_process_hears_of_a_second_ones_death_through_the_first(tmp_path):
    more = f"mesh.timeout_seconds={2 * DEADLINE}", "train.batch_size=6"
    with started(
        tmp_path, [command(role, tmp_path, *more) for role in ("healthy", "SIGKILL@7", "healthy")]
    ) as processes:
        for survivor in processes[::2]:
            assert survivor.finish() == 1 and re.search("process 1 is behind: .*silent", survivor.output), (
                survivor.output
            )


@slow
def test_several_processes_keep_their_compiled_programs_in_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    finish(tmp_path)
    assert (
        list((tmp_path / "run" / ".compiled").rglob("jit__step*")) and not (tmp_path / "home/encodec-jax/xla").exists()
    )

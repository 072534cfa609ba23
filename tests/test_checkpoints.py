"""Damage and full disks lose no earlier checkpoint."""

import errno
import subprocess
import sys

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from codec import CodecError, files
from codec.runs.checkpoints import Checkpoints
from codec.runs.folder import steps_in
from tests.cases import assert_identical, disk_full_at


def state(step):
    return {"weights": np.random.default_rng(step).standard_normal(20000, np.float32), "count": np.array(step)}


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for step in (1, 2, 3):
        checkpoints.save(step, state(step), keep=2)
    assert steps_in(checkpoints.folder) == [2, 3]
    return checkpoints


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    data = bytearray(largest_file(folder).read_bytes())
    data[len(data) // 2] ^= 4
    largest_file(folder).write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda folder: largest_file(folder).write_bytes(largest_file(folder).read_bytes()[:-100]),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "no metadata": lambda folder: (folder / "_CHECKPOINT_METADATA").write_text(""),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(checkpoints, kind):
    DAMAGE[kind](checkpoints.folder / "3")
    warnings = []
    assert_identical(checkpoints.read_newest(state(0), warnings.append), (2, state(2)))
    assert len(warnings) == 1 and f"{checkpoints.folder / '3'} is damaged" in warnings[0]
    checkpoints.set_aside_after(2)
    checkpoints.save(3, state(3), keep=2)
    assert_identical(checkpoints.read_newest(state(0)), (3, state(3)))


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(checkpoints):
    for step in "23":
        flip_a_bit(checkpoints.folder / step)
    with pytest.raises(CodecError, match="Every checkpoint"):
        checkpoints.read_newest(state(0))


def test_a_failed_write_is_reported_at_once_and_loses_nothing(checkpoints):
    with (
        disk_full_at(30000),
        pytest.raises(CodecError, match=r"Could not save step 4 .*Earlier checkpoints are intact"),
    ):
        checkpoints.save(4, state(4), keep=2)
    assert sorted(path.name for path in checkpoints.folder.iterdir()) == ["2", "3"]
    assert_identical(checkpoints.read_newest(state(0)), (3, state(3)))


def test_two_jobs_cannot_write_one_folder(run, tmp_path):
    with files.locked(tmp_path):
        status, output = run("train", "tiny", "--out", tmp_path)
    assert status == 1 and "Another job is writing" in output and not (tmp_path / "config.yaml").exists()


@pytest.mark.parametrize("times", [1, 100])
@pytest.mark.parametrize(
    "error", [OSError(errno.EMFILE, "Too many open files"), ValueError("UNKNOWN: [OS error 5: Input/output error]")]
)
def test_a_machines_trouble_is_not_damage(checkpoints, monkeypatch, error, times):
    failures, load = [error] * times, ocp.load

    def flaky(*arguments):
        if failures:
            raise RuntimeError("no handler could load it") from failures.pop()
        return load(*arguments)

    monkeypatch.setattr(ocp, "load", flaky)
    if times == 1:
        assert checkpoints.read_newest(state(0), pytest.fail)[0] == 3
    else:
        with pytest.raises(CodecError, match=r"Could not read .*(open files|output error)\. It may well be whole"):
            checkpoints.read_newest(state(0), pytest.fail)


@pytest.mark.slow
def test_running_out_of_descriptors_for_real_is_not_damage(checkpoints):
    # In a process of its own, since Orbax leaves half-made event loops behind.
    script = (
        "import pathlib, resource, sys; from codec.runs.checkpoints import Checkpoints\n"
        "checkpoints = Checkpoints(pathlib.Path(sys.argv[1])); checkpoints.read(2)\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))\n"
        "try: checkpoints.read(3)\n"
        "except ValueError as error: print(type(error).__name__, error)"
    )
    output = subprocess.run([sys.executable, "-c", script, checkpoints.folder], capture_output=True, text=True).stdout
    assert output.startswith("CodecError Could not read") and "Too many open files" in output

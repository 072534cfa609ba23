"""Damage and full disks lose no earlier checkpoint."""

import resource

import numpy as np
import pytest

from codec import CodecError, files
from codec.training.checkpoints import Checkpoints, steps_in
from tests.cases import assert_identical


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
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30000, limits[1]))
    try:
        with pytest.raises(CodecError, match=r"Could not save step 4 .*Earlier checkpoints are intact"):
            checkpoints.save(4, state(4), keep=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in checkpoints.folder.iterdir()) == ["2", "3"]
    assert_identical(checkpoints.read_newest(state(0)), (3, state(3)))


def test_two_jobs_cannot_write_one_folder(run, tmp_path):
    with files.locked(tmp_path):
        status, output = run("train", "tiny", "--out", tmp_path)
    assert status == 1 and "Another job is writing" in output and not (tmp_path / "config.yaml").exists()

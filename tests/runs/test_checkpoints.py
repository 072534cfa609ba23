"""Damage and full disks lose no earlier checkpoint."""

import errno
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from codec import CodecError, files
from codec.errors import LaterVersion
from codec.runs.checkpoints import Checkpoints, Damaged
from codec.runs.folder import steps_in
from tests.support.cases import assert_identical, disk_full_at
from tests.support.paths import STORED


def state(step):
    return {"weights": np.random.default_rng(step).standard_normal(20000, np.float32), "count": np.array(step)}


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints [2]")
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
    "an empty index": lambda folder: (folder / "checkpoint.json").write_text(""),
    "no index": lambda folder: (folder / "checkpoint.json").unlink(),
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


def test_any_state_takes_few_files(checkpoints, monkeypatch):
    monkeypatch.setattr("codec.runs.checkpoints._PART_BYTES", 1)
    many = {f"leaf {size}": np.arange(2.0 * size).reshape(2, -1).T for size in range(1, 300)}
    checkpoints.save(4, many, keep=2)
    assert 10 < len(list((checkpoints.folder / "4").rglob("*"))) <= 18
    assert_identical(checkpoints.read_newest(many), (4, many))


def test_what_a_killed_save_left_is_removed_by_the_next(checkpoints):
    for draft in (files.draft_in(checkpoints.folder), checkpoints.folder / "4.orbax-checkpoint-tmp"):
        (draft / "part").mkdir(parents=True)
    checkpoints.save(4, state(4), keep=2)
    assert sorted(path.name for path in checkpoints.folder.iterdir()) == ["3", "4"]


def test_a_later_version_is_not_damage(checkpoints):
    (checkpoints.folder / "3" / "checkpoint.json").write_text('{"version": 3}')
    with pytest.raises(LaterVersion):
        checkpoints.read_newest(state(0), pytest.fail)


def test_an_unused_discriminator_is_not_stored_and_can_still_be_turned_on(recipe, ok, tmp_path):
    def stored(run):
        return Checkpoints(tmp_path / run / "checkpoints").read(4)

    later = "discriminator.start_step=9"
    ok("train", recipe, "train.validate_every=0", "--out", "off")
    assert not any("discriminator" in name for name in stored("off"))
    ok("train", recipe, "train.validate_every=0", "train.steps=2", "--out", "switched")
    ok("train", "switched", "train.steps=4", later)
    ok("train", recipe, "train.validate_every=0", later, "--out", "on")
    assert any("discriminator" in name for name in stored("on"))
    assert_identical(stored("switched"), stored("on"))


def test_two_jobs_cannot_write_one_folder(run, tmp_path):
    with files.locked(tmp_path):
        status, output = run("train", "tiny", "--out", tmp_path)
    assert status == 1 and "Another job is writing" in output and not (tmp_path / "config.yaml").exists()


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(STORED / "version-2.tar.gz") as archive:
        archive.extractall(tmp_path / "run [2]", filter="data")
    return Checkpoints(tmp_path / "run [2]" / "run" / "checkpoints")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(next(folder.rglob("average.centroids")) / "c"),
        lambda folder: (folder / "_CHECKPOINT_METADATA").write_text(""),
        lambda folder: next((next(folder.rglob("average.centroids")) / "c").rglob("0/0/0")).unlink(),
        lambda folder: next(folder.rglob("zarr.json")).unlink(),
    ],
    ids=["a flipped bit", "no metadata", "a missing chunk", "a missing description"],
)
def test_damage_to_version_1_is_noticed(version_1, damage):
    assert version_1.read(2)["skipped"] == 0
    damage(version_1.folder / "2")
    with pytest.raises(Damaged):
        version_1.read(2)


@pytest.mark.parametrize("method", ["iterdir", "read_bytes"])
def test_a_machines_trouble_is_not_damage_to_version_1(version_1, monkeypatch, method):
    working = getattr(Path, method)

    def failing(path):
        if "skipped" in path.parts:
            raise OSError(errno.EIO, "Input/output error")
        return working(path)

    monkeypatch.setattr(Path, method, failing)
    with pytest.raises(CodecError, match=r"Could not read .*output error\. It may well be whole"):
        version_1.read(2)


@pytest.mark.slow
def test_running_out_of_descriptors_for_real_is_not_damage(checkpoints):
    script = (
        "import pathlib, resource, sys; from codec.runs.checkpoints import Checkpoints\n"
        "checkpoints = Checkpoints(pathlib.Path(sys.argv[1])); checkpoints.read(2)\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))\n"
        "try: checkpoints.read(3)\n"
        "except ValueError as error: print(type(error).__name__, error)"
    )
    output = subprocess.run([sys.executable, "-c", script, checkpoints.folder], capture_output=True, text=True).stdout
    assert output.startswith("CodecError Could not read") and "Too many open files" in output

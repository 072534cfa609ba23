"""On a file system without `flock`, a folder's lock ends with its holder, and not before."""

import errno
import subprocess
import sys
import time

import pytest

from codec import CodecError, files, outputs

fcntl = pytest.importorskip("fcntl")

KILLED_ON_ANOTHER_NODE = """
import errno, fcntl, os, pathlib, socket, sys
from codec import files

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname, files._LEASE_SECONDS = flock, lambda: "another-node", float(sys.argv[2])
with files.locked(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def lustre(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 1.5)


def test_the_lock_of_a_job_that_was_killed_on_another_node_expires(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_ON_ANOTHER_NODE, tmp_path, "1.5"], check=True)
    assert "another-node" in (tmp_path / ".lease").read_text()
    with files.locked(tmp_path):
        assert "another-node" not in (tmp_path / ".lease").read_text()


def test_a_living_holder_keeps_its_lock_beyond_the_lease(tmp_path):
    with files.locked(tmp_path / "run"):
        with pytest.raises(CodecError, match="Another job is writing"), files.locked(tmp_path / "run"):
            pytest.fail("The lock was taken.")
        assert (tmp_path / "run" / ".lease").exists()
    assert not list(tmp_path.iterdir())


def test_a_holder_that_has_lost_its_lease_stops_writing(tmp_path):
    with files.locked(tmp_path):
        files.write_text(tmp_path / ".lease", "another job's")
        with pytest.raises(CodecError, match="could not renew its lock"):
            for _ in range(3000):
                files.append_row(tmp_path / "metrics.jsonl", {})
                time.sleep(0.01)
    files.write_text(tmp_path / "later", "")


def test_commands_share_an_output_folder_without_waiting_for_each_others_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LEASE_SECONDS", 3600.0)
    with outputs.published(tmp_path / "a") as first:
        first.write_text("a")
        with outputs.published(tmp_path / "b") as second:
            second.write_text("b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]

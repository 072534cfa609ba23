"""Worker processes give the clips that threads give, need nothing of the user's program, and end with it."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from codec import CodecError
from codec.config import resolve
from codec.data import SAMPLE, preparing, sources
from codec.data.clips import ClipSampler
from codec.data.corpus import Recording
from codec.data.segments import segment_of
from codec.data.sources import arrays
from codec.files import read_rows
from codec.training import cores
from tests.support.cases import write_corpus
from tests.support.paths import ROOT
from tests.support.runs import RECIPE
from tests.support.shard_files import parquet_of, tar_of

SPEECH = SAMPLE / "speech"
AUGMENTED = ["data.speed=[0.8,1.25]", "data.gain_db=[-6,6]", "data.mix=[0.3,0.2]", "data.flip_sign=true"]


def sampler(recordings, workers, *overrides):
    return ClipSampler(recordings, resolve("tiny", [f"data.workers={workers}", *overrides]))


def indexed(path):
    return list(sources.index(str(path)).recordings)


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if "codec.data.workers" in " ".join(child.cmdline()):
                found.append(child)
    return found


def assert_all_end(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(runs, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def python(*arguments, folder=None):
    """Python in a process group of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, process_group=0, **output) as run:
        try:
            yield run
        finally:
            run.kill()


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """Files, segments, members of plain and compressed shards, and a prepared dataset."""
    folder = tmp_path_factory.mktemp("kinds")
    corpus = write_corpus(folder / "files", [f"{number}.wav" for number in range(4)])
    tar_of(folder / "a.tar", range(4))
    tar_of(folder / "b.tar.gz", range(4, 8), "w:gz")
    parquet_of(folder / "c.parquet", range(8, 12))
    preparing.prepare(sources.index(str(corpus)), folder / "prepared", 8000, 1, lambda *_: None)
    found = [item for path in sorted(folder.iterdir()) for item in indexed(path)]
    return found + [segment_of(item, 0.02, 0.08) for item in found]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_clips_are_the_same_for_any_number_of_workers(every_kind, workers):
    source, steps, examples = sampler(every_kind, workers, *AUGMENTED), range(5, 12), range(3, 40)
    with source.batches(steps, examples) as batches:
        np.testing.assert_array_equal(list(batches), [source.batch(step, examples) for step in steps])
        running = workers_of()
        assert len(running) == workers
        assert not any("jaxlib" in part.path for worker in running for part in worker.memory_maps())
    assert not any(worker.is_running() for worker in running) and not source.unreadable


def test_arrays_stay_in_the_training_process_and_need_not_be_picklable():
    class Locked(list):
        def __init__(self, items):
            super().__init__(items)
            self.lock = threading.Lock()

    pairs = Locked([(np.linspace(-1, 1, 9000), 8000)])
    source = sampler(arrays.index(pairs, "data", lambda *_: None).recordings, 2)
    with source.batches(range(1, 2), range(4)) as batches:
        np.testing.assert_array_equal(next(batches), source.batch(1, range(4)))
        assert not workers_of()


def test_files_that_workers_cannot_read_are_counted_and_most_of_them_are_an_error(tmp_path):
    recordings = indexed(write_corpus(tmp_path, [f"{number}.wav" for number in range(6)]))
    (tmp_path / "0.wav").unlink()
    source = sampler(recordings, 2)
    with source.batches(range(100), range(32)) as batches:
        assert all(next(batches).any() for _ in range(3))
        assert source.unreadable.reasons == [f"{tmp_path / '0.wav'} does not exist."]
        for number in range(1, 6):
            (tmp_path / f"{number}.wav").unlink()
        with pytest.raises(CodecError, match="have gone since they were indexed"):
            list(batches)


def test_a_bug_in_a_worker_comes_with_its_traceback():
    source = sampler([Recording("a.wav", None, 8000, 8000, "")], 1)
    failure = pytest.raises(RuntimeError, match=r"(?s)in read_clip.*TypeError")
    with source.batches(range(1), range(1)) as batches, failure:
        next(batches)


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "was killed"), (signal.SIGUSR1, "crashed")])
def test_a_worker_that_dies_is_one_error(number, message):
    failure = pytest.raises(CodecError, match=f"A worker process that reads clips {message}")
    with failure, sampler(indexed(SPEECH), 2).batches(range(10**6), range(32)) as batches:
        next(batches)
        (running := workers_of())[0].send_signal(number)
        for _ in batches:
            pass
    assert not any(worker.is_running() for worker in running)


def test_workers_ignore_ctrl_c_and_sigterm_from_their_start():
    with sampler(indexed(SPEECH), 1).batches(range(20), range(4)) as batches:
        for number in (signal.SIGINT, signal.SIGTERM):
            workers_of()[0].send_signal(number)
        assert len(list(batches)) == 20
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


UNGUARDED = f"""
import time
from codec.config import resolve
from codec.data import sources
from codec.data.clips import ClipSampler

print("The script starts.")
sampler = ClipSampler(sources.index({str(SPEECH)!r}).recordings, resolve("tiny", ["data.workers=2"]))
with sampler.batches(range(1000), range(32)) as batches:
    print(next(batches).shape[0], "clips")
    time.sleep(600)
"""


def test_a_script_without_a_guard_runs_once_and_no_worker_outlives_its_kill(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with python(tmp_path / "script.py") as run:
        assert [run.stdout.readline() for _ in range(2)] == ["The script starts.\n", "32 clips\n"]
        running = workers_of(run.pid)
        assert len(running) == 2
        for process in (psutil.Process(run.pid), *running):
            assert not any("/dev/shm" in item.path for item in (*process.memory_maps(), *process.open_files()))
        run.kill()
        assert_all_end(running)
        assert run.stdout.read() == ""


OWN_PARTS = f"""
import codec
from codec.extend import register
from codec.families.encodec import EncodecConfig

@register("mine")
class Mine(EncodecConfig):
    pass

overrides = ["model.family=mine", "data.workers=2", "train.steps=10000", "train.validate_every=0"]
codec.train("a.yaml", data={str(SPEECH)!r}, overrides=overrides, on_log=lambda step, _: print("Step", step))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "number"), [("script", signal.SIGINT), ("-c", signal.SIGTERM)])
def test_a_program_with_its_own_family_saves_when_its_whole_group_is_signalled(tmp_path, how, number):
    (tmp_path / "a.yaml").write_text(RECIPE)
    (tmp_path / "script.py").write_text(OWN_PARTS)
    with python(*(["script.py"] if how == "script" else ["-c", OWN_PARTS]), folder=tmp_path) as run:
        assert any(line == "Step 3\n" for line in run.stdout)
        running = workers_of(run.pid)
        os.killpg(run.pid, number)
        output = run.stdout.read()
        assert run.wait() == -number and "Saved step" in output and "worker" not in output
    assert len(running) == 2
    assert_all_end(running)


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "status"), [(signal.SIGKILL, 1), (signal.SIGSTOP, 143)], ids=["dies", "hangs"])
def test_the_steps_taken_are_saved_when_a_worker_dies_or_hangs(tmp_path, fate, status):
    (tmp_path / "a.yaml").write_text(RECIPE)
    settings = ["data.workers=1", "train.steps=10000", "train.validate_every=0", "train.checkpoint_every=10000"]
    metrics = tmp_path / "run" / "metrics.jsonl"

    def last_step():
        return max((row["step"] for row in read_rows(metrics, ["step"])), default=0)

    with python("-m", "codec", "train", "a.yaml", "--data", SPEECH, "--out", "run", *settings, folder=tmp_path) as run:
        while last_step() < 3 and run.poll() is None:
            time.sleep(0.1)
        (running := workers_of(run.pid))[0].send_signal(fate)
        if fate == signal.SIGSTOP:
            time.sleep(5)  # The batches that were read ahead are used up.
            run.terminate()
        assert run.wait(60) == status, run.stdout.read()
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [str(last_step())]
    assert_all_end(running)


def test_batches_end_when_one_hangs_and_their_taker_is_impatient():
    with sampler(indexed(SPEECH), 1).batches(range(100), range(4), impatient=lambda: True) as batches:
        next(batches)
        workers_of()[0].suspend()
        assert len(list(batches)) < 10


@pytest.mark.parametrize(
    ("platform", "devices", "own", "others", "workers"),
    [
        ("cpu", 8, range(64), [], 0),
        ("gpu", 8, range(96), [], 32),
        ("gpu", 8, range(12), [], 12),
        ("gpu", 1, range(16), 7 * [("here", range(16))], 2),
        ("gpu", 1, range(3), [("here", range(3, 6))], 3),
        ("tpu", 4, range(8), [("there", range(8))], 8),
        ("gpu", 1, range(2), 7 * [("here", range(2))], 1),
    ],
)
def test_the_default_number_of_workers_suits_the_machine(monkeypatch, platform, devices, own, others, workers):
    theirs = [[f"{machine}:{core}" for core in allowed] for machine, allowed in others]
    monkeypatch.setattr(cores.jax, "local_devices", lambda: devices * [SimpleNamespace(platform=platform)])
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(own), raising=False)
    monkeypatch.setattr(cores.socket, "gethostname", lambda: "here")
    monkeypatch.setattr(cores.host, "exchange", lambda value, _: [value, *theirs])
    assert cores.default_workers(1) == workers

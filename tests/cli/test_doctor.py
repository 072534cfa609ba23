"""`codec doctor` passes where all is well, and names what is not."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from codec.doctor import cluster
from codec.doctor.numerics import Numerics
from codec.inference.streaming.streams import Stream
from codec.nn.kernels import lstm_cell, platforms
from codec.quantizers import residual as quantizer
from codec.runs.checkpoints import Checkpoints
from parallel import ParallelError
from parallel.runtime.cluster import _check_port_is_free
from tests.support.processes import started

slow = pytest.mark.slow


def failed(output):
    return [
        line.split(":")[0].removeprefix("FAILED").strip() for line in output.splitlines() if line.startswith("FAILED")
    ]


def test_a_folder_that_cannot_rename_is_named_with_the_way_out(run, tmp_path, cannot_rename, monkeypatch):
    for name in ("step", "codes", "stream", "checkpoint"):
        monkeypatch.setattr(Numerics, name, lambda *_: None)
    status, output = run("doctor", "--out", tmp_path / "runs")
    assert status == 1 and failed(output) == ["run folder"] and not list(tmp_path.iterdir())
    assert "cannot rename a folder" in output and "--rename-dir-limit" in output and "sum over 8 devices" in output


@slow
@pytest.mark.parametrize("count", [1, 2])
def test_it_passes_with_one_process_and_with_two(tmp_path, count):
    with started(tmp_path, [["doctor", "--out", tmp_path / "runs"]] * count) as processes:
        assert [process.finish() for process in processes] == [0] * count, processes[0].output + processes[-1].output
    report = processes[0].output
    assert report.count("\nok  ") >= 9 and "All checks passed" in report and f"sum over {count} devices" in report
    assert count == 1 or "process 1: 1 x cpu" in report


@slow
def test_planted_wrong_results_are_named(run, tmp_path, monkeypatch):
    """In the accelerators' form of the quantizer's training step, in a stream, in a sum and in a checkpoint."""
    stages, read, all_reduce = quantizer._stages_in_turns, Checkpoints.read, cluster.parallel.all_reduce
    join = Stream._join
    monkeypatch.setattr(lstm_cell, "_TURN_LENGTHS", [2])  # A CPU takes minutes to compile more.
    monkeypatch.setattr(
        quantizer, "_stages_in_turns", lambda size, x, *rest: stages(size, 1.05 * x if size > 1 else x, *rest)
    )
    monkeypatch.setattr(cluster.parallel, "all_reduce", lambda x, _: all_reduce(x, "max"))
    monkeypatch.setattr(Stream, "_join", lambda *given: join(*given) // 2)
    monkeypatch.setattr(Checkpoints, "read", lambda *given: read(*given) | {"skipped": np.int32(1)})
    with platforms.forcing("gpu"):
        status, output = run("doctor", "--out", tmp_path)
    assert status == 1 and failed(output) == ["collective", "training step", "stream", "checkpoint"], output
    assert "loss/commitment by" in output and "CODEC_FORMS=cpu" in output and "Traceback" not in output


@slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"JAX_PLATFORMS": "cuda"}, "JAX finds no such device|could not start its devices"),
        ({"JAX_PLATFORMS": "cdua"}, "could not start its devices"),
        ({"CODEC_FORMS": "GPU"}, "none of cpu, gpu, tpu"),
    ],
)
def test_a_wrong_environment_is_one_message(tmp_path, variables, message):
    command = [sys.executable, "-m", "codec", "doctor", "--out", tmp_path]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and re.search(message, done.stderr) and "Traceback" not in done.stderr, done.stderr


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ParallelError, match="Cannot listen at"):
        _check_port_is_free(f"127.0.0.1:{taken.getsockname()[1]}", loopback=True)

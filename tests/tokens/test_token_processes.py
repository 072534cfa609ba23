"""`codec tokenize` under a launcher, in real processes on loopback."""

import os
import signal
import sys

import numpy as np
import pytest

import codec
from codec.errors import CodecWarning
from codec.files import read_rows
from codec.tokens import parquet, tokenizing
from tests.support.cases import contents, random_model, write_corpus
from tests.support.processes import started
from tests.tokens.test_tokenize import CONFIG

NAMES = [f"{number:02}.wav" for number in range(24)]
SHARD_ROWS = (4, 4)


def main(dies_after, *arguments):
    """What each process runs. It says what it codes, and kills itself after `dies_after` recordings."""
    from codec import cli
    from parallel.runtime import watchdog

    description, count = tokenizing.description, iter(range(1000))

    def counting(item):
        if str(next(count)) == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
        print(f"coded {item.name}", file=sys.stderr, flush=True)
        return description(item)

    tokenizing.description, parquet._SHARD_ROWS, watchdog.MAX_SILENT_SECONDS = counting, SHARD_ROWS, 8
    cli.main(["tokenize", *arguments])


def test_shares_are_even_and_keep_parts_whole():
    shares = tokenizing._shares([1, 1, 1, 1, 4, 2, 2], iter([2, 2, 1, 2]), 3)
    assert list(shares) == [(0, 0), (0, 0), (1, 0), (1, 0), (2, 1), (3, 2), (3, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "victim"), [("npy", 0), ("parquet", 1)])
def test_a_job_that_loses_a_process_resumes_with_more_and_equals_one_process(ok, tmp_path, monkeypatch, layout, victim):
    monkeypatch.setattr(parquet, "_SHARD_ROWS", SHARD_ROWS)
    source, out = write_corpus(tmp_path / "audio", NAMES), tmp_path / "tokens"
    options = ["-m", random_model(CONFIG).save(tmp_path / "model"), "--format", layout]
    ok("tokenize", source, tmp_path / "alone", *options)

    commands = [["tokenize", 5 if index == victim else "never", source, out, *options] for index in range(2)]
    with started(tmp_path, commands) as processes:
        assert processes[victim].finish() == -signal.SIGKILL and processes[1 - victim].finish(60) != 0
        assert f"process {victim}" in processes[1 - victim].output
    with pytest.warns(CodecWarning, match="has not finished"):
        shards = len(codec.Tokens(out))
    kept = shards + sum(len(read_rows(path)) for path in out.glob(".index-*"))
    assert 4 <= kept < len(NAMES) - 4

    with started(tmp_path, [["tokenize", "never", source, out, *options]] * 3) as processes:
        assert [process.finish() for process in processes] == [0, 0, 0], processes[0].output
    assert f"{len(NAMES) - kept} recordings coded and {kept} there" in processes[0].output
    counts = [sum(line.startswith("coded ") for line in process.output.splitlines()) for process in processes]
    assert sum(counts) == len(NAMES) - kept and sorted(counts)[1] > 0
    ours, alone = ({item.name: vars(item) for item in codec.Tokens(folder)} for folder in (out, tmp_path / "alone"))
    np.testing.assert_equal(ours, alone)
    assert len(codec.Tokens(out)) == len(NAMES) and not list(out.glob(".*partial")) and not list(out.glob(".index-*"))


@pytest.mark.slow
def test_two_processes_write_the_same_shards_as_one(ok, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_SHARD_ROWS", SHARD_ROWS)
    source = write_corpus(tmp_path / "audio", NAMES)
    options = ["-m", random_model(CONFIG).save(tmp_path / "model"), "--format", "parquet"]
    ok("tokenize", source, tmp_path / "one", *options)
    with started(tmp_path, [["tokenize", "never", source, tmp_path / "two", *options]] * 2) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output
    one, two = ({path.name: data for path, (data, _) in contents(tmp_path / name).items()} for name in ("one", "two"))
    assert one == two and len(one) >= 8

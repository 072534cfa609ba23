"""Small inputs that would take gigabytes are refused, or read in little memory. benchmarks/limits.py times them."""

import gzip
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile

import codec
from codec.audio import reading
from codec.data import sources
from codec.training.layout import memory
from tests.support.cases import write_corpus
from tests.support.shard_files import BOMBS


@contextmanager
def at_most_megabytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit * 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.batch_size=1e9", "mesh.microbatches=1"], "GB of that is for the activations of 1,000,000,000 clips"),
        (["train.batch_size=1e9", "--dry-run"], "6,400.0 GB of that is for a batch of 1,000,000,000 clips"),
        (["quantizer.kmeans_frames=1e10"], "1,920.0 GB of that is for k-means"),
        (["model.filters=1024", "model.lstm_layers=8"], "for the weights with their optimiser's moments"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(refused, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(memory, "host_bytes", lambda: 32_000_000_000)
    output = refused("train", "tiny", "mesh.data=1", *settings, "--out", tmp_path / "run")
    assert message in output and "this machine has 32.0 GB" in output and not list(tmp_path.iterdir())


def test_a_compiled_step_that_cannot_fit_is_not_run(recipe, ok, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 500_000)
    assert "is for the compiled step" in refused("train", recipe, "mesh.microbatches=1")
    assert not (tmp_path / "runs").exists()
    assert "training would be refused here" in ok("train", recipe, "mesh.microbatches=1", "--dry-run")
    assert "training would try more microbatches here" in ok("train", recipe, "--dry-run")


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("1000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    if not memory.Path("/proc/self/cgroup").exists():
        pytest.skip("this system has no control groups")
    assert memory.host_bytes() == 1000 + memory.psutil.swap_memory().total


def test_an_absurd_sample_rate_is_refused_and_a_low_one_comes_in_small_blocks(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(35_000), 1)
    with pytest.raises(codec.CodecError, match="sample rate of 1 Hz"):
        codec.read_audio(tmp_path / "a.wav", 24000, 1)
    soundfile.write(tmp_path / "b.wav", np.zeros(35_000), 100)
    sizes = [len(block) for block in reading.read_blocks(tmp_path / "b.wav", 24000, 1)]
    assert sum(sizes) == 350 * 24000 and max(sizes) < 2e6


def test_twenty_million_blank_lines_take_little_memory(tmp_path):
    write_corpus(tmp_path, ["a.wav"])
    text = b"\n" * 20_000_000 + b"a.wav\noops\n"
    (tmp_path / "list.txt").write_bytes(text), (tmp_path / "list.txt.gz").write_bytes(gzip.compress(text))
    with at_most_megabytes(100):
        assert "Entry 20000002 of" in sources.index(str(tmp_path / "list.txt")).left_out[0]
        with pytest.raises(codec.CodecError, match="unpacks to over 300 times its size"):
            sources.index(str(tmp_path / "list.txt.gz"))


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_shard_that_asks_for_gigabytes_is_refused(tmp_path, name):
    BOMBS[name](tmp_path / name)
    assert (tmp_path / name).stat().st_size < 1.1e6
    with pytest.raises(codec.CodecError, match=rf"{name} .*(the limit|is compressed)"):
        sources.index(str(tmp_path / name))

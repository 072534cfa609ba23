"""The commands' cache of compiled programs."""

import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from codec.cli import runtime
from tests.support.cases import disk_full_at


@pytest.fixture
def command(tmp_path):
    """Compile a program as a new command would, with the cache in `tmp_path`. It must be right, and show no warning."""
    before = dict(jax.config.values)

    def call(slope=3):
        compilation_cache.reset_cache()
        with warnings.catch_warnings(record=True) as shown:
            runtime.cache_compilations()
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            assert jax.jit(lambda x: slope * x + 1)(np.float32(2)).item() == 2 * slope + 1
            warnings.simplefilter("always")
            warnings.warn("Another warning", stacklevel=1)
        assert [str(warning.message) for warning in shown] == ["Another warning"]

    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield call
    for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
        jax.config.update(name, before[name])
    compilation_cache.reset_cache()


def test_a_full_disk_leaves_no_part_of_an_entry_and_no_warning(command, tmp_path):
    with disk_full_at(100):
        command()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_entry_is_replaced_and_a_whole_one_of_the_same_name_stays(command, tmp_path, kept):
    command()
    (cut,) = tmp_path.iterdir()
    command(slope=5)
    (whole,) = set(tmp_path.iterdir()) - {cut}
    written = whole.stat().st_mtime_ns
    cut.write_bytes(cut.read_bytes()[:kept])
    command()
    command(slope=5)
    assert cut.stat().st_size > 100 and whole.stat().st_mtime_ns == written


def test_a_folder_that_cannot_be_made_only_costs_compiling(command, tmp_path):
    (tmp_path / "file").touch()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "file" / "cache"))
    command()


def test_xla_writes_no_cache_of_its_own(monkeypatch):
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", raising=False)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "all")
    runtime.cache_compilations()
    assert jax.config.jax_persistent_cache_enable_xla_caches == "none"

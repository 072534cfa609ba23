"""The commands' cache of compiled programs."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from codec.cli import runtime
from tests.support.cases import disk_full_at


@pytest.fixture
def compile_afresh(tmp_path):
    """Compile one program, as a new command would, with the cache in `tmp_path`."""
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(settings)
    yield lambda: float(jax.jit(lambda x: 3 * x + 1)(np.float32(2)))
    use(before)


def test_a_full_disk_leaves_no_part_of_an_entry_and_no_warning(compile_afresh, tmp_path):
    with disk_full_at(100):
        assert compile_afresh() == 7
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [0, 100])
def test_a_whole_entry_is_used_and_a_cut_one_is_replaced(compile_afresh, tmp_path, kept):
    compile_afresh()
    (entry,) = tmp_path.iterdir()
    written = entry.stat().st_ino
    assert compile_afresh() == 7 and entry.stat().st_ino == written
    entry.write_bytes(entry.read_bytes()[:kept])
    assert compile_afresh() == 7 and entry.stat().st_size > 100


def test_xla_writes_no_cache_of_its_own(monkeypatch):
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", raising=False)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "all")
    runtime.cache_compilations()
    assert jax.config.jax_persistent_cache_enable_xla_caches == "none"

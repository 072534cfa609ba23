"""What happens when a release of JAX moves the private parts that `parallel` uses."""

import re
import sys
from types import SimpleNamespace

import jax
import pytest

import parallel
from tests.support.paths import ROOT

MODULE = "jax._src.distributed"
STATE = {"process_id": 0, "num_processes": 2, "coordinator_address": "", "client": SimpleNamespace(key_value_set=None)}


@pytest.mark.parametrize(
    ("module", "missing"),
    [
        (None, "global_state"),
        (SimpleNamespace(), "global_state"),
        (SimpleNamespace(global_state=SimpleNamespace(process_id=0)), "global_state.num_processes"),
        (SimpleNamespace(global_state=SimpleNamespace(**STATE)), "global_state.client.key_value_dir_get"),
    ],
)
def test_a_jax_without_a_private_part_gets_one_message_that_names_it(monkeypatch, module, missing):
    monkeypatch.setitem(sys.modules, MODULE, module)
    with pytest.raises(parallel.ParallelError, match=re.escape(f"JAX {jax.__version__} has no {MODULE}.{missing},")):
        parallel.barrier()


def test_only_one_file_uses_private_parts_of_jax():
    private = re.compile(r"\b(jax|jaxlib|jnp|lax)(\.\w+)*\._[a-z]|from jax\S* import .*\b_[a-z]|(import|from) jaxlib")
    sources = [*ROOT.glob("codec/**/*.py"), *ROOT.glob("parallel/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["jax_internals.py"]

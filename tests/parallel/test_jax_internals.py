"""A release of JAX may move its private parts."""

import re

from tests.support.paths import ROOT


def test_only_one_file_uses_private_parts_of_jax():
    private = re.compile(r"\b(jax|jaxlib|jnp|lax)(\.\w+)*\._[a-z]|from jax\S* import .*\b_[a-z]|(import|from) jaxlib")
    sources = [*ROOT.glob("codec/**/*.py"), *ROOT.glob("parallel/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["host.py"]

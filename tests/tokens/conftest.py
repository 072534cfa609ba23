import pytest

from codec.tokens import encoding, parquet
from tests.support.cases import random_model
from tests.tokens.test_tokenize import CONFIG


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A working folder with a model in it, and shards of three rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parquet, "_SHARD_ROWS", (3, 3))
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 2)
    # Each further device would compile its own programs.
    monkeypatch.setattr(encoding.jax, "local_devices", lambda: encoding.jax.devices()[:1])
    random_model(CONFIG).save("model")


@pytest.fixture
def tokenize(ok):
    return lambda source, layout, out="t": ok("tokenize", source, out, "-m", "model", "--format", layout)

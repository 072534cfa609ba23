"""An accelerator that another job holds gives one message, whichever command meets it."""

import os
import subprocess
import sys

import pytest

from codec.formats import native
from tests.support.cases import LIKE_24KHZ, SPEECH, random_model, real_audio

SCRIPT = """
import jax.extend.backend
from codec.cli import main

def held():
    raise RuntimeError("ABORTED: The TPU is already in use by process with pid 7.")

jax.extend.backend.register_backend_factory("held", held, priority=1000, fail_quietly=False)
main()
"""
SLOW = [
    ["eval", SPEECH, "-m", "model"],
    ["decompress", "in.ecdc", "out.wav", "-m", "model"],
    ["tokenize", SPEECH, "tokens", "-m", "model"],
    ["train", "tiny"],
    ["train-lm", SPEECH, "-m", "model"],
    ["doctor"],
]


@pytest.mark.parametrize(
    "command",
    [["compress", SPEECH, "out.ecdc", "-m", "model"], *(pytest.param(own, marks=pytest.mark.slow) for own in SLOW)],
    ids=lambda command: command[0],
)
def test_a_held_device_is_one_message_with_the_way_out(tmp_path, command):
    native.save(model := random_model(LIKE_24KHZ), tmp_path / "model")
    if "in.ecdc" in command:
        (tmp_path / "in.ecdc").write_bytes(model.compress(real_audio(LIKE_24KHZ, 640)[0]))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *command],
        env=os.environ | {"JAX_PLATFORMS": "held"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr and done.stderr.count("Error: ") == 1, done.stderr
    assert "in use by process with pid 7. Check" in done.stderr and "JAX_PLATFORMS=cpu" in done.stderr

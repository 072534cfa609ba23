import errno
import os
import signal
from pathlib import Path

# In the environment, so that the commands which tests start share the devices and the compiled programs.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Virtual devices take turns on a few cores, and XLA aborts a collective that waits for 40 s.
# Most of a test's time is compilation, and a third of that is LLVM's optimiser. XLA's own passes all still run.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_cpu_collective_call_terminate_timeout_seconds=600 --xla_backend_optimization_level=0"
)
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

import pytest
from hypothesis import settings

from codec import traces
from codec.cli.runtime import CACHE_WARNING

# Commands that run in this process keep no traces, since a test may replace code that no key shows.
traces.keep_in = lambda folder: None
# A shell's background job starts with Ctrl-C ignored, and training would leave it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.cases", "tests.support.layouts")


def pytest_configure(config):
    """Workers share the folder of compiled programs, and some tests fill the disk."""
    config.addinivalue_line("filterwarnings", f"ignore:{CACHE_WARNING}")


@pytest.fixture
def run(capsys):
    """Run `codec ...` in this process. Returns the exit status and what it printed."""
    from codec.cli import main

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def ok(run):
    """The same for a command that must succeed. Returns what it printed."""

    def call(*arguments):
        status, output = run(*arguments)
        assert status == 0, output
        return output

    return call


@pytest.fixture
def refused(run):
    """The same for a command that must end with one message."""

    def call(*arguments):
        status, output = run(*arguments)
        assert status == 1 and output.count("Error: ") == 1 and "Traceback" not in output, output
        return output

    return call


_steps = {}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A config file in a working folder of the test's own. Commands share the traced step, as it takes seconds."""
    from codec.training.codec.task import CodecTask
    from tests.support.runs import RECIPE

    make = CodecTask.step

    def shared(task, mesh, number):
        config = task.config
        key = config.model, config.optimizer, config.mesh, config.train.freeze, config.train.batch_size
        key += (config.loss, *task.losses.items())
        return _steps.get(key) or _steps.setdefault(key, make(task, mesh, number))

    monkeypatch.setattr(CodecTask, "step", shared)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(RECIPE)
    return "a.yaml"


@pytest.fixture
def cannot_rename(monkeypatch):
    """As a flat bucket under gcsfuse, which refuses to rename a folder that holds anything."""
    rename = os.rename

    def refusing(source, target):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(os, "rename", refusing)

"""`codec.train`: what the command does, on arrays too, and without touching the program around it."""

import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile

import codec
from codec.cli import runtime
from codec.config import resolve
from codec.data.clips import read_clip
from codec.data.sources import arrays, index
from codec.errors import CodecWarning
from codec.files import read_rows
from codec.runs.folder import Run
from codec.training.arguments import as_overrides
from tests.support.cases import contents
from tests.support.runs import after_step, stop_after

RUN = Path("runs/a")
QUICK = {"train.validate_every": 0, "train.steps": 2}
LONGER = {"train.steps": 4}


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, shape or 2000).astype(np.float32)


def pairs(seeds=range(4)):
    return [(noise(seed), 8000) for seed in seeds]


def recordings(data):
    return arrays.index(data, "data", lambda *_: None).recordings


def test_the_function_trains_the_commands_model_and_reports_each_logged_line(recipe, ok):
    logged = []
    model = codec.train(Path(recipe), out=Path("mine"), overrides=QUICK, on_log=lambda *line: logged.append(line))
    ok("train", recipe, "train.validate_every=0", "train.steps=2")
    assert isinstance(model, codec.Model) and model.fingerprint == codec.load(RUN).fingerprint
    assert Path("mine/config.yaml").read_text() == (RUN / "config.yaml").read_text()
    assert [{"step": step, **metrics} for step, metrics in logged] == read_rows(Path("mine/metrics.jsonl"))
    assert [step for step, _ in logged] == [1, 2]
    assert {type(value) for _, metrics in logged for value in metrics.values()} == {float}


def test_a_run_on_arrays_saves_at_ctrl_c_and_resumes_only_on_those_arrays(recipe, refused, monkeypatch):
    overrides = {"train.validate_every": 0, "train.checkpoint_every": 10}
    unbroken = codec.train(recipe, data=pairs(), out="unbroken", overrides=overrides)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 1)
        codec.train(recipe, data=pairs(), overrides=overrides)
    assert Run(RUN).steps() == [2]

    before = contents(RUN)
    for arguments in ([RUN], [recipe], [RUN, "--out", "copy"]):
        assert "data=...)" in refused("train", *arguments)
    with pytest.raises(codec.CodecError, match=r'codec.train\("runs/a", data=...\)'):
        codec.train(RUN)
    with pytest.raises(codec.CodecError, match="Give the same arrays"):
        codec.train(RUN, data=pairs(range(4, 8)))
    assert contents(RUN) == before
    assert codec.train(RUN, data=pairs()).fingerprint == unbroken.fingerprint


def test_a_finished_run_refuses_to_pass_for_another_model(recipe):
    given = {"data": pairs(), "overrides": QUICK | {"train.steps": 1}}
    model, before = codec.train(recipe, **given), contents(RUN)
    for changes, message in [
        ({"overrides": given["overrides"] | {"optimizer.learning_rate": 0.5}}, r"learning_rate \S+ -> 0.5"),
        ({"data": pairs(range(1, 6))}, "2 recordings new; 1 recordings gone"),
        ({"losses": {"mine": (lambda decoded, _: decoded.mean(), 1.0)}}, "loss mine added"),
    ]:
        with pytest.raises(codec.CodecError, match=f"already at step 1.*{message}.*another --out"):
            codec.train(recipe, **given | changes)
    assert codec.train(recipe, **given).fingerprint == model.fingerprint and contents(RUN) == before


def test_an_error_in_on_log_saves_the_run_and_is_then_raised(recipe):
    with pytest.raises(ZeroDivisionError):
        codec.train(recipe, overrides=QUICK | {"train.steps": 9, "train.checkpoint_every": 9}, on_log=lambda *_: 1 / 0)
    assert Run(RUN).steps() == [2]


def test_a_second_ctrl_c_raises_at_once_and_leaves_the_process_alive(recipe, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    after_step(monkeypatch, 1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        codec.train(recipe, overrides=QUICK)
    assert Run(RUN).steps() == [] and signal.getsignal(signal.SIGINT) is handler


def test_sigterm_reaches_the_programs_own_handler_once_the_run_is_saved(recipe, monkeypatch):
    saved = []
    previous = signal.signal(signal.SIGTERM, lambda *_: saved.append(Run(RUN).steps()))
    stop_after(monkeypatch, 1, signal.SIGTERM)
    try:
        with pytest.raises(SystemExit, match="143"):
            codec.train(recipe, overrides=QUICK | LONGER)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert saved == [[2]]


def process_state():
    return {
        "jax": dict(jax.config.values),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (list(logging.root.handlers), logging.root.level, logging.root.manager.disable),
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr),
    }


@pytest.mark.parametrize("main_thread", [True, False])
def test_the_function_changes_nothing_in_the_process(recipe, monkeypatch, main_thread):
    jax.jit(lambda: 0)()  # JAX sets an option of its own when it first compiles.
    libc = SimpleNamespace(mallopt=lambda *_: pytest.fail("mallopt"), malloc_trim=lambda _: 0)
    monkeypatch.setattr(runtime.ctypes, "CDLL", lambda *_: libc)
    monkeypatch.setattr(jax.config, "update", lambda *given: pytest.fail(f"jax.config.update{given}"))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("XLA_FLAGS", "")  # An earlier test's command may have added its flags already.
    before = process_state()
    if main_thread:
        codec.train(recipe, overrides=QUICK)
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(codec.train, recipe, overrides=QUICK).result()
    assert process_state() == before and Run(RUN).steps() == [2]


@pytest.mark.slow
def test_importing_the_function_leaves_logging_and_the_environment_alone():
    script = "import jax, logging, os; before = dict(os.environ); from codec import train; "
    script += "print(logging.root.handlers, dict(os.environ.items() - before.items()))"
    environment = {key: value for key, value in os.environ.items() if key != "CRC32C_SW_MODE"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "[] {}\n"


def test_under_a_launcher_the_function_says_that_it_trains_alone(recipe, monkeypatch):
    for key, value in {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("joined"))
    with pytest.warns(CodecWarning, match="trains alone"), pytest.raises(codec.CodecError, match="does not exist"):
        codec.train(recipe, data="nowhere")


@pytest.mark.parametrize("shape, rate", [((3000,), 8000), ((2, 9000), 22050), ((6, 900), 4000), ((11, 900), 8000)])
def test_an_array_gives_the_clips_of_a_file_with_its_samples(tmp_path, shape, rate):
    soundfile.write(tmp_path / "a.wav", noise(0, *shape).T, rate, "FLOAT")
    (file,), (array,) = index(str(tmp_path / "a.wav")).recordings, recordings([(noise(0, *shape), rate)])
    for channels in (1, 2):
        np.testing.assert_array_equal(*(read_clip(item, 300, 800, 8000, channels) for item in (file, array)))


def test_an_arrays_identity_follows_from_its_samples_and_its_rate():
    audio = noise(0, 200_000)
    changed = audio.copy()
    changed[100_001] = 0
    same = [(audio, 8000), (audio[None].astype(np.float64), np.int64(8000)), [jnp.asarray(audio), 8000.0]]
    assert len({item.identity for item in recordings(same)}) == 1
    different = [(audio, 8000), (audio, 16000), (changed, 8000), (audio.reshape(-1, 2).T, 8000)]
    assert len({item.identity for item in recordings(different)}) == 4
    assert recordings([(np.arange(4) / 4, 8000)])[0].identity == "842e26c6d475d00889694fd4", "runs store it"


def test_a_lazy_sequence_is_not_kept_in_memory():
    made, most_alive = [], 0

    class Lazy:
        def __len__(self):
            return 30

        def __getitem__(self, position):
            nonlocal most_alive
            most_alive = max(most_alive, sum(reference() is not None for reference in made))
            made.append(weakref.ref(audio := noise(position)))
            return audio, 8000

    found = recordings(Lazy())
    for position, item in enumerate(found):
        np.testing.assert_array_equal(read_clip(item, 5, 10, 8000, 1)[:, 0], noise(position)[5:15])
    assert len(found) == 30 and most_alive <= 1


def test_an_item_that_has_changed_its_length_is_unreadable():
    (recording,) = recordings(data := pairs([0]))
    data[0] = noise(0, 100), 8000
    with pytest.raises(codec.CodecError, match=r"data\[0\] had 2,000 samples"):
        read_clip(recording, 0, 10, 8000, 1)


@pytest.mark.parametrize(
    "item, message",
    [
        ((np.ones(900, np.int16), 8000), "not int16. Divide"),
        ((np.array([0, np.nan]), 8000), "NaN"),
        ((np.array([0, 1e300]), 8000), "infinite"),
        ((np.zeros((1, 0)), 8000), "no samples"),
        ((np.zeros((900, 2)), 8000), "transpose"),
        ((np.zeros((100, 900)), 8000), "64 channels"),
        ((np.zeros((3, 1, 900)), 8000), r"not \[3, 1, 900\]"),
        (np.zeros((2, 900)), "must be a pair"),
        ("a.wav", "not a mix"),
        (("a.wav", 8000), "floating point"),
        ((np.zeros(900), None), "not None"),
        ((8000, np.zeros(900)), "not ndarray"),
        ((np.zeros(900), 44.1), "not 44.1"),
        ((np.zeros(900), 16), "16 Hz"),
    ],
)
def test_a_bad_item_is_named(item, message):
    with pytest.raises(codec.CodecError, match=rf"data\[1\].*{message}"):
        recordings([*pairs([0]), item])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"data": []}, "data is empty"),
        ({"data": ""}, "empty string"),
        ({"data": iter(pairs())}, r"needs len\(\)"),
        ({"data": pairs()[0]}, r"data\[0\] must be a pair"),
        ({"data": ["a", pairs()[0]]}, r"data\[1\] is not a source"),
        ({"data": pairs(), "valid": [noise(9)]}, r"valid\[0\] must be a pair"),
        ({"data": pairs(), "overrides": {"data.sources": ["a"]}}, "in place of the given arrays"),
        ({"valid": ["a", "b"]}, "one source"),
        ({"overrides": {"train.step": 1}}, "Did you mean steps"),
        ({"overrides": {"train.steps": object()}}, "train.steps=<object"),
        ({"overrides": [("train.steps", 1)]}, "must be a mapping"),
        ({"preset": "demo"}, "given as init"),
        ({"init": 3}, "model.save"),
        ({"losses": []}, "losses must be a dict"),
        ({"losses": {"mine": (np.mean, None)}}, "weight of the loss mine"),
        ({"on_log": []}, "on_log must be a function"),
        ({"out": "a.yaml"}, "file"),
    ],
)
def test_a_bad_argument_gets_one_message_and_writes_nothing(recipe, arguments, message):
    with pytest.raises(codec.CodecError, match=message):
        codec.train(recipe, **arguments)
    assert os.listdir() == [recipe]


def test_python_values_override_as_the_command_lines_text_does():
    given = {
        "train": {"steps": np.int64(7), "true_float32": np.True_},
        "optimizer.learning_rate": np.float32(1e-5),
        "optimizer.betas": (0.1, jnp.float32(0.2)),
        "model.bandwidths": np.array([2, 4]),
        "data": {"sources": [Path("a, b: [c]"), "null", "0100"], "valid": None},
    }
    text = ["train.steps=7", "train.true_float32=true", "optimizer.learning_rate=1e-5", "optimizer.betas=[0.1,0.2]"]
    text += ["model.bandwidths=[2,4]", "data.sources=['a, b: [c]', 'null', 0100]", "data.valid=null"]
    assert resolve("tiny", as_overrides(given)) == resolve("tiny", as_overrides(text)) != resolve("tiny")

"""Traces on disk save the next command's tracing, and a stale or damaged one is never used."""

import jax
import numpy as np
import pytest

from codec import traces
from codec.config import resolve_model
from codec.families.encodec.model import EncodecConfig
from codec.nn.kernels import platforms
from tests.support.cases import on_platform, random_model, real_audio, variant

TINY = resolve_model("tiny")
traced = []


def scaled(config, factor, x):
    traced.append(factor)
    return x * config.codebooks * factor


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "_folder", tmp_path / "traces")
    yield tmp_path / "traces"
    traces._exported.cache_clear()


def as_a_new_command(config=TINY, factor=2, x=np.ones(3, np.float32)):  # noqa: B008
    """The result, and whether the function had to be traced for it."""
    traces._exported.cache_clear()
    traces._traced.cache_clear()
    traced.clear()
    return float(traces.program(scaled, config, factor)(x)[0]), bool(traced)


def test_the_second_command_traces_nothing(folder):
    assert as_a_new_command() == (8, True)
    assert as_a_new_command() == (8, False)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_windows_of_a_recording_share_one_compilation(folder, caplog, platform):
    model = on_platform(platform, random_model(variant(TINY, latent_dim=5)))
    with jax.log_compiles():  # It holds for this thread, which runs the recurrent layers.
        model.encode(real_audio(model.config, 4 * 384 * model.config.hop))
    assert sum(message.startswith("Compiling jit(call)") for message in caplog.messages) == 1


def test_whatever_a_trace_depends_on_is_in_its_key(folder, monkeypatch):
    as_a_new_command()
    assert as_a_new_command(config=variant(TINY, codebooks=5)) == (10, True)
    assert as_a_new_command(factor=3) == (12, True)
    assert as_a_new_command(x=np.ones(4, np.float32)) == (8, True)
    assert as_a_new_command(x=np.ones(3, np.int32)) == (8, True)
    for setting in (platforms.forcing("gpu"), jax.default_matmul_precision("highest"), jax.enable_x64(True)):
        with setting:
            assert as_a_new_command() == (8, True)
    assert as_a_new_command() == (8, False)
    monkeypatch.setattr(traces, "_software", lambda: ("another version",))
    assert as_a_new_command() == (8, True)


def test_an_edit_of_the_source_changes_the_key(tmp_path, monkeypatch):
    (tmp_path / "nn").mkdir()
    monkeypatch.setattr(traces, "__file__", str(tmp_path / "traces.py"))
    keys = set()
    for text in ("a = 1", "a = 2"):
        (tmp_path / "nn/layer.py").write_text(text)
        keys.add(traces._software.__wrapped__())
    assert len(keys) == 2


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another entry"])
def test_a_damaged_entry_is_traced_again_and_replaced(folder, damage):
    as_a_new_command(factor=3)
    (other,) = folder.iterdir()
    as_a_new_command()
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    entry.write_bytes({"empty": b"", "cut": whole[:-9], "flipped": flipped}.get(damage, other.read_bytes()))
    assert as_a_new_command() == (8, True)
    assert as_a_new_command() == (8, False)


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert as_a_new_command() == as_a_new_command() == (8, True)


def test_a_family_of_the_users_is_never_kept(folder):
    class Mine(EncodecConfig):
        pass

    assert as_a_new_command(Mine(**TINY.model_dump())) == (8, True) and not folder.exists()


@pytest.mark.parametrize("forced", ["", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "tpu"))])
def test_a_model_codes_the_same_from_kept_traces(forced, tmp_path, monkeypatch):
    monkeypatch.setenv(platforms.VARIABLE, forced)
    audio = real_audio(TINY, 3000)[0]

    def coded():
        traces._exported.cache_clear()
        model = random_model(TINY)
        model = type(model)(model.config, model.variables)
        encoded = model.encode(audio)
        return encoded.codes.tobytes(), model.decode(encoded).tobytes()

    expected = coded()
    monkeypatch.setattr(traces, "_folder", tmp_path)
    assert coded() == expected and len(list(tmp_path.iterdir())) >= (2 if forced else 4)
    monkeypatch.setattr(jax.export, "export", None)
    assert coded() == expected

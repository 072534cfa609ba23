"""The accelerators' implementations, forced on a CPU, agree with the CPU's own."""

import jax
import numpy as np
import pytest

import codec
from codec.config import resolve
from codec.data.corpus import Recording
from codec.files import read_rows
from codec.formats import native
from codec.inference import passes, whole_pass
from codec.nn.kernels import activation, convolution, platforms
from codec.nn.kernels.geometry import Geometry
from codec.quantizers import codebook
from codec.tokens import encoding
from codec.training.codec.phases import Phase
from codec.training.codec.step import Step
from codec.training.layout import meshes
from tests.inference.test_coding import assert_same_codes
from tests.support.cases import (
    ARCHITECTURES,
    LIKE_48KHZ,
    on_platform,
    random_model,
    real_audio,
    relative_error,
    write_corpus,
)
from tests.support.layouts import assert_same_as_one_device, config_for, on_one_device

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_five_steps_are_the_cpus(platform):
    config = config_for("train.precision=float64")
    on_one_device("float64")
    with platforms.forcing(platform):
        assert_same_as_one_device(Step(config, meshes.mesh_for(config), Phase.ADVERSARIAL))


@pytest.mark.parametrize(
    "config",
    [
        ARCHITECTURES["causal"],
        *(pytest.param(c, marks=slow) for c in (ARCHITECTURES["plain"], ARCHITECTURES["stereo"], LIKE_48KHZ)),
    ],
    ids=["causal", "plain", "group norm", "segments"],
)
def test_a_batch_of_unequal_clips_gets_the_cpus_codes_and_audio(config):
    model, bandwidth = random_model(config), config.bandwidths[-1]
    clips = [real_audio(config, frames * config.hop + 3, 2)[1] for frames in (600, 330, 200, 0)]
    expected = model.encode(clips, bandwidth)
    with platforms.forcing("gpu"):
        other = on_platform("gpu", model)
        encoded, decoded = other.encode(clips, bandwidth), other.decode(expected)
    for actual, wanted, audio in zip(encoded, expected, decoded, strict=True):
        assert_same_codes(actual.codes, wanted.codes)
        assert relative_error(audio, model.decode(wanted)) < 1e-4


@slow
def test_tokenize_sends_large_batches(ok, tmp_path, monkeypatch):
    model, names, rows = random_model(ARCHITECTURES["causal"]), [f"{number}.wav" for number in range(40)], set()
    native.save(model, tmp_path / "model")
    whole = whole_pass._whole
    monkeypatch.setattr(whole_pass, "_whole", lambda *given: rows.add(len(given[4])) or whole(*given))
    with platforms.forcing("gpu"):
        ok("tokenize", write_corpus(tmp_path / "audio", names), tmp_path / "tokens", "-m", tmp_path / "model")
    assert rows == {64}
    for row in read_rows(tmp_path / "tokens" / "index.jsonl"):
        expected = model.encode(codec.read_audio(tmp_path / "audio" / row["name"], 8000, 1))
        assert_same_codes(np.load(tmp_path / "tokens" / row["codes"]), expected.codes)


def test_short_clips_are_not_padded_to_a_long_one(monkeypatch):
    groups, config = [], ARCHITECTURES["causal"]
    monkeypatch.setattr(passes.Pass, "_batch", lambda _, clips: groups.append(len(clips)) or clips)
    clips = [np.zeros((frames * config.hop, 1)) for frames in [9, 9000, 200, 5000, 70]]
    on_platform("gpu", random_model(config)).engine.encoder(1).clips(clips)
    assert groups == [2, 3]


def test_a_batch_fits_the_device_and_the_host():
    class Device:
        def __init__(self, gigabytes):
            self.memory_stats = lambda: {"bytes_limit": gigabytes * 1e9}

    assert [whole_pass.rows_for(resolve("encodec_24khz").model, Device(size)) for size in (1, 12, 60)] == [1, 16, 64]
    recordings = [Recording("", "", 1, seconds, "") for seconds in [3600] + [600] * 4 + [10] * 70]
    engine = on_platform("gpu", random_model(ARCHITECTURES["causal"])).engine
    assert list(map(len, encoding._groups(recordings, engine))) == [1, 3, 3, 68]


def test_each_trick_is_lowered_only_for_its_own_platform_and_can_be_switched_off(monkeypatch):
    def tricks(platform):
        def function(x, kernel):
            y = convolution.conv2d(activation.elu(x), kernel, Geometry(1, (1, 1), ((1, 1), (1, 1))))
            return codebook.nearest(y[0, 0], y[0, 1])

        traced = jax.jit(function).trace(np.ones((1, 4, 32, 3), np.float32), np.ones((3, 3, 3, 5), np.float32))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        marks = {"series": "exponential_minus_one" not in text, "minima": "argmin" not in text}
        return {name for name, found in (marks | {"groups": "x12x20xf32" in text}).items() if found}

    assert [tricks(platform) for platform in ("cpu", "cuda", "tpu")] == [{"series", "minima"}, set(), set()]
    for forced, expected in {"gpu": {"groups"}, "tpu": {"groups"}, "plain": set()}.items():
        monkeypatch.setenv(platforms.VARIABLE, forced)
        assert tricks("tpu") == expected
    monkeypatch.setenv(platforms.VARIABLE, "cuda")
    with pytest.raises(codec.CodecError, match="none of cpu, gpu, tpu"):
        platforms.forced()

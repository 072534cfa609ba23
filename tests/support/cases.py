"""Small architectures, real audio and comparisons that many tests share."""

import resource
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
import soundfile
from flax.traverse_util import flatten_dict, unflatten_dict

import codec
from codec.config import resolve
from codec.data import SAMPLE
from codec.families.encodec.model import EncodecConfig
from codec.module import variable_shapes
from codec.nn.kernels import platforms
from codec.runs.checkpoints import named_leaves
from tests.support.paths import ROOT

RECORDED = ROOT / "tests" / "recorded"
SPEECH = SAMPLE / "speech" / "en_librivox_0870.flac"
MUSIC = SAMPLE / "music" / "loop_tabla.flac"

_SMALL = {"filters": 2, "latent_dim": 8, "lstm_layers": 1, "codebooks": 4, "codebook_size": 16}
ARCHITECTURES = {
    "causal": EncodecConfig(**_SMALL | {"lstm_layers": 2}, strides=(2, 5), sample_rate=8000, bandwidths=(6.4, 12.8)),
    "stereo": EncodecConfig(
        **_SMALL, strides=(3, 4), sample_rate=9600, bandwidths=(12.8,), channels=2, causal=False, norm="group"
    ),
    "plain": EncodecConfig(
        **_SMALL, strides=(4, 5), sample_rate=8000, bandwidths=(6.4,), causal=False, padding="zero",
        shortcut="identity", residual_layers=2, plain_outer_blocks=2, output_tanh=True,
        decoder={"lstm_layers": 0, "norm": "none"},
    ),
}  # fmt: skip


def variant(config, **changes):
    return EncodecConfig(**config.model_dump() | changes)


# Meta's rates, hops, codebook sizes and segments, at a width that costs nothing.
_NARROW = {"filters": 2, "latent_dim": 8, "lstm_layers": 1, "strides": (16, 20), "codebooks": 8}
LIKE_24KHZ = EncodecConfig(**_NARROW, bandwidths=(1.5, 3, 6))
LIKE_48KHZ = variant(resolve("encodec_48khz").model, **_NARROW, bandwidths=(3, 6, 12))
JUDGED = resolve("tiny", ["model.channels=2", "data.clip_seconds=0.15", "loss.mel_windows=[64,128,256,512,1024]"])
"""The config of the recorded discriminator, losses and balancer."""


@cache
def _recordings(sample_rate):
    speech, music = (codec.read_audio(path, sample_rate, 1)[0] for path in (SPEECH, MUSIC))
    return speech[sample_rate // 3 :], 0.5 * music


def real_audio(config, samples, batch=1):
    """[batch, channels, samples] of speech, with music in a second channel."""
    channels = [np.resize(track, (batch, samples)) for track in _recordings(config.sample_rate)]
    return np.stack(channels[: config.channels], axis=1)


@cache
def random_model(config, seed=0):
    """Every tensor random, biases and gains too. NumPy draws them, which compiles nothing."""
    random, values = np.random.default_rng(seed), {}
    for path, leaf in flatten_dict(variable_shapes(config)).items():
        draw = random.standard_normal(leaf.shape, np.float32)
        if "kernel" in path[-1]:
            values[path] = draw / np.float32(np.sqrt(leaf.size / leaf.shape[-1]))
        elif path[-1] == "centroids":
            values[path] = draw * np.float32(0.3) * 0.7 ** np.arange(len(draw), dtype=np.float32)[:, None, None]
        elif path[-1] == "usage":
            values[path] = np.full_like(draw, 1 / config.codebook_size)
        else:
            values[path] = 0.02 * draw + (1.5 if path[-1] == "gain" else path[-1].endswith("scale"))
    if config.quantizer.kind == "rvq":
        values["ema", "quantizer", "sums"] = values["codebook", "quantizer", "centroids"] / config.codebook_size
    return codec.Model(config, unflatten_dict(values))


def on_platform(name, model):
    """A copy whose engine takes that platform's path. Call it under `platforms.forcing` to get its kernels too."""
    with platforms.forcing(name):
        copy = codec.Model(model.config, model.variables)
        assert copy.engine.accelerated == (name != "cpu")
    return copy


def relative_error(actual, expected, floor=0.0):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + floor + 1e-300)


def assert_close(actual, expected, tolerance, floor=1e-4):
    """Relative L2 for each tensor. The floor spares those that are zero but for rounding."""
    actual, expected = named_leaves(jax.device_get(actual)), named_leaves(jax.device_get(expected))
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name], floor) for name in expected}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def assert_identical(actual, expected):
    actual, expected = named_leaves(jax.device_get(actual)), named_leaves(jax.device_get(expected))
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if np.asarray(actual[name]).tobytes() != np.asarray(expected[name]).tobytes()]


def contents(folder):
    """Every file's bytes and time of change, to see that nothing was written."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def write_corpus(folder, names, seed=0):
    """A different quarter of a second of speech under each name, all of one size."""
    speech = _recordings(8000)[0]
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, np.roll(speech, -997 * number - 331 * seed)[:2000], 8000, format="WAV")
    return folder


@contextmanager
def disk_full_at(size):
    """No file can grow beyond `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

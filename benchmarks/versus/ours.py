"""The cases with this package, through the calls that a user makes."""

import itertools
from pathlib import Path

import jax
import numpy as np

import codec
from benchmarks.versus.worker import Call, serve
from codec.cli import runtime

_FIRST_STEP = 1000
"""A run's first steps all measure the balancer's norms. The timed steps are those that follow."""


def _compiled(call: Call) -> Call:
    """Workers that start together then compile together."""
    call()
    return call


def _load(folder: Path, shape: str, name: str = "native") -> tuple[codec.Model, np.ndarray, np.ndarray, float]:
    """The model, the audio, its codes, and the bandwidth of those."""
    model = codec.load(folder / name)
    audio, codes = (np.load(folder / f"{name}-{shape}.npy") for name in ("audio", "codes"))
    return model, audio, codes, model.config.kbps(codes.shape[1])


def encode(folder: Path, shape: str) -> Call:
    model, audio, _, bandwidth = _load(folder, shape)
    return _compiled(lambda: model.encode(audio, bandwidth).codes)


def decode(folder: Path, shape: str) -> Call:
    model, _, codes, _ = _load(folder, shape)
    return _compiled(lambda: model.decode(codes))


def stream(folder: Path, direction: str, shape: str, name: str = "native") -> Call:
    """One frame at a time, and one clip after another."""
    model, audio, codes, bandwidth = _load(folder, shape, name)
    clips = [np.split(clip, codes.shape[2], axis=-1) for clip in (audio if direction == "encode" else codes)]
    live = model.encoder_stream(bandwidth) if direction == "encode" else model.decoder_stream()
    return _compiled(lambda: np.array([np.concatenate([*map(live.push, clip), live.flush()], -1) for clip in clips]))


def light(folder: Path, direction: str, shape: str) -> Call:
    return stream(folder, direction, shape, "light")


def pool(folder: Path, direction: str, shape: str) -> Call:
    """Each push has one frame of every clip. Opening and closing the streams is timed too."""
    model, audio, codes, bandwidth = _load(folder, shape)
    frames = np.split(audio if direction == "encode" else codes, codes.shape[2], axis=-1)
    live = model.encoder_pool(len(codes), bandwidth) if direction == "encode" else model.decoder_pool(len(codes))

    def call() -> np.ndarray:
        pushes = [live.push(dict(enumerate(frame))) for frame in frames]
        return np.array([np.concatenate([*(push[key] for push in pushes), live.close(key)], -1) for key in pushes[0]])

    return _compiled(call)


def train(folder: Path, shape: str, precision: str) -> Call:
    from safetensors.numpy import load_file

    from codec.config import resolve
    from codec.families.encodec import tensors
    from codec.training.codec import state
    from codec.training.codec.phases import Phase
    from codec.training.codec.step import Step
    from codec.training.layout import meshes
    from parallel.mesh import global_batch

    audio = np.load(folder / f"audio-{shape}.npy").mT
    settings = [f"train.batch_size={len(audio)}", "mesh.data=1", "quantizer.bandwidth_dropout=false"]
    config = resolve("encodec_24khz", [*settings, "model.bandwidths=[6]", f"train.precision={precision}"])
    judge = tensors.discriminator_from_torch(state.shapes(config).discriminator, load_file(folder / "judge"))
    step = Step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)
    current = step.place(
        jax.jit(state.assemble, static_argnums=0)(config, codec.load(folder / "native").variables, judge)
    )

    step.compile()

    numbers = itertools.count(_FIRST_STEP)

    def call() -> np.ndarray:
        nonlocal current
        batch = global_batch(step.mesh, audio, len(audio))
        current, metrics = jax.block_until_ready(step(current, batch, next(numbers)))
        assert metrics["train/skipped"] == 0
        return np.array([metrics[f"loss/{name}"] for name in ("waveform", "mel")])

    return call


def product(folder: Path, size: str) -> Call:
    matrix = jax.random.normal(jax.random.key(0), (int(size), int(size)))
    square = jax.jit(lambda x: x @ x)
    return lambda: np.array(square(matrix).block_until_ready().shape)


if __name__ == "__main__":
    runtime.cache_compilations()
    cases = {case.__name__: case for case in (encode, decode, stream, light, pool, train, product)}
    serve(cases, lambda: (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))

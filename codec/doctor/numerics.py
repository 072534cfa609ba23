"""The checks that compare this hardware's results with the CPU's, on a small model with the whole recipe."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from codec import files
from codec.bitstream.encoded import Encoded
from codec.config import Config, resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.errors import CodecError
from codec.inference.model import Model
from codec.nn.kernels import platforms
from codec.runs.checkpoints import Checkpoints, named_leaves
from codec.training.codec import state as states
from codec.training.codec.phases import Phase
from codec.training.codec.state import TrainState
from codec.training.codec.step import Step
from parallel import make_mesh
from parallel.mesh import global_batch, local_examples, to_host
from parallel.runtime.job import Job

_MODEL = ["model.norm=none", "model.residual_layers=0", "discriminator.windows=[64]", "loss.mel_windows=[64]"]
_LOSS_ERROR, _GRADIENT_ERROR = 1e-3, 2e-2
"""Rounding gives about 1e-6. One near-tied code, or one value at an activation's kink, gives up to a tenth of these."""
_NEAR_TIES, _AUDIO_ERROR = 0.01, 1e-4
_CLIPS, _TIMED_STEPS = 5, 20


class Numerics:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._batch_size = 2 * jax.device_count() * max(1, 4 // jax.device_count())
        self._trained: tuple[Step, TrainState] | None = None

    def step(self) -> str | None:
        """Compare a step on all devices, in two microbatches, with one on a single CPU device."""
        step = Step(self._config("mesh.microbatches=2"), make_mesh(), Phase.ADVERSARIAL)
        first = self._job.from_first(self._first if self._job.leads else None, states.shapes(step.config))
        step.compile()
        self._job.sync()
        self._job.doing("checking: training step", long=True)
        state, actual = self._take(step, first)
        self._trained = step, state
        if not self._job.leads:
            return None
        with _reference():
            mesh = make_mesh(devices=[platforms.current_device()])
            expected = self._take(Step(self._config(), mesh, Phase.ADVERSARIAL), first)[1]
        errors = {name: _relative_error(actual[name], expected[name]) for name in expected}
        limits = {name: _LOSS_ERROR if name.startswith("loss/") else _GRADIENT_ERROR for name in errors}
        if wrong := [f"{name} by {errors[name]:.1e}" for name in errors if not errors[name] <= limits[name]]:
            raise CodecError(f"it differs from the CPU's: {', '.join(wrong)}. {_advice()}")
        return f"losses, gradients and codebooks are the CPU's within {max(errors.values()):.0e}"

    def step_time(self) -> str | None:
        if self._trained is None:
            return None
        (step, state), seconds = self._trained, []
        audio = self._audio(step)
        for number in range(2, 2 + _TIMED_STEPS):
            started = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, audio, number))
            seconds.append(time.perf_counter() - started)
        self._trained = step, state
        timing = f"{1000 * statistics.median(seconds):.1f} ms for this small model on {self._batch_size} clips"
        return timing if self._job.leads else None

    def codes(self) -> str:
        audio, (expected, decoded) = self._clips, self._on_the_cpu
        differing, errors = [], []
        # The training step has tried every device, and each further one here would compile again.
        for device in dict.fromkeys([jax.local_devices()[0], jax.local_devices()[-1]]):
            with jax.default_device(device):
                model = self._model()
                differing.append(_differing_frames(model.encode(audio, model.bandwidths[-1]).codes, expected.codes))
                errors.append(_relative_error(model.decode(expected), decoded))
            _require_same(f"on {device}", differing[-1], errors[-1])
        return f"{max(differing):.1%} of frames differ from the CPU's, and decoded audio by {max(errors):.0e}"

    def stream(self) -> str:
        model, (expected, decoded) = self._model(), self._on_the_cpu
        encoder, decoder = model.encoder_stream(model.bandwidths[-1]), model.decoder_stream()
        pieces = np.split(self._clips[0], range(150, self._clips.shape[-1], 150), axis=-1)
        codes = np.concatenate([*map(encoder.push, pieces), encoder.flush()], axis=-1)
        frames = np.split(expected.codes[0], expected.codes.shape[-1], axis=-1)
        audio = np.concatenate([*map(decoder.push, frames), decoder.flush()], axis=-1)
        differing, error = _differing_frames(codes, expected.codes[0]), _relative_error(audio, decoded[0])
        _require_same("in a stream", differing, error)
        return f"{differing:.1%} of frames differ from the CPU's offline codes, and decoded audio by {error:.0e}"

    def checkpoint(self, folder: Path) -> str | None:
        if not self._job.leads:
            return None
        state = to_host(self._trained[1]) if self._trained else self._first
        with files.naming(folder), files.workspace(folder) as place:
            (checkpoints := Checkpoints(place / "checkpoints")).save(1, state, keep=2)
            restored = checkpoints.read(1)
        for name, leaf in named_leaves(state).items():
            if np.asarray(jax.device_put(restored[name])).tobytes() != leaf.tobytes():
                raise CodecError(f"{name} came back changed. Suspect the file system of {folder}, and try another.")
        return "the state comes back from the folder and the device bit for bit"

    def _config(self, *overrides: str) -> Config:
        return resolve("tiny", [*_MODEL, f"train.batch_size={self._batch_size}", "train.true_float32=true", *overrides])

    @cached_property
    def _sampler(self) -> ClipSampler:
        return ClipSampler(sources.index(str(SAMPLE)).recordings, self._config())

    @cached_property
    def _first(self) -> TrainState:
        with _reference():
            return states.initial(self._config(), self._sampler)

    def _audio(self, step: Step) -> jax.Array:
        rows = self._sampler.batch(1, local_examples(step.mesh, self._batch_size))
        return global_batch(step.mesh, rows, self._batch_size)

    def _take(self, step: Step, first: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """The state after step 1, and what is compared of it."""
        audio = self._audio(step)
        primed, _ = step(step.place(first), audio, 1)
        state, metrics = step(primed, audio, 1)
        host = to_host(state)
        return state, {
            **{name: np.asarray(value) for name, value in metrics.items() if name.startswith("loss/")},
            # After one step Adam's first moment is the gradient times a constant.
            "the codec's gradients": host.generator_optimizer[0].mu,
            "the discriminator's gradients": host.discriminator_optimizer[0].mu,
            "the codebooks": host.quantizer,
        }

    def _model(self) -> Model:
        return states.averaged_model(self._config(), self._first)

    @cached_property
    def _clips(self) -> np.ndarray:
        """[clips, channels, samples], each of several training clips."""
        return self._sampler.batch(0, range(5 * _CLIPS)).reshape(_CLIPS, 1, -1)

    @cached_property
    def _on_the_cpu(self) -> tuple[Encoded, np.ndarray]:
        """The codes and the decoded audio. Clips go one at a time, so that even a CPU compares two programs."""
        with _reference():
            model = self._model()
            alone = [model.encode(self._clips[row], model.bandwidths[-1]) for row in range(_CLIPS)]
            decoded = np.stack([model.decode(encoded) for encoded in alone])
        return Encoded(np.stack([encoded.codes for encoded in alone]), self._clips.shape[-1]), decoded


@contextmanager
def _reference() -> Iterator[None]:
    with platforms.on_the_cpu(), platforms.forcing("cpu"):
        yield


def _relative_error(actual: Any, expected: Any) -> float:
    a, b = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (actual, expected))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30))


def _differing_frames(actual: np.ndarray, expected: np.ndarray) -> float:
    return float((actual != expected).any(-2).mean())


def _require_same(where: str, differing: float, error: float) -> None:
    if not (differing <= _NEAR_TIES and error <= _AUDIO_ERROR):
        raise CodecError(
            f"{where}, {differing:.1%} of frames get other codes than on the CPU, and decoded audio differs by "
            f"{error:.0e}. {_advice()}"
        )


def _advice() -> str:
    platform = platforms.forced() or jax.default_backend()
    if platform == "cpu":
        return "Do not train here. Try another version of JAX, and report this."
    other = "plain" if platform == "tpu" else "cpu"
    return (
        f"Run the doctor with {platforms.VARIABLE}={other}. If it then passes, the fault is in our implementations for "
        f"the {platform.upper()}, and that setting is safe. If not, try another version of JAX. Please report either."
    )

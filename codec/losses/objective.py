"""The losses on a run's decoded audio, and their weights."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
from jaxtyping import Array

from codec.config import Config
from codec.errors import CodecError
from codec.losses.compressed_spectrum import CompressedSpectrumLoss
from codec.losses.log_mel import LogMelLoss
from codec.losses.reconstruction import MelLoss, WaveformLoss

LossFunction = Callable[[Array, Array], Array]
"""Takes decoded and original audio, each [batch, samples, channels], and returns a mean over the examples."""
OwnLosses = Mapping[str, tuple[LossFunction, float]]
"""The functions that a caller of `codec.train` gives, by name, each with its weight."""

ADVERSARIAL = ("adversarial", "feature")
RESERVED = (*ADVERSARIAL, "discriminator", "commitment", "distillation")
"""The names under which other parts of the step log their losses."""
_MEL_FORMS = {"power": MelLoss, "log_magnitude": LogMelLoss, "compressed_spectrum": CompressedSpectrumLoss}


@dataclass(frozen=True)
class Objective:
    reconstruction: Mapping[str, LossFunction]
    """The losses that need no discriminator. All are logged, those with a weight of zero too."""
    weights: Mapping[str, float]
    """The weight of each of those, and of the two adversarial losses."""

    def in_use(self, adversarial: bool) -> dict[str, float]:
        """The weights of the losses whose gradients reach the codec."""
        return {
            name: weight for name, weight in self.weights.items() if weight and (adversarial or name not in ADVERSARIAL)
        }


def objective_of(config: Config, own: OwnLosses | None = None) -> Objective:
    settings, rate = config.loss, config.model.output_rate
    mel = _MEL_FORMS[settings.mel_form]
    functions: dict[str, LossFunction] = {
        "waveform": WaveformLoss(sample_rate=rate),
        "mel": mel(sample_rate=rate, windows=settings.mel_windows, **settings.mel_options),  # type: ignore[call-arg]
    }
    weights = {name: getattr(settings, name) for name in (*functions, *ADVERSARIAL)}
    for index, choice in enumerate(settings.extra):
        name = f"{choice.kind}_{index}" if choice.kind in (*functions, *RESERVED) else choice.kind
        functions[name], weights[name] = choice.build(sample_rate=rate), choice.weight
        _check_result(name, functions[name], config)
    if not isinstance(own, Mapping | None):
        raise CodecError(f'losses must be a dict, such as {{"hiss": (function, 1.0)}}, not {type(own).__name__}.')
    for name, given in (own or {}).items():
        _check_given(name, given, taken=(*functions, *RESERVED))
        functions[name], weights[name] = given[0], float(given[1])
        _check_result(name, given[0], config)
    return Objective(functions, weights)


def _check_given(name: str, given: object, taken: tuple[str, ...]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
        raise CodecError(f"A loss's name must be letters, digits and _, not {name!r}.")
    if name in taken:
        raise CodecError(f"There is a loss called {name} already. Give yours another name.")
    if not (isinstance(given, tuple | list) and len(given) == 2 and callable(given[0])):
        raise CodecError(f"losses[{name!r}] must be a function and its weight, such as (function, 1.0).")
    if not isinstance(given[1], Real) or not 0 <= float(given[1]) < math.inf:
        raise CodecError(f"The weight of the loss {name} must be a finite number of at least 0, not {given[1]!r}.")


def _check_result(name: str, function: LossFunction, config: Config) -> None:
    audio = jax.ShapeDtypeStruct((2, config.drawn_samples, config.model.channels), jnp.float32)
    try:
        result = jax.eval_shape(lambda decoded, original: function(decoded, original), audio, audio)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise CodecError(
            f"The loss {name} is compiled, so it must use jax.numpy, and not NumPy, float() or `if` on its arguments."
        ) from error
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise CodecError(f"The loss {name} must return one float, the mean over the examples, not {result}.")

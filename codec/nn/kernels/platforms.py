"""Choosing among implementations of a computation that give the same result, each fast on one kind of hardware.

The choice is made when a program is lowered, so one trace serves a CPU, a GPU and a TPU.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from codec.errors import CodecError

VARIABLE = "CODEC_FORMS"
"""This environment variable forces one platform's implementations on any hardware.

`plain` gives a GPU's, but leaves convolutions to XLA without any reshaping.
"""
_CHOICES = ("cpu", "gpu", "tpu", "plain")
_forced = jax.make_user_context(None)
_plain_gradients = jax.make_user_context(False)


def forced() -> str | None:
    """The platform that `forcing` or the environment names, or None if the hardware decides."""
    name = _forced.value or os.environ.get(VARIABLE) or None
    if name not in (None, *_CHOICES):
        raise CodecError(f"{VARIABLE}={name} is none of {', '.join(_CHOICES)}. Unset it to let the hardware decide.")
    return name


def forcing(name: str | None) -> AbstractContextManager[Any]:
    """Within the block, this thread traces that platform's implementations."""
    return _forced(name)


def plain_gradients() -> AbstractContextManager[Any]:
    """Within the block, layers leave their gradients to autodiff, which is slower but has a forward mode too."""
    return _plain_gradients(True)


def wants_plain_gradients() -> bool:
    return _plain_gradients.value


def wants_accelerator_gradients() -> bool:
    """Whether to use the gradients that move fewer bytes, which a CPU does not gain from."""
    return forced() in ("gpu", "tpu") and not wants_plain_gradients()


def choose(*operands: Any, cpu: Callable, gpu: Callable, tpu: Callable | None = None) -> Any:
    """Call the platform's implementation on the operands. A TPU takes the GPU's unless it has its own."""
    implementations = {"cpu": cpu, "gpu": gpu, "tpu": tpu or gpu}
    if name := forced():
        return implementations.get(name, gpu)(*operands)
    others = {name: function for name, function in implementations.items() if function is not gpu}
    return lax.platform_dependent(*operands, default=gpu, **others) if others else gpu(*operands)


def scan(step: Callable, start: Any, inputs: Any, unroll: int | bool, reverse: bool = False) -> Any:
    """`lax.scan`, unrolled on a GPU, where the host drives each iteration. A TPU runs its loops itself."""
    rolled = partial(lax.scan, step, reverse=reverse)
    return choose(start, inputs, cpu=rolled, gpu=partial(rolled, unroll=unroll), tpu=rolled)


def cond(condition: jax.Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond` for cheap branches. An accelerator computes both, since a conditional makes it wait for the host."""

    def both(condition: jax.Array) -> Any:
        return jax.tree.map(partial(jnp.where, condition), if_true(), if_false())

    return choose(condition, cpu=lambda condition: lax.cond(condition, if_true, if_false), gpu=both)


def current_device() -> jax.Device:
    """The device that a new array goes to."""
    (device,) = jax.device_put(0).devices()
    return device


def cpu_device() -> jax.Device | None:
    """This process's first CPU device, or None if JAX_PLATFORMS rules it out."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def on_the_cpu() -> AbstractContextManager[Any]:
    """Within the block, new arrays go to the CPU if JAX may use it."""
    return jax.default_device(device) if (device := cpu_device()) else nullcontext()


def current_precision() -> str | None:
    """The precision of matrix products. A custom gradient carries it, as it may be traced after its block has ended."""
    return jax.default_matmul_precision.value

"""A stream as a pure function, from a state and a chunk of whole frames to the next state and an output.

With the built-in layers, every array in a state has a leading axis of rows, and each row is a stream of its own.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.inference.network import Network, PartName, State
from codec.module import apply_quantizer
from codec.nn.interface import Variables

GROUP = 8
"""On a CPU, the layers beside the audio take this many rows at a time. With more, their buffers outgrow the cache, and
come fresh from the system in every step, which then spends a fifth of its time on page faults."""


def frames_ahead(network: Network) -> int:
    """The frames that an encoder's first layer waits for."""
    return network.layers[0].held_steps // network.steps_in if network.encoding else 0


def startup_frames(network: Network) -> int:
    """The frames that a stream's first step needs. Refuses a network that cannot stream."""
    layers, reasons = network.layers[1:] if frames_ahead(network) else network.layers, []
    if ahead := [layer.name for layer in layers if layer.reach[1] or layer.spans_input]:
        reasons.append(f"it is not causal (its {network.name}'s layer {ahead[0]} looks ahead)")
    if network.config.segment_seconds:
        reasons.append("it codes in segments")
    if network.config.loudness_scale:
        reasons.append("its loudness scale needs the whole recording")
    if reasons:
        raise CodecError(f"This model cannot stream: {', and '.join(reasons)}. `encode` and `decode` take any length.")
    needed = (layer.startup_steps // steps + 1 for layer, steps in zip(network.layers, network.steps, strict=False))
    return max(needed) + frames_ahead(network)


def checked_step(network: Network, codebooks: int | None, variables: Variables, state: State | None, chunk: Any) -> Any:
    """`step` for a user's own chunks of audio or codes, on any device."""
    channels, given = network.config.channels, f"{chunk.dtype} {list(chunk.shape)}"
    if network.encoding and not (jnp.issubdtype(chunk.dtype, jnp.floating) and chunk.shape[-2:-1] == (channels,)):
        raise CodecError(
            f"`step` takes floating-point audio, with full scale at 1, as [..., {channels}, samples], not {given}."
        )
    if not network.encoding and not (jnp.issubdtype(chunk.dtype, jnp.integer) and chunk.ndim >= 2):
        raise CodecError(f"`step` takes integer codes as [..., codebooks, frames], not {given}.")
    return step(network, codebooks, "highest", variables, state, chunk)


def _step(
    network: Network,
    codebooks: int | None,
    precision: str,
    variables: Variables,
    state: State | None,
    chunk: Any,
    lengths: Any = None,
    in_groups: bool = False,
) -> tuple[State, jax.Array]:
    """The chunk and the output are [..., features, steps]. `lengths` says where a recording's last chunk ends."""
    frame, first = network.steps_in, network.steps_in * startup_frames(network)
    if chunk.shape[-1] % frame or chunk.shape[-1] < (first if state is None else frame):
        raise CodecError(
            f"`step` takes whole frames of {frame}, and at least {first} to start a stream, not {chunk.shape[-1]}. "
            "`push` takes any size."
        )
    rows = chunk.reshape(-1, *chunk.shape[-2:]).mT
    with jax.default_matmul_precision(precision):
        if in_groups and lengths is None and len(rows) > GROUP and len(rows) % GROUP == 0:
            y, state = _run_in_groups(network, codebooks, variables, rows, state or {})
        else:
            y, state = network.run("whole", codebooks, variables, rows, lengths, state or {}, spans=None)
    for layer in network.layers:
        if layer.reach[0] and "past" not in state[str(layer.name)]:
            raise CodecError(f"This model cannot stream: its layer {layer.name} looks back, but keeps no `past`.")
    return state, y.reshape(*chunk.shape[:-2], *y.shape[1:]).mT


def _run_in_groups(
    network: Network, codebooks: int | None, variables: Variables, x: Any, state: State
) -> tuple[jax.Array, State]:
    """The inner layers take all rows at once, and the outer ones a group at a time."""

    def run(part: PartName, x: Any, own: State) -> tuple[jax.Array, State]:
        return network.run(part, codebooks if part == "inner" else None, variables, x, None, own, spans=None)

    def run_outer(x: Any) -> tuple[jax.Array, State]:
        own = {name: state[name] for layer in network.part("outer").layers if (name := str(layer.name)) in state}
        groups = jax.tree.map(lambda leaf: leaf.reshape(-1, GROUP, *leaf.shape[1:]), (x, own))
        results = jax.lax.map(lambda group: run("outer", *group), groups)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)

    if network.encoding:
        x, outer = run_outer(x)
        y, inner = run("inner", x, state)
    else:
        x, inner = run("inner", x, state)
        y, outer = run_outer(x)
    return y, inner | outer


step = jax.jit(_step, static_argnums=(0, 1, 2))
step_in_place = jax.jit(_step, static_argnums=(0, 1, 2), static_argnames="in_groups", donate_argnames="state")
"""It writes the next state over the one that it is given, which saves copying a transformer's keys and values."""


@partial(jax.jit, static_argnums=(0, 1))
def dequantize(config: ModelConfig, precision: str, variables: Variables, codes: Any, codebooks: Any) -> Any:
    """The latents of the first `codebooks` codebooks, a number that is not compiled in."""

    def decode(count: int) -> Any:
        return apply_quantizer(config, variables, "decode", codes[..., :count])

    with jax.default_matmul_precision(precision):
        return jax.lax.switch(codebooks - 1, [partial(decode, count + 1) for count in range(config.codebooks)])

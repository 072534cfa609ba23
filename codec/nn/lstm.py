"""Stacked LSTM layers with a skip connection."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.nn.kernels.recurrence import product_with
from codec.nn.layers import declare, declare_bias, widen
from codec.nn.padding import Lengths, Signal

Carry = tuple[Array, Array]
_UNROLL = 15
"""Frames in each turn of the loop on a GPU. It divides the 75 or 150 of a training clip."""


class LSTM(Layer):
    """Stacked layers with a skip connection. Gates are in PyTorch's order: input, forget, cell, output.

    When the `carry` collection is mutable the state starts from it and is left there. For overlapping chunks,
    a `span` variable in the `window` collection gives the step at which that state applies and the step before
    which it is taken.
    """

    layers: int

    @property
    def recurrent(self) -> bool:
        return True

    @nn.nowrap
    def initial_carry(self, params: Variables, rows: int) -> Variables:
        zeros = jax.device_put(np.zeros((rows, len(params["hidden_kernel_0"])), np.float32))
        return {f"layer_{index}": (zeros, zeros) for index in range(self.layers)}

    @nn.compact
    def __call__(self, x: Signal, lengths: Lengths = None) -> Signal:
        width = x.shape[-1]
        shape, bound = (width, 4 * width), 1 / math.sqrt(width)

        def kernel(name: str) -> Array:
            value = declare(self, name, shape, lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound))
            return value.astype(x.dtype)

        y = x.swapaxes(0, 1)
        for index in range(self.layers):
            from_input, from_hidden = kernel(f"input_kernel_{index}"), kernel(f"hidden_kernel_{index}")
            # One bias would do; two keep PyTorch's checkpoints exact in both directions.
            bias = sum(declare_bias(self, 4 * width, f"{side}_bias_{index}") for side in ("input", "hidden"))
            zeros = jnp.zeros_like(y[0])
            carry = self.get_variable("carry", f"layer_{index}", (zeros, widen(zeros)))
            # The input's share of the gates is one large product outside the scan.
            gates = y @ from_input + jnp.asarray(bias, x.dtype)
            carry, y = _recur(from_hidden, carry, gates, self.get_variable("window", "span"))
            if self.is_mutable_collection("carry") and not self.is_initializing():
                self.put_variable("carry", f"layer_{index}", carry)
        return x + y.swapaxes(0, 1)


def _cell(gates: Array, cell: Array) -> Carry:
    enter, forget, candidate, leave = jnp.split(widen(gates), 4, axis=-1)
    cell = nn.sigmoid(forget) * cell + nn.sigmoid(enter) * jnp.tanh(candidate)
    return (nn.sigmoid(leave) * jnp.tanh(cell)).astype(gates.dtype), cell


def _recur(kernel: Array, start: Carry, gates: Array, span: Array | None) -> tuple[Carry, Array]:
    if span is None:
        states = _states.fun if platforms.wants_plain_gradients() else _states
        hidden, cells = states(kernel, start, gates, platforms.current_precision())
        return (hidden[-1], cells[-1]), hidden

    product = product_with(kernel, gates.shape[1], platforms.current_precision())

    def step(carry: Carry, item: tuple[Array, Array]) -> tuple[Carry, Carry]:
        hidden, cell = jax.tree.map(lambda given, own: jnp.where(item[0] == span[0], given, own), start, carry)
        carry = _cell(product(hidden, item[1]), cell)
        return carry, carry

    _, (hidden, cells) = platforms.scan(step, start, (jnp.arange(len(gates)), gates), _UNROLL)
    return (hidden[span[1] - 1], cells[span[1] - 1]), hidden


def _states_forward(kernel: Array, start: Carry, gates: Array, precision: str | None) -> tuple[Carry, tuple]:
    product = product_with(kernel, gates.shape[1], precision)

    def step(carry: Carry, from_input: Array) -> tuple[Carry, Any]:
        total = product(carry[0], from_input)
        carry = _cell(total, carry[1])
        return carry, (carry, total)

    _, (states, totals) = platforms.scan(step, start, gates, _UNROLL)
    return states, (kernel, start, states, totals)


def _states_backward(precision: str | None, saved: tuple, cotangents: Carry) -> tuple[Array, Carry, Array]:
    """Autodiff would add to the kernel's gradient at every step. Here it is one product after the scan."""
    kernel, start, states, totals = saved
    hidden, cells = (jnp.concatenate([first[None], rest[:-1]]) for first, rest in zip(start, states, strict=True))
    product = product_with(kernel.T, totals.shape[1], precision)

    def step(later: Carry, item: tuple[Array, Array, Carry]) -> tuple[Carry, Array]:
        total, cell, own = item
        d_total, d_cell = jax.vjp(_cell, total, cell)[1](jax.tree.map(jnp.add, later, own))
        return (product(d_total, jnp.zeros_like(later[0])), d_cell), d_total

    d_start, d_gates = platforms.scan(
        step, jax.tree.map(jnp.zeros_like, start), (totals, cells, cotangents), _UNROLL, reverse=True
    )
    return jnp.einsum("tbi,tbo->io", hidden, d_gates, precision=precision), d_start, d_gates


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _states(kernel: Array, start: Carry, gates: Array, precision: str | None) -> Carry:
    """The hidden and cell states after each step."""
    return _states_forward(kernel, start, gates, precision)[0]


_states.defvjp(_states_forward, _states_backward)

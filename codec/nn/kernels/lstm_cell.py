"""One LSTM layer's recurrence, and its gradient. On a GPU, each step of either is one product and one other kernel.

Gates are in PyTorch's order: input, forget, cell, output. Arrays over time are [steps, batch, ...].
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxtyping import Array

from codec.nn.kernels import platforms
from codec.nn.kernels.recurrence import product_with

Carry = tuple[Array, Array]
"""The hidden state, and the cell's, which is at least float32."""
_TURN_LENGTHS = range(20, 7, -1)
"""A GPU's loop is unrolled into turns of several steps. These are the lengths that a turn may have."""


def recur(kernel: Array, start: Carry, gates: Array, span: Array | None = None) -> tuple[Carry, Array]:
    """The last state, and the hidden state after each step. `gates` is the input's share of them.

    With a `span`, the state `start` applies at step `span[0]`, and the result's is the one before step `span[1]`.
    """
    if span is None:
        states = _states.fun if platforms.wants_plain_gradients() else _states
        hidden, cell = states(kernel, start, gates, platforms.current_precision())
        return (hidden[-1], cell), hidden

    product = product_with(kernel, gates.shape[1], platforms.current_precision())

    def step(carry: Carry, item: tuple[Array, Array]) -> tuple[Carry, Carry]:
        index, from_input = item
        hidden, cell = jax.tree.map(lambda given, own: jnp.where(index == span[0], given, own), start, carry)
        carry = _cell(product(hidden, from_input), cell)
        return carry, carry

    _, (hidden, cells) = platforms.scan(step, start, (jnp.arange(len(gates)), gates), _turn_length(len(gates)))
    return (hidden[span[1] - 1], cells[span[1] - 1]), hidden


def _turn_length(steps: int) -> int:
    """The length that leaves the fewest steps over, since those are compiled apart from the loop."""
    return min(_TURN_LENGTHS, key=lambda length: steps % length)


def _cell(gates: Array, cell: Array) -> Carry:
    enter, forget, candidate, leave = jnp.split(gates.astype(cell.dtype), 4, axis=-1)
    cell = sigmoid(forget) * cell + sigmoid(enter) * jnp.tanh(candidate)
    return (sigmoid(leave) * jnp.tanh(cell)).astype(gates.dtype), cell


def _slopes(gates: Array, earlier_cells: Array) -> tuple[Array, Array, Array]:
    """The derivatives of `_cell` for many steps at once, each with an axis for the gates.

    Returns d output / d cell, d cell / d earlier cell, and d cell / d gate. The output gate does not reach the cell,
    so its place holds d output / d gate.
    """
    by_gate = gates.astype(earlier_cells.dtype).reshape(*gates.shape[:-1], 4, -1)
    enter, forget, candidate, leave = jnp.split(by_gate, 4, axis=-2)
    enter, forget, candidate, leave = sigmoid(enter), sigmoid(forget), jnp.tanh(candidate), sigmoid(leave)
    earlier = earlier_cells[..., None, :]
    squashed = jnp.tanh(forget * earlier + enter * candidate)
    by_gates = [
        candidate * enter * (1 - enter),
        earlier * forget * (1 - forget),
        enter * (1 - jnp.square(candidate)),
        squashed * leave * (1 - leave),
    ]
    return leave * (1 - jnp.square(squashed)), forget, jnp.concatenate(by_gates, axis=-2).astype(gates.dtype)


def _states_forward(kernel: Array, start: Carry, gates: Array, precision: str | None) -> tuple[Carry, tuple]:
    product = product_with(kernel, gates.shape[1], precision)

    def step(carry: Carry, from_input: Array) -> tuple[Carry, Any]:
        earlier_hidden, earlier_cell = carry
        total = product(earlier_hidden, from_input)
        hidden, cell = _cell(total, earlier_cell)
        return (hidden, cell), (hidden, earlier_cell, total)

    (_, cell), (hidden, earlier_cells, totals) = platforms.scan(step, start, gates, _turn_length(len(gates)))
    return (hidden, cell), (kernel, start[0], hidden, earlier_cells, totals)


def _states_backward(precision: str | None, saved: tuple, cotangents: Carry) -> tuple[Array, Carry, Array]:
    """Autodiff would add to the kernel's gradient at every step. Here it is one product after the scan."""
    kernel, first_hidden, hidden, earlier_cells, totals = saved
    steps, batch, _ = totals.shape
    product, length = product_with(kernel.T, batch, precision), _turn_length(steps)
    is_output_gate = np.arange(4)[:, None] == 3

    def step(later: Carry, item: tuple[tuple[Array, Array, Array], Array]) -> tuple[Carry, Array]:
        """The cell's gradient is kept once for each gate, so that both results have one shape and one kernel."""
        (by_cell, by_earlier_cell, by_gates), d_earlier_output = item
        d_output, d_cell = later
        d_output = d_output.astype(by_cell.dtype)[:, None]
        d_cell = d_cell + d_output * by_cell
        d_total = (jnp.where(is_output_gate, d_output, d_cell) * by_gates).astype(totals.dtype).reshape(batch, -1)
        return (product(d_total, d_earlier_output), d_cell * by_earlier_cell), d_total

    def turn(later: Carry, items: tuple[Array, ...]) -> tuple[Carry, Array]:
        """The slopes of a few steps are computed together, and are still in the cache when the steps read them."""
        totals, earlier_cells, d_earlier_outputs = items
        slopes = jax.lax.optimization_barrier(_slopes(totals, earlier_cells))
        return platforms.scan(step, later, (slopes, d_earlier_outputs), length, reverse=True)

    d_outputs, d_last_cell = cotangents
    items = totals, earlier_cells, jnp.concatenate([jnp.zeros_like(d_outputs[:1]), d_outputs[:-1]])
    turns = 1 if steps % length else steps // length
    by_turn = tuple(x.reshape(turns, -1, *x.shape[1:]) for x in items)
    end = d_outputs[-1], jnp.repeat(d_last_cell[:, None], 4, axis=1)
    (d_hidden, d_cell), d_gates = jax.lax.scan(turn, end, by_turn, reverse=True)
    d_gates = d_gates.reshape(totals.shape)
    earlier_hidden = jnp.concatenate([first_hidden[None], hidden[:-1]])
    return jnp.einsum("tbi,tbo->io", earlier_hidden, d_gates, precision=precision), (d_hidden, d_cell[:, 0]), d_gates


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _states(kernel: Array, start: Carry, gates: Array, precision: str | None) -> Carry:
    """The hidden state after each step, and the cell's after the last."""
    return _states_forward(kernel, start, gates, precision)[0]


_states.defvjp(_states_forward, _states_backward)

"""What training and inference ask of a layer. They never look at its name or its class."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

Variables = dict[str, Any]


class Layer(nn.Module):
    """One step of an encoder or a decoder, and one block of the training step.

    `__call__(x, lengths=None)` takes and returns [batch, steps, channels], and computes in the dtype of `x`. If
    `lengths` is given, each row ends there, and what lies beyond must not affect what lies before. The defaults here
    describe a layer that treats each step on its own.

    In a stream, the `past` collection is mutable, and a layer leaves there what it needs for the next chunk.
    """

    @nn.nowrap
    def output_length(self, length: Array | int) -> Array | int:
        """The number of output steps for an input of `length` steps."""
        return length

    @property
    def reach(self) -> tuple[int, int]:
        """How many input steps an output looks back, and how many it looks ahead."""
        return 0, 0

    @property
    def spans_input(self) -> bool:
        """Whether each output depends on the whole input, which then cannot be cut into windows."""
        return False

    @property
    def startup_steps(self) -> int:
        """How many input steps beyond the first the layer needs before it can start a stream."""
        return 0

    @property
    def held_steps(self) -> int:
        """How many input steps it holds back in a stream, to look ahead at them.

        Only an encoder's first layer may, and only whole frames. Zeros follow the end of a stream, as they do offline.
        """
        return 0

    @property
    def recurrent(self) -> bool:
        """Whether it has a state of fixed size, which takes the place of a reach and is kept in `carry`.

        The layer starts from that collection, and leaves its new state there if it is mutable. Windows overlap, so
        they also give a `span` in the `window` collection: the input step at which the state applies, and the one
        before which the new state is taken. Steps before the span must not affect later ones.
        """
        return False

    @nn.nowrap
    def initial_carry(self, params: Variables, rows: int) -> Variables:
        """A recurrent layer's `carry` collection at the start of a recording."""
        return {}

    @nn.nowrap
    def folded(self, params: Variables) -> Variables:
        """Parameters that give the same result with less work in each call, such as kernels with their weight norm."""
        return params

    @nn.nowrap
    def input_axes(self, name: str, ndim: int) -> int:
        """How many leading axes of the parameter `name` are a matrix's inputs, or 0 if it is no matrix."""
        return leading_input_axes(name, ndim)

    @property
    def streaming(self) -> bool:
        """Whether this call is a chunk of a stream."""
        return self.is_mutable_collection("past") and not self.is_initializing()

    @nn.nowrap
    def one_step_earlier(self, x: Array, name: str = "input") -> Array:
        """For each step, the one before it. Before the first lie zeros, or in a stream the last chunk's end."""
        before = jnp.zeros_like(x[:, :1])
        if self.streaming:
            before = self.get_variable("past", name, before)
            self.put_variable("past", name, x[:, -1:])
        return jnp.concatenate([before, x[:, :-1]], axis=1)


def renamed(make: Callable[[], list[Layer]], prefix: str) -> list[Layer]:
    """The layers of `make`, with `prefix` before their names."""

    # A new layer takes its name in the module whose method is running, so the originals are made in one of their own.
    class Scratch(nn.Module):
        @nn.compact
        def __call__(self) -> list[Layer]:
            return make()

    layers: Any = Scratch(parent=None).apply({})
    return [layer.copy(name=prefix + layer.name) for layer in layers]


def leading_input_axes(name: str, ndim: int) -> int:
    """Flax's convention: the last axis of a kernel is its outputs."""
    return ndim - 1 if "kernel" in name else 0

"""The encoder or the decoder as inference sees it: a list of layers, known only through their interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.module import apply_quantizer
from codec.nn.interface import Layer, Variables

PartName = Literal["whole", "inner", "outer"]
"""The inner layers lie beside the quantizer, and include all recurrent ones. The outer layers lie beside the audio."""
State = dict[str, Variables]
"""What layers hand to the next window or chunk: by a layer's name, its `carry` and `past` collections."""


class Part(NamedTuple):
    """Consecutive layers of a network."""

    layers: list[Layer]
    steps_in: int
    """Steps in each frame of their input."""
    is_last: bool


def output_length(layers: Sequence[Layer], length: int) -> int:
    """The steps that consecutive layers give for `length` steps."""
    for layer in layers:
        length = int(layer.output_length(length))
    return length


@dataclass(frozen=True)
class Network:
    """The encoder, or else the decoder. It is hashable, so that a compiled function can take it as static."""

    config: ModelConfig
    encoding: bool

    @property
    def name(self) -> str:
        return "encoder" if self.encoding else "decoder"

    @cached_property
    def layers(self) -> list[Layer]:
        return self.config.encoder_layers() if self.encoding else self.config.whole_decoder()

    @property
    def hop(self) -> int:
        """Samples a frame in this network's audio. A decoder at a higher rate has more than its encoder."""
        return self.config.hop if self.encoding else self.config.output_hop

    @property
    def steps_in(self) -> int:
        """Steps of the input in each frame."""
        return self.hop if self.encoding else 1

    @cached_property
    def steps(self) -> list[int]:
        """Steps in each frame at each layer's input, and then at the last one's output."""
        steps = [self.steps_in]
        for layer in self.layers:
            steps.append(int(layer.output_length(steps[-1])))
        return steps

    @property
    def spans_input(self) -> bool:
        return any(layer.spans_input for layer in self.layers)

    def part(self, name: PartName) -> Part:
        if name == "whole":
            return Part(self.layers, self.steps_in, is_last=True)
        rates = [max(pair) for pair in pairwise(self.steps)]
        if self.encoding:
            first, cut = "outer", len(self.layers) - _count_inner(self.layers[::-1], rates[::-1])
        else:
            first, cut = "inner", _count_inner(self.layers, rates)
        if name == first:
            return Part(self.layers[:cut], self.steps_in, is_last=False)
        return Part(self.layers[cut:], self.steps[cut], is_last=True)

    def check(self) -> None:
        """Refuse a list of layers that would be coded wrongly in windows."""
        whose, names = f"The {self.name} of the family {self.config.family}", [layer.name for layer in self.layers]
        if None in names or len(set(names)) < len(names):
            raise CodecError(f"{whose} needs a different name=... for each layer, not {names}.")
        hop = self.hop
        for frames in (1, 7):
            if output_length(self.layers, frames * self.steps_in) != frames * (1 if self.encoding else hop):
                raise CodecError(f"{whose} has layers whose output_length does not add up to a hop of {hop} samples.")

    def folded(self, params: Variables) -> Variables:
        """This network's parameters, made ready for many calls."""
        return {str(layer.name): layer.folded(params.get(str(layer.name), {})) for layer in self.layers}

    def initial_state(self, variables: Variables, rows: int) -> State:
        """The state for the first window of `rows` recordings."""
        params, recurrent = variables["params"][self.name], (layer for layer in self.layers if layer.recurrent)
        state = {str(layer.name): {"carry": layer.initial_carry(params[layer.name], rows)} for layer in recurrent}
        return jax.device_put(state)

    def run(
        self,
        part: PartName,
        codebooks: int | None,
        variables: Variables,
        x: Any,
        lengths: Any,
        state: State,
        spans: Any,
    ) -> tuple[jax.Array, State]:
        """Apply a part's layers to one window, or to one chunk of a stream. Returns the output and the next state.

        `x` is [rows, steps, features], and a decoder's may be codes or latents. With `codebooks`, the output is
        quantized. `spans` is that of `windows.Window`, or None in a stream, whose chunks do not overlap.
        """
        layers, _, is_last = self.part(part)
        streaming = spans is None
        if not self.encoding and jnp.issubdtype(x.dtype, jnp.integer):
            x = apply_quantizer(self.config, variables, "decode", x)
        next_state: State = {}
        for layer in layers:
            name = str(layer.name)
            own = {"params": variables["params"][self.name][name], **state.get(name, {})}
            if layer.recurrent and not streaming:
                own["window"] = {"span": spans[len(next_state)]}
            x, changed = layer.apply(own, x, lengths, mutable=["carry", "past"] if streaming else ["carry"])
            if layer.recurrent or streaming:
                next_state[name] = dict(changed)
            lengths = None if lengths is None else layer.output_length(lengths)
        if is_last and not self.encoding:
            x = self.config.decoder_config.finish(x)
        if codebooks is not None:
            x = apply_quantizer(self.config, variables, "encode", x, codebooks)
        return x, next_state


def _count_inner(layers: list[Layer], rates: list[int]) -> int:
    """From the quantizer outwards: the layers up to the last recurrent one, and the next ones at no higher a rate."""
    count = max((index + 1 for index, layer in enumerate(layers) if layer.recurrent), default=0)
    highest = max(rates[:count], default=1)
    while count < len(layers) and rates[count] <= highest:
        count += 1
    return count

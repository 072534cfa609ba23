"""The encoder or the decoder as inference sees it: a list of layers, known only through their interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.nn.interface import Layer, Variables


def output_length(layers: Sequence[Layer], length: int) -> int:
    """The steps that consecutive layers give for `length` steps."""
    for layer in layers:
        length = int(layer.output_length(length))
    return length


@dataclass(frozen=True)
class Network:
    """It is hashable, so that a compiled function can take it as a static argument."""

    config: ModelConfig
    encoding: bool

    @property
    def name(self) -> str:
        return "encoder" if self.encoding else "decoder"

    @cached_property
    def layers(self) -> list[Layer]:
        return self.config.encoder_layers() if self.encoding else self.config.decoder_config.decoder_layers()

    @property
    def hop(self) -> int:
        """Samples a frame in this network's audio. A decoder at a higher rate has more than its encoder."""
        return self.config.hop if self.encoding else self.config.output_hop

    @property
    def steps_in(self) -> int:
        """Steps of the input in each frame."""
        return self.config.hop if self.encoding else 1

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

    @cached_property
    def inner_layers(self) -> list[Layer]:
        """The layers beside the quantizer: every recurrent one, and the next ones that run at no higher a rate."""
        rates = [max(pair) for pair in pairwise(self.steps)]
        outwards = list(zip(self.layers, rates, strict=True))[:: -1 if self.encoding else 1]
        count = max((index + 1 for index, (layer, _) in enumerate(outwards) if layer.recurrent), default=0)
        highest = max((rate for _, rate in outwards[:count]), default=1)
        while count < len(outwards) and outwards[count][1] <= highest:
            count += 1
        return self.layers[len(self.layers) - count :] if self.encoding else self.layers[:count]

    @property
    def outer_layers(self) -> list[Layer]:
        """The other layers, which lie beside the audio and have no state."""
        count = len(self.inner_layers)
        return self.layers[: len(self.layers) - count] if self.encoding else self.layers[count:]

    @property
    def steps_between(self) -> int:
        """Steps in each frame where the inner and the outer layers meet."""
        return self.steps[len(self.outer_layers if self.encoding else self.inner_layers)]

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

    def initial_carry(self, variables: Variables, rows: int) -> Variables:
        """Each recurrent layer's state at the start of `rows` recordings, by the layer's name."""
        params = variables["params"][self.name]
        return {
            str(layer.name): layer.initial_carry(params[layer.name], rows) for layer in self.layers if layer.recurrent
        }

    def run(
        self, layers: Sequence[Layer], variables: Variables, x: Any, lengths: Any, carry: Variables, spans: Any
    ) -> tuple[Any, Variables]:
        """Apply consecutive layers to a window, and return the output and the next window's carry.

        `spans` has a row for each recurrent layer among them.
        """
        next_carry: Variables = {}
        for layer in layers:
            name = str(layer.name)
            own = {"params": variables["params"][self.name][name]}
            if layer.recurrent:
                own |= {"carry": carry[name], "window": {"span": spans[len(next_carry)]}}
            x, changed = layer.apply(own, x, lengths, mutable=["carry"])
            if layer.recurrent:
                next_carry[name] = changed["carry"]
            lengths = layer.output_length(lengths)
        return x, next_carry

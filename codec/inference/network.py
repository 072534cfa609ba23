"""The encoder or the decoder as inference sees it: a list of layers, known only through their interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.nn.interface import Layer, Variables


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
        return self.config.encoder_layers() if self.encoding else self.config.decoder_layers()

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
    def frame_rate_layers(self) -> list[Layer]:
        """The layers beside the quantizer, whose input and output are both at the frame rate."""
        count = 0
        for steps in (self.steps[::-1] if self.encoding else self.steps)[1:]:
            if steps != 1:
                break
            count += 1
        return self.layers[len(self.layers) - count :] if self.encoding else self.layers[:count]

    @property
    def sample_rate_layers(self) -> list[Layer]:
        """The other layers, between the audio and the frame rate."""
        count = len(self.frame_rate_layers)
        return self.layers[: len(self.layers) - count] if self.encoding else self.layers[count:]

    def check(self) -> None:
        """Refuse a list of layers that would be coded wrongly in windows."""
        whose, names = f"The {self.name} of the family {self.config.family}", [layer.name for layer in self.layers]
        if None in names or len(set(names)) < len(names):
            raise CodecError(f"{whose} needs a different name=... for each layer, not {names}.")
        hop = self.config.hop
        for frames in (1, 7):
            length = frames * self.steps_in
            for layer in self.layers:
                length = int(layer.output_length(length))
            if length != frames * (1 if self.encoding else hop):
                raise CodecError(f"{whose} has layers whose output_length does not add up to a hop of {hop} samples.")
        recurrent = [layer.name for layer in self.layers if layer.recurrent]
        if recurrent[1:] or not {*recurrent} <= {layer.name for layer in self.frame_rate_layers}:
            raise CodecError(f"{whose} may have one recurrent layer, at the frame rate, and it has {recurrent}.")

    def folded(self, params: Variables) -> Variables:
        """This network's parameters, made ready for many calls."""
        return {str(layer.name): layer.folded(params.get(str(layer.name), {})) for layer in self.layers}

    def initial_carry(self, variables: Variables, rows: int) -> Variables:
        """The recurrent layer's state at the start of `rows` recordings."""
        for layer in self.layers:
            if layer.recurrent:
                return layer.initial_carry(variables["params"][self.name][layer.name], rows)
        return {}

    def run(
        self, layers: Sequence[Layer], variables: Variables, x: Any, lengths: Any, state: Variables
    ) -> tuple[Any, Variables]:
        """Apply consecutive layers to a window. `state` is for the recurrent one, whose new carry is returned too."""
        carry = {}
        for layer in layers:
            own = {"params": variables["params"][self.name][layer.name], **(state if layer.recurrent else {})}
            x, changed = layer.apply(own, x, lengths, mutable=["carry"])
            lengths, carry = layer.output_length(lengths), changed.get("carry", carry)
        return x, carry

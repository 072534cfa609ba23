"""An EnCodec's variables as the tensors of Meta's PyTorch modules, and back. Other tools' names derive from Meta's."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from codec.config import ModelConfig
from codec.formats import tensors
from codec.formats.interface import ImportedDiscriminator
from codec.formats.tensors import Axes, Shapes, Slot, Tensors
from codec.module import variable_shapes
from codec.nn.interface import Layer, Variables
from codec.nn.layers import Conv, Upsample
from codec.nn.lstm import LSTM

NORMS = {"weight_norm": "weight", "time_group_norm": "group", "none": "none"}
PADDINGS = {"reflect": "reflect", "constant": "zero"}
"""The PyTorch tools' values of two settings, and ours."""
CODEBOOK = "quantizer.vq.layers.{}._codebook.{}"
_FRAMES_A_CODE = 8
"""Exported counts have this mean, which is safely above the 2 at which the PyTorch tools replace a code."""
_BRANCHES = {"narrow": "block.1", "widen": "block.3", "shortcut": "shortcut"}
_LSTM = {"input_kernel": "weight_ih", "hidden_kernel": "weight_hh", "input_bias": "bias_ih", "hidden_bias": "bias_hh"}


def _conv_slots(path: tuple[str, ...], name: str, kind: str, shapes: Mapping[str, Any], axes: Axes) -> Iterator[Slot]:
    places = {
        "kernel": (f"{kind}.weight_v" if "gain" in shapes else f"{kind}.weight", axes),
        "gain": (f"{kind}.weight_g", (0, *[None] * (len(axes) - 1))),
        "bias": (f"{kind}.bias", tensors.VECTOR),
        "norm_scale": ("norm.weight", tensors.VECTOR),
        "norm_bias": ("norm.bias", tensors.VECTOR),
    }
    return (Slot((*path, ours), f"{name}.{theirs}", own) for ours, (theirs, own) in places.items() if ours in shapes)


def seanet_slots(network: str, layers: list[Layer], shapes: Mapping[str, Any]) -> Iterator[Slot]:
    index = -1
    for layer in layers:
        # PyTorch counts an activation as a layer.
        index += 2 if isinstance(layer, Upsample) or (isinstance(layer, Conv) and layer.activate) else 1
        path, name, own = (network, str(layer.name)), f"{network}.model.{index}", shapes[str(layer.name)]
        if isinstance(layer, Conv):
            yield from _conv_slots(path, f"{name}.conv", "conv", own, tensors.CONVOLUTION)
        elif isinstance(layer, Upsample):
            yield from _conv_slots(path, f"{name}.convtr", "convtr", own, tensors.TRANSPOSED_CONVOLUTION)
        elif isinstance(layer, LSTM):
            for key in own:
                role, depth = key.rsplit("_", 1)
                axes = tensors.MATRIX if role.endswith("kernel") else tensors.VECTOR
                yield Slot((*path, key), f"{name}.lstm.{_LSTM[role]}_l{depth}", axes)
        else:
            for branch, inner in own.items():
                theirs = f"{name}.{_BRANCHES[branch]}.conv"
                yield from _conv_slots((*path, branch), theirs, "conv", inner, tensors.CONVOLUTION)


def _slots(config: ModelConfig, params: Variables) -> Iterator[Slot]:
    """Takes the parameters or their shapes."""
    yield from seanet_slots("encoder", config.encoder_layers(), params["encoder"])
    yield from seanet_slots("decoder", config.decoder_config.decoder_layers(), params["decoder"])


def expected_shapes(config: ModelConfig) -> Shapes:
    table = (config.codebook_size, config.latent_dim)
    buffers = {"inited": (1,), "cluster_size": table[:1], "embed": table, "embed_avg": table}
    codebooks = {
        CODEBOOK.format(stage, key): shape for stage in range(config.codebooks) for key, shape in buffers.items()
    }
    shapes = variable_shapes(config)["params"]
    return tensors.shapes_of(_slots(config, shapes), shapes) | codebooks


def from_torch(config: ModelConfig, stored: Tensors, origin: object = "The checkpoint") -> Variables:
    stored = tensors.fitted(expected_shapes(config), stored, origin)

    def stacked(key: str) -> np.ndarray:
        return np.stack([stored[CODEBOOK.format(stage, key)] for stage in range(config.codebooks)]).astype(np.float32)

    # The counts are on the scale of the source run's batch; shares are not. `embed` is what that model coded with.
    centroids, counts = stacked("embed"), np.maximum(stacked("cluster_size"), 1e-20)
    usage = counts / counts.sum(-1, keepdims=True)
    return {
        "params": tensors.params_of(_slots(config, variable_shapes(config)["params"]), stored),
        "codebook": {"quantizer": {"centroids": centroids}},
        "ema": {"quantizer": {"usage": usage, "sums": centroids * usage[..., None]}},
    }


def to_torch(config: ModelConfig, variables: Variables) -> Tensors:
    stored = tensors.tensors_of(_slots(config, variables["params"]), variables["params"])
    centroids = np.asarray(variables["codebook"]["quantizer"]["centroids"], np.float32)
    counts = np.asarray(variables["ema"]["quantizer"]["usage"], np.float32) * (_FRAMES_A_CODE * config.codebook_size)
    for stage, (embed, count) in enumerate(zip(centroids, counts, strict=True)):
        buffers = {
            "inited": np.ones(1, np.float32),
            "cluster_size": count,
            "embed": embed,
            "embed_avg": embed * count[:, None],
        }
        stored |= {CODEBOOK.format(stage, key): value for key, value in buffers.items()}
    return stored


def discriminator_slots(shapes: Mapping[str, Any]) -> Iterator[Slot]:
    """Where PyTorch keeps each of the STFT discriminators' parameters, given those or their shapes."""
    for scale, layers in shapes.items():
        for layer, own in layers.items():
            theirs = "conv_post" if layer == "output" else layer.replace("conv_", "convs.")
            name = f"{scale.replace('scale_', 'discriminators.')}.{theirs}"
            yield from _conv_slots((scale, layer), name, "conv", own, (3, 2, 0, 1))


def discriminator_from_torch(shapes: Variables, stored: Tensors) -> Variables:
    slots = list(discriminator_slots(shapes))
    tensors.check(tensors.shapes_of(slots, shapes), stored, "The discriminator")
    return tensors.params_of(slots, stored)


def imported_discriminator(windows: tuple[int, ...], leaky_slope: float, stored: Tensors) -> ImportedDiscriminator:
    """The tensors are those of Meta's `MultiScaleSTFTDiscriminator`."""
    filters = max(1, len(stored.get("discriminators.0.convs.0.conv.bias", ())))
    settings = {"windows": windows, "filters": filters, "leaky_slope": leaky_slope, "extra": ()}
    return ImportedDiscriminator(settings, partial(discriminator_from_torch, stored=stored))

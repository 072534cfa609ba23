"""An EnCodec's variables as the tensors of Meta's PyTorch modules, and back. Other tools' names derive from Meta's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.encodec.model import EncodecConfig
from codec.formats.tensors import Slot, Tensors, check, restore_weight_norm
from codec.module import variable_shapes
from codec.nn.interface import Layer, Variables
from codec.nn.layers import Conv, Upsample
from codec.nn.lstm import LSTM

CODEBOOK = "quantizer.vq.layers.{}._codebook.{}"
_FRAMES_A_CODE = 8
"""Exported counts have this mean, which is safely above the 2 at which the PyTorch tools replace a code."""
_BRANCHES = {"narrow": "block.1", "widen": "block.3", "shortcut": "shortcut"}
_LSTM = {"input_kernel": "weight_ih", "hidden_kernel": "weight_hh", "input_bias": "bias_ih", "hidden_bias": "bias_hh"}


def _conv_slots(
    path: tuple[str, ...], name: str, kind: str, shapes: Mapping[str, Any], axes: tuple[int, ...]
) -> Iterator[Slot]:
    kernel = "weight_v" if "gain" in shapes else "weight"
    yield Slot((*path, "kernel"), f"{name}.{kind}.{kernel}", axes, tuple(shapes["kernel"].shape[axis] for axis in axes))
    vectors = {
        "gain": f"{kind}.weight_g",
        "bias": f"{kind}.bias",
        "norm_scale": "norm.weight",
        "norm_bias": "norm.bias",
    }
    for ours, theirs in vectors.items():
        if ours in shapes:
            ones = (1,) * (len(axes) - 1) if ours == "gain" else ()
            yield Slot((*path, ours), f"{name}.{theirs}", (0,), shapes[ours].shape + ones)


def seanet_slots(network: str, layers: list[Layer], shapes: Mapping[str, Any]) -> Iterator[Slot]:
    index = -1
    for layer in layers:
        # PyTorch counts an activation as a layer.
        index += 2 if isinstance(layer, Upsample) or (isinstance(layer, Conv) and layer.activate) else 1
        path, name, own = (network, str(layer.name)), f"{network}.model.{index}", shapes[str(layer.name)]
        if isinstance(layer, Conv):
            yield from _conv_slots(path, f"{name}.conv", "conv", own, (2, 1, 0))
        elif isinstance(layer, Upsample):
            yield from _conv_slots(path, f"{name}.convtr", "convtr", own, (0, 2, 1))
        elif isinstance(layer, LSTM):
            for key, value in own.items():
                role, depth = key.rsplit("_", 1)
                yield Slot(
                    (*path, key),
                    f"{name}.lstm.{_LSTM[role]}_l{depth}",
                    tuple(range(value.ndim))[::-1],
                    value.shape[::-1],
                )
        else:
            for branch, inner in own.items():
                yield from _conv_slots((*path, branch), f"{name}.{_BRANCHES[branch]}.conv", "conv", inner, (2, 1, 0))


def _slots(config: ModelConfig) -> list[Slot]:
    shapes = variable_shapes(config)["params"]
    return [
        *seanet_slots("encoder", config.encoder_layers(), shapes["encoder"]),
        *seanet_slots("decoder", config.decoder_config.decoder_layers(), shapes["decoder"]),
    ]


def expected_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    table = (config.codebook_size, config.latent_dim)
    buffers = {"inited": (1,), "cluster_size": table[:1], "embed": table, "embed_avg": table}
    codebooks = {
        CODEBOOK.format(stage, key): shape for stage in range(config.codebooks) for key, shape in buffers.items()
    }
    return {slot.name: slot.shape for slot in _slots(config)} | codebooks


def from_torch(config: ModelConfig, tensors: Tensors, origin: object = "The checkpoint") -> Variables:
    expected = expected_shapes(config)
    tensors = restore_weight_norm(tensors, expected)
    check(expected, tensors, origin)

    def stacked(key: str) -> np.ndarray:
        return np.stack([tensors[CODEBOOK.format(stage, key)] for stage in range(config.codebooks)]).astype(np.float32)

    # The counts are on the scale of the source run's batch; shares are not. `embed` is what that model coded with.
    centroids, counts = stacked("embed"), np.maximum(stacked("cluster_size"), 1e-20)
    usage = counts / counts.sum(-1, keepdims=True)
    return {
        "params": unflatten_dict({slot.path: slot.from_torch(tensors[slot.name]) for slot in _slots(config)}),
        "codebook": {"quantizer": {"centroids": centroids}},
        "ema": {"quantizer": {"usage": usage, "sums": centroids * usage[..., None]}},
    }


def to_torch(config: ModelConfig, variables: Variables) -> Tensors:
    params = flatten_dict(variables["params"])
    tensors = {slot.name: slot.to_torch(params[slot.path]) for slot in _slots(config)}
    centroids = np.asarray(variables["codebook"]["quantizer"]["centroids"], np.float32)
    counts = np.asarray(variables["ema"]["quantizer"]["usage"], np.float32) * (_FRAMES_A_CODE * config.codebook_size)
    for stage, (embed, count) in enumerate(zip(centroids, counts, strict=True)):
        buffers = {
            "inited": np.ones(1, np.float32),
            "cluster_size": count,
            "embed": embed,
            "embed_avg": embed * count[:, None],
        }
        tensors |= {CODEBOOK.format(stage, key): value for key, value in buffers.items()}
    return tensors


def discriminator_slots(shapes: Mapping[str, Any]) -> Iterator[Slot]:
    """Where PyTorch keeps each of the STFT discriminators' parameters, given those or their shapes."""
    for scale, layers in shapes.items():
        for layer, own in layers.items():
            theirs = "conv_post" if layer == "output" else layer.replace("conv_", "convs.")
            name = f"{scale.replace('scale_', 'discriminators.')}.{theirs}"
            yield from _conv_slots((scale, layer), name, "conv", own, (3, 2, 0, 1))


def discriminator_from_torch(
    shapes: Mapping[str, Any], tensors: Tensors, origin: object = "The discriminator"
) -> Variables:
    slots = list(discriminator_slots(shapes))
    check({slot.name: slot.shape for slot in slots}, tensors, origin)
    return unflatten_dict({slot.path: slot.from_torch(tensors[slot.name]) for slot in slots})


def as_encodec(config: ModelConfig) -> EncodecConfig:
    """The config of a model that is to be written for a PyTorch tool. Those know only one family and one quantizer."""
    if not isinstance(config, EncodecConfig):
        obstacle = f"of the family {config.family}"
    elif config.quantizer.kind != "rvq":
        obstacle = f"with the quantizer {config.quantizer.kind}"
    elif config.codebook_size != 1 << config.bits:
        obstacle = f"whose codebook_size={config.codebook_size} is not a power of two"
    else:
        return config
    raise CodecError(f"The PyTorch tools for EnCodec cannot express a model {obstacle}. Use --to native.")

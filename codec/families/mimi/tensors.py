"""A Mimi's variables as the tensors of Kyutai's PyTorch modules, and back. transformers' names derive from these.

The rows of the queries and the keys stay in our order, which is also transformers'.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.families.encodec.tensors import seanet_slots
from codec.families.mimi.model import MimiConfig
from codec.formats.tensors import Slot, Tensors, fold_weight_norm
from codec.module import variable_shapes
from codec.nn.attention import TransformerLayer
from codec.nn.interface import Variables

PARTS = {"semantic": "quantizer.rvq_first", "acoustic": "quantizer.rvq_rest"}
QKV = "self_attn.in_proj_weight"
"""The end of the name of a layer's queries, keys and values, which are one tensor."""
_TRANSFORMER = {
    "qkv_kernel": QKV,
    "out_kernel": "self_attn.out_proj.weight",
    "mlp_in_kernel": "linear1.weight",
    "mlp_out_kernel": "linear2.weight",
    "attention_norm_scale": "norm1.weight",
    "attention_norm_bias": "norm1.bias",
    "mlp_norm_scale": "norm2.weight",
    "mlp_norm_bias": "norm2.bias",
    "attention_scale": "layer_scale_1.scale",
    "mlp_scale": "layer_scale_2.scale",
}
_LEAST_USAGE = 1e-5
"""The PyTorch tools store no code vectors. They divide each code's sum by its usage, or by this if that is less."""


def renamed(name: str, rules: dict[str, str]) -> str:
    """The name after each rule in turn, which is a regular expression and its replacement."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _transposed(path: tuple[str, ...], name: str, shape: tuple[int, ...], taps: tuple[int, ...] = ()) -> Slot:
    """A parameter whose axes PyTorch has in reverse. `taps=(1,)` makes a matrix a convolution of one tap."""
    return Slot(path, name, tuple(range(len(shape)))[::-1], shape[::-1] + taps)


class _DepthwiseSlot(Slot):
    """PyTorch has an axis of length 1 between the channels and the taps."""

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(tensor[:, 0].T, np.float32)


def _slots(config: MimiConfig) -> Iterator[Slot]:
    shapes = variable_shapes(config)["params"]
    for network, layers in (("encoder", config.encoder_layers()), ("decoder", config.decoder_config.decoder_layers())):
        transformer = [layer for layer in layers if isinstance(layer, TransformerLayer)]
        # The SEANet lies between the padding or the change of rate at one end, and the transformer.
        seanet = layers[1 : -len(transformer) - 1] if network == "encoder" else layers[1 + len(transformer) :]
        yield from seanet_slots(network, seanet, shapes[network])
        for index, name in enumerate(str(layer.name) for layer in transformer):
            for ours, theirs in _TRANSFORMER.items():
                their_name = f"{network}_transformer.transformer.layers.{index}.{theirs}"
                yield _transposed((network, name, ours), their_name, shapes[network][name][ours].shape)
    taps, width = shapes["decoder"]["upsample"]["kernel"].shape
    yield _transposed(("encoder", "downsample", "kernel"), "downsample.conv.conv.conv.weight", (taps, width, width))
    yield _DepthwiseSlot(
        ("decoder", "upsample", "kernel"), "upsample.convtr.convtr.convtr.weight", (1, 0), (width, 1, taps)
    )
    for part, prefix in PARTS.items():
        for ours, theirs in ((f"project_in_{part}", "input_proj"), (f"project_out_{part}", "output_proj")):
            shape = shapes["quantizer"][ours]["kernel"].shape
            yield _transposed(("quantizer", ours, "kernel"), f"{prefix}.{theirs}.weight", shape, taps=(1,))


def _codebook_names(config: MimiConfig, part: str) -> list[str]:
    count = 1 if part == "semantic" else config.codebooks - 1
    return [f"{PARTS[part]}.vq.layers.{stage}._codebook" for stage in range(count)]


def codebook_dim(config: MimiConfig) -> int:
    return config.build_quantizer().code_dim


def expected_shapes(config: MimiConfig) -> dict[str, tuple[int, ...]]:
    table = (config.codebook_size, codebook_dim(config))
    buffers = {"_initialized": (1,), "cluster_usage": table[:1], "embedding_sum": table}
    books = (book for part in PARTS for book in _codebook_names(config, part))
    codebooks = {f"{book}.{key}": shape for book in books for key, shape in buffers.items()}
    return {slot.name: slot.shape for slot in _slots(config)} | codebooks


def from_torch(config: MimiConfig, tensors: Mapping[str, Any]) -> Variables:
    """The caller has checked the tensors against `expected_shapes`."""
    codebook, ema = {}, {}
    for part in PARTS:
        books = _codebook_names(config, part)
        counts = np.maximum(np.stack([tensors[f"{book}.cluster_usage"] for book in books]), np.float32(_LEAST_USAGE))
        centroids = np.stack([tensors[f"{book}.embedding_sum"] for book in books]) / counts[..., None]
        # The counts are on the scale of the source run's batch; shares are not.
        usage = counts / counts.sum(-1, keepdims=True)
        codebook[part], ema[part] = {"centroids": centroids}, {"usage": usage, "sums": centroids * usage[..., None]}
    params = unflatten_dict({slot.path: slot.from_torch(tensors[slot.name]) for slot in _slots(config)})
    return {"params": params, "codebook": {"quantizer": codebook}, "ema": {"quantizer": ema}}


def to_torch(config: MimiConfig, variables: Variables) -> Tensors:
    """Any weight norm is folded into the kernels, as it is in the released model."""
    params = flatten_dict(variables["params"])
    tensors = fold_weight_norm({slot.name: slot.to_torch(params[slot.path]) for slot in _slots(config)})
    for part in PARTS:
        centroids = np.asarray(variables["codebook"]["quantizer"][part]["centroids"], np.float32)
        usage = np.asarray(variables["ema"]["quantizer"][part]["usage"], np.float32) * config.codebook_size
        # Only with a power of two does a reader's division give the very same vectors, and so the same fingerprint.
        counts = np.ldexp(np.float32(1), np.round(np.log2(np.maximum(usage, 2 * _LEAST_USAGE))).astype(np.int32))
        for book, table, count in zip(_codebook_names(config, part), centroids, counts, strict=True):
            tensors[f"{book}._initialized"] = np.ones(1, np.float32)
            tensors[f"{book}.cluster_usage"] = count
            tensors[f"{book}.embedding_sum"] = table * count[:, None]
    return tensors


def as_mimi(config: ModelConfig) -> MimiConfig:
    """The config of a model that is read from or written for a PyTorch tool, if those can express it."""
    if not isinstance(config, MimiConfig):
        obstacle = f"of the family {config.family}"
    elif config.quantizer.kind != "split":
        obstacle = f"with the quantizer {config.quantizer.kind}"
    elif config.loudness_scale:
        obstacle = "with a loudness scale"
    elif config.segment_seconds:
        obstacle = "with segments"
    else:
        return config
    raise CodecError(f"The PyTorch tools for Mimi cannot express a model {obstacle}. Use --to native.")

"""A Mimi's variables as the tensors of Kyutai's PyTorch modules, and back. transformers' names derive from these.

The rows of the queries and the keys stay in our order, which is also transformers'.
"""

from collections.abc import Iterator

import numpy as np

from codec.families.encodec.tensors import seanet_slots
from codec.families.mimi.model import MimiConfig
from codec.formats import tensors
from codec.formats.tensors import Shapes, Slot, Tensors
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


def _slots(config: MimiConfig, params: Variables) -> Iterator[Slot]:
    """Takes the parameters or their shapes."""
    for network, layers in (("encoder", config.encoder_layers()), ("decoder", config.decoder_config.decoder_layers())):
        transformer = [layer for layer in layers if isinstance(layer, TransformerLayer)]
        # The SEANet lies between the padding or the change of rate at one end, and the transformer.
        seanet = layers[1 : -len(transformer) - 1] if network == "encoder" else layers[1 + len(transformer) :]
        yield from seanet_slots(network, seanet, params[network])
        for index, name in enumerate(str(layer.name) for layer in transformer):
            for ours, theirs in _TRANSFORMER.items():
                their_name = f"{network}_transformer.transformer.layers.{index}.{theirs}"
                yield Slot((network, name, ours), their_name, tensors.MATRIX if "kernel" in ours else tensors.VECTOR)
    yield Slot(("encoder", "downsample", "kernel"), "downsample.conv.conv.conv.weight", tensors.CONVOLUTION)
    yield Slot(("decoder", "upsample", "kernel"), "upsample.convtr.convtr.convtr.weight", (1, None, 0))
    for part, prefix in PARTS.items():
        for ours, theirs in ((f"project_in_{part}", "input_proj"), (f"project_out_{part}", "output_proj")):
            yield Slot(("quantizer", ours, "kernel"), f"{prefix}.{theirs}.weight", tensors.POINTWISE)


def _codebook_names(config: MimiConfig, part: str) -> list[str]:
    count = 1 if part == "semantic" else config.codebooks - 1
    return [f"{PARTS[part]}.vq.layers.{stage}._codebook" for stage in range(count)]


def codebook_dim(config: MimiConfig) -> int:
    return config.build_quantizer().code_dim


def expected_shapes(config: MimiConfig) -> Shapes:
    table = (config.codebook_size, codebook_dim(config))
    buffers = {"_initialized": (1,), "cluster_usage": table[:1], "embedding_sum": table}
    books = (book for part in PARTS for book in _codebook_names(config, part))
    codebooks = {f"{book}.{key}": shape for book in books for key, shape in buffers.items()}
    shapes = variable_shapes(config)["params"]
    return tensors.shapes_of(_slots(config, shapes), shapes) | codebooks


def from_torch(config: MimiConfig, stored: Tensors) -> Variables:
    """The caller has checked the tensors against `expected_shapes`."""
    codebook, ema = {}, {}
    for part in PARTS:
        books = _codebook_names(config, part)
        counts = np.maximum(np.stack([stored[f"{book}.cluster_usage"] for book in books]), np.float32(_LEAST_USAGE))
        centroids = np.stack([stored[f"{book}.embedding_sum"] for book in books]) / counts[..., None]
        # The counts are on the scale of the source run's batch; shares are not.
        usage = counts / counts.sum(-1, keepdims=True)
        codebook[part], ema[part] = {"centroids": centroids}, {"usage": usage, "sums": centroids * usage[..., None]}
    params = tensors.params_of(_slots(config, variable_shapes(config)["params"]), stored)
    return {"params": params, "codebook": {"quantizer": codebook}, "ema": {"quantizer": ema}}


def to_torch(config: MimiConfig, variables: Variables) -> Tensors:
    """Any weight norm is folded into the kernels, as it is in the released model."""
    stored = tensors.fold_weight_norm(tensors.tensors_of(_slots(config, variables["params"]), variables["params"]))
    for part in PARTS:
        centroids = np.asarray(variables["codebook"]["quantizer"][part]["centroids"], np.float32)
        usage = np.asarray(variables["ema"]["quantizer"][part]["usage"], np.float32) * config.codebook_size
        # Only with a power of two does a reader's division give the very same vectors, and so the same fingerprint.
        counts = np.ldexp(np.float32(1), np.round(np.log2(np.maximum(usage, 2 * _LEAST_USAGE))).astype(np.int32))
        for book, table, count in zip(_codebook_names(config, part), centroids, counts, strict=True):
            stored[f"{book}._initialized"] = np.ones(1, np.float32)
            stored[f"{book}.cluster_usage"] = count
            stored[f"{book}.embedding_sum"] = table * count[:, None]
    return stored

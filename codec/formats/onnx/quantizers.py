"""The quantizers of `codec.quantizers`."""

import numpy as np

from codec.formats.onnx.forms import QuantizerForm, affine
from codec.formats.onnx.graph import Value
from codec.nn.interface import Variables
from codec.quantizers.factorized import FactorizedQuantizer
from codec.quantizers.fsq import FiniteScalarQuantizer
from codec.quantizers.residual import ResidualQuantizer
from codec.quantizers.split import PARTS, SplitQuantizer


def _encode_residual(quantizer: ResidualQuantizer, variables: Variables, latents: Value, codebooks: int) -> Value:
    return _joined(_search_in_turn(latents, variables["codebook"]["centroids"][:codebooks]))


def _decode_residual(quantizer: ResidualQuantizer, variables: Variables, codes: Value) -> Value:
    return _rows(variables["codebook"]["centroids"], codes).op("ReduceSum", [2], keepdims=0)


def _encode_split(quantizer: SplitQuantizer, variables: Variables, latents: Value, codebooks: int) -> Value:
    codes = []
    for part, count in zip(PARTS, (1, codebooks - 1), strict=True):
        if count:
            projected = latents @ variables["params"][f"project_in_{part}"]["kernel"]
            codes += _search_in_turn(projected, variables["codebook"][part]["centroids"][:count])
    return _joined(codes)


def _decode_split(quantizer: SplitQuantizer, variables: Variables, codes: Value) -> Value:
    rows = _rows(np.concatenate([variables["codebook"][part]["centroids"] for part in PARTS]), codes)
    semantic = rows.take(0, axis=2)
    # A sum over the acoustic codebooks alone may be over none, which not every runtime takes.
    acoustic = rows.op("ReduceSum", [2], keepdims=0) - semantic
    kernel = np.concatenate([variables["params"][f"project_out_{part}"]["kernel"] for part in PARTS])
    return codes.graph.concat(2, semantic, acoustic) @ kernel


def _encode_factorized(quantizer: FactorizedQuantizer, variables: Variables, latents: Value, codebooks: int) -> Value:
    params, codes = variables["params"], []
    inwards, outwards = _projections(params["project_in"]), _projections(params["project_out"])
    for stage, table in enumerate(params["tables"][:codebooks]):
        projected = affine(inwards[stage], latents)
        direction = projected / projected.op("ReduceL2", axes=[1]).op("Max", 1e-12)
        directions = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
        codes.append(_nearest(direction, latents.graph.constant(directions), directions))
        if stage < codebooks - 1:
            latents -= affine(outwards[stage], latents.graph.op("Gather", table, codes[-1]))
    return _joined(codes)


def _decode_factorized(quantizer: FactorizedQuantizer, variables: Variables, codes: Value) -> Value:
    params = variables["params"]
    kernel = np.concatenate([stage["kernel"] for stage in _projections(params["project_out"])])
    bias = codes.graph.op("Gather", np.cumsum(params["project_out"]["bias"], axis=0), codes.size(2) - 1)
    return _project_leading(_rows(params["tables"], codes), kernel) + bias


def _encode_scalars(quantizer: FiniteScalarQuantizer, variables: Variables, latents: Value, codebooks: int) -> Value:
    levels, (shift, half_range, offset) = quantizer.level_counts, quantizer.bounds
    scalars = affine(variables["params"]["project_in"], latents).reshape(0, -1, len(levels)).slice(1, 0, codebooks)
    digits = ((scalars + shift).op("Tanh") * half_range - offset).op("Round").cast(np.int64) + levels // 2
    return (digits * quantizer.place_values).op("ReduceSum", [2], keepdims=0)


def _decode_scalars(quantizer: FiniteScalarQuantizer, variables: Variables, codes: Value) -> Value:
    levels, params = quantizer.level_counts, variables["params"]["project_out"]
    digits = np.arange(quantizer.codebook_size)[:, None] // quantizer.place_values % levels
    scalars = codes.graph.op("Gather", (digits - levels // 2) / (levels // 2), codes)
    return _project_leading(scalars, params["kernel"]) + params["bias"]


def _nearest(frames: Value, stored: Value, centroids: np.ndarray) -> Value:
    """`stored` holds `centroids` in the graph. The first of equals wins."""
    scores = frames.op("Gemm", stored, -np.square(centroids).sum(1) / 2, transB=1)
    return scores.op("ArgMax", axis=1, keepdims=0)


def _search_in_turn(residual: Value, stages: np.ndarray) -> list[Value]:
    codes = []
    for stage, centroids in enumerate(stages):
        stored = residual.graph.constant(centroids)
        codes.append(_nearest(residual, stored, centroids))
        if stage < len(stages) - 1:
            residual -= stored.take(codes[-1])
    return codes


def _joined(codes: list[Value]) -> Value:
    return codes[0].graph.concat(1, *(stage.with_axis(1) for stage in codes))


def _rows(tables: np.ndarray, codes: Value) -> Value:
    """[batch, frames, codebooks, dim]: each code's row of its codebook's table."""
    first_rows = codes.graph.range(0, codes.size(2)) * tables.shape[1]
    return codes.graph.op("Gather", tables.reshape(-1, tables.shape[2]), codes + first_rows)


def _project_leading(rows: Value, kernel: np.ndarray) -> Value:
    """A product of the rows of all codebooks, side by side, in which the codebooks that are missing count as zeros."""
    joined = rows.reshape(0, 0, -1)
    return joined.padded(2, 0, -joined.size(2) + len(kernel)) @ kernel


def _projections(params: Variables) -> list[Variables]:
    """Each stage's linear layer, with its weight norm folded in."""
    kernels = params["kernel"] * (params["gain"] / np.linalg.norm(params["kernel"], axis=1))[:, None]
    return [{"kernel": kernel, "bias": bias} for kernel, bias in zip(kernels, params["bias"], strict=True)]


FORMATS = [
    QuantizerForm(ResidualQuantizer, _encode_residual, _decode_residual),
    QuantizerForm(SplitQuantizer, _encode_split, _decode_split),
    QuantizerForm(FactorizedQuantizer, _encode_factorized, _decode_factorized),
    QuantizerForm(FiniteScalarQuantizer, _encode_scalars, _decode_scalars),
]

"""A DAC's variables as the tensors of descript's or of transformers' modules, and back."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from codec.config import ModelConfig, validate
from codec.errors import CodecError
from codec.families.dac.model import DILATIONS, DacConfig
from codec.formats.tensors import Slot, Tensors, check, restore_weight_norm
from codec.inference.model import Model
from codec.module import variable_shapes
from codec.nn.interface import Variables
from codec.quantizers.factorized import initial_usage

Naming = Literal["descript", "transformers"]
LayerPath = tuple[str, ...]
_STAGE = "quantizer.quantizers.{}.{}"
_PROJECTIONS = {"project_in": "in_proj", "project_out": "out_proj"}
_CONVOLUTION, _TRANSPOSED = (2, 1, 0), (0, 2, 1)
"""PyTorch's axes of a kernel, as ours."""


def _descript_modules(levels: Mapping[str, int]) -> Iterator[tuple[LayerPath, str | None, str]]:
    """Each of our convolutions, with the names that descript gives to the Snake before it and to itself."""
    for network, root in (("encoder", "encoder.block"), ("decoder", "decoder.model")):
        count, encoding = levels[network], network == "encoder"
        yield (network, "input"), None, f"{root}.0"
        for index in range(count):
            level, block = index if encoding else count - 1 - index, f"{root}.{index + 1}.block"
            if encoding:
                yield (network, f"down_{level}"), f"{block}.3", f"{block}.4"
            else:
                yield (network, f"up_{level}"), f"{block}.0", f"{block}.1"
            for unit in range(len(DILATIONS)):
                ours, theirs = (network, f"residual_{level}_{unit}"), f"{block}.{unit if encoding else unit + 2}.block"
                yield (*ours, "dilated"), f"{theirs}.0", f"{theirs}.1"
                yield (*ours, "pointwise"), f"{theirs}.2", f"{theirs}.3"
        yield (network, "output"), f"{root}.{count + 1}", f"{root}.{count + 2}"


def _transformers_modules(levels: Mapping[str, int]) -> Iterator[tuple[LayerPath, str | None, str]]:
    """Each of our convolutions, with the names that transformers gives to the Snake before it and to itself."""
    for network, count in levels.items():
        encoding = network == "encoder"
        yield (network, "input"), None, f"{network}.conv1"
        for index in range(count):
            level, block = index if encoding else count - 1 - index, f"{network}.block.{index}"
            if encoding:
                yield (network, f"down_{level}"), f"{block}.snake1", f"{block}.conv1"
            else:
                yield (network, f"up_{level}"), f"{block}.snake1", f"{block}.conv_t1"
            for unit in range(len(DILATIONS)):
                ours, theirs = (network, f"residual_{level}_{unit}"), f"{block}.res_unit{unit + 1}"
                yield (*ours, "dilated"), f"{theirs}.snake1", f"{theirs}.conv1"
                yield (*ours, "pointwise"), f"{theirs}.snake2", f"{theirs}.conv2"
        yield (network, "output"), f"{network}.snake1", f"{network}.conv2"


_MODULES = {"descript": _descript_modules, "transformers": _transformers_modules}


def _network_slots(config: DacConfig, naming: Naming, shapes: Mapping[LayerPath, Any]) -> Iterator[Slot]:
    for path, snake, name in _MODULES[naming]({"encoder": len(config.strides), "decoder": len(config.upsampling)}):
        axes = _TRANSPOSED if path[1].startswith("up_") else _CONVOLUTION
        shape = tuple(shapes[*path, "kernel"].shape[axis] for axis in axes)
        yield Slot((*path, "kernel"), f"{name}.weight_v", axes, shape)
        yield Slot((*path, "gain"), f"{name}.weight_g", (0,), (shape[0], 1, 1))
        yield Slot((*path, "bias"), f"{name}.bias", (0,), shapes[*path, "bias"].shape)
        if snake:
            yield Slot((*path, "alpha"), f"{snake}.alpha", (0,), (1, *shapes[*path, "alpha"].shape, 1))


def _stage_slots(stage: int, shapes: Mapping[LayerPath, Any]) -> Iterator[Slot]:
    """One stage's part of the quantizer's parameters, which we stack along a first axis."""
    tables = ("quantizer", "tables")
    yield Slot(tables, _STAGE.format(stage, "codebook.weight"), (0, 1), shapes[tables].shape[1:])
    for ours, theirs in _PROJECTIONS.items():
        path, name = ("quantizer", ours), _STAGE.format(stage, theirs)
        _, inputs, outputs = shapes[*path, "kernel"].shape
        yield Slot((*path, "kernel"), f"{name}.weight_v", (1, 0), (outputs, inputs, 1))
        yield Slot((*path, "gain"), f"{name}.weight_g", (0,), (outputs, 1, 1))
        yield Slot((*path, "bias"), f"{name}.bias", (0,), (outputs,))


def _slots(config: DacConfig, naming: Naming, params: Mapping[LayerPath, Any]) -> tuple[list[Slot], list[list[Slot]]]:
    """The slots of the encoder and the decoder, and those of each stage, given the parameters or their shapes."""
    stages = [list(_stage_slots(stage, params)) for stage in range(config.codebooks)]
    return list(_network_slots(config, naming, params)), stages


def to_torch(config: DacConfig, params: Mapping[str, Any], naming: Naming) -> Tensors:
    """Each weight is a direction, `weight_v`, and a gain, `weight_g`."""
    flat = flatten_dict(params)
    networks, stages = _slots(config, naming, flat)
    stored = {slot.name: slot.to_torch(flat[slot.path]) for slot in networks}
    for stage, slots in enumerate(stages):
        stored |= {slot.name: slot.to_torch(np.asarray(flat[slot.path])[stage]) for slot in slots}
    return stored


def from_torch(stored: Tensors, sample_rate: Any, codebooks: Any, origin: object) -> Model:
    """The model, under either naming, with or without weight norm.

    Shapes tell the whole architecture, and the configs in use do not: old files lack `latent_dim`, and some on the hub
    have a wrong `hop_length`. `codebooks` is the stated number, or None. It shows whether a last stage is missing.
    """
    naming: Naming = "transformers" if any(".res_unit" in name for name in stored) else "descript"
    values = _architecture(stored, naming, origin) | {"sample_rate": sample_rate}
    config = validate(DacConfig, values | ({} if codebooks is None else {"codebooks": codebooks}), str(origin))
    return Model(config, variables_from(config, stored, naming, origin))


def expected_shapes(config: DacConfig) -> dict[str, tuple[int, ...]]:
    """The shapes of descript's tensors."""
    networks, stages = _slots(config, "descript", flatten_dict(variable_shapes(config)["params"]))
    return {slot.name: slot.shape for slots in (networks, *stages) for slot in slots}


def variables_from(config: DacConfig, stored: Tensors, naming: Naming, origin: object) -> Variables:
    networks, stages = _slots(as_dac(config), naming, flatten_dict(variable_shapes(config)["params"]))
    expected = {slot.name: slot.shape for slots in (networks, *stages) for slot in slots}
    stored = restore_weight_norm(stored, expected)
    check(expected, stored, origin)
    params = {slot.path: slot.from_torch(stored[slot.name]) for slot in networks}
    for same in zip(*stages, strict=True):
        params[same[0].path] = np.stack([slot.from_torch(stored[slot.name]) for slot in same])
    usage = initial_usage(config.codebooks, config.codebook_size)
    return {"params": unflatten_dict(params), "ema": {"quantizer": {"usage": usage}}}


def _architecture(stored: Tensors, naming: Naming, origin: object) -> dict[str, Any]:
    def shape(module: str, ndim: int = 3) -> tuple[int, ...]:
        name = next((name for name in (f"{module}.weight_v", f"{module}.weight") if name in stored), None)
        if name is None or stored[name].ndim != ndim:
            fault = f"{name} is {list(stored[name].shape)}" if name else f"it lacks the weight of {module}"
            raise CodecError(f"{origin} does not fit the architecture of a DAC: {fault}.")
        return stored[name].shape

    def count(pattern: str) -> int:
        return len({match[1] for name in stored if (match := re.match(pattern, name))})

    levels = {network: count(rf"{network}\.\w+\.(\d+)\.(block|res_unit)") for network in ("encoder", "decoder")}
    names = {path: name for path, _, name in _MODULES[naming](levels)}
    strides = [shape(names["encoder", f"down_{level}"])[2] // 2 for level in range(levels["encoder"])]
    upsampling = [shape(names["decoder", f"up_{level}"])[2] // 2 for level in reversed(range(levels["decoder"]))]
    codebooks = max(1, count(r"quantizer\.quantizers\.(\d+)\."))
    tables = [shape(_STAGE.format(stage, "codebook"), ndim=2) for stage in range(codebooks)]
    if len(dims := [dim for _, dim in tables]) != dims.count(dims[0]):
        raise CodecError(
            f"{origin} has codebook_dim={dims}. Only a DAC whose codebooks all have the same dimension can be read."
        )
    (filters, _, _), (width, latent_dim, _) = (shape(names[network, "input"]) for network in levels)
    return {
        "filters": filters,
        "strides": strides,
        "latent_dim": latent_dim,
        "decoder_width": width,
        "decoder_strides": None if upsampling == strides[::-1] else upsampling,
        "codebooks": codebooks,
        "codebook_size": tables[0][0],
        "quantizer": {"codebook_dim": dims[0]},
    }


def as_dac(config: ModelConfig) -> DacConfig:
    """The config of a model that is to be written for a PyTorch tool. Those know only the plain, mono DAC."""
    if not isinstance(config, DacConfig):
        obstacle = f"of the family {config.family}"
    elif config.quantizer.kind != "factorized":
        obstacle = f"with the quantizer {config.quantizer.kind}"
    elif config.channels != 1:
        obstacle = "in stereo"
    elif config.loudness_scale or config.segment_seconds:
        obstacle = "with a loudness scale or segments"
    else:
        return config
    raise CodecError(f"The PyTorch tools for DAC cannot express a model {obstacle}. Use --to native.")

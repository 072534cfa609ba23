"""A DAC's variables as the tensors of descript's or of transformers' modules, and back."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

from codec.config import validate
from codec.errors import CodecError
from codec.families.dac.model import DILATIONS, DacConfig
from codec.formats import tensors
from codec.formats.tensors import Axes, Shapes, Slot, Tensors
from codec.module import variable_shapes
from codec.nn.interface import Variables
from codec.quantizers.factorized import initial_usage

Naming = Literal["descript", "transformers"]
LayerPath = tuple[str, ...]
_STAGE = "quantizer.quantizers.{}.{}"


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


def _weight_normed(path: LayerPath, name: str, axes: Axes, stage: int | None = None) -> Iterator[Slot]:
    yield Slot((*path, "kernel"), f"{name}.weight_v", axes, stage)
    yield Slot((*path, "gain"), f"{name}.weight_g", (0, None, None), stage)
    yield Slot((*path, "bias"), f"{name}.bias", stage=stage)


def _slots(config: DacConfig, naming: Naming) -> Iterator[Slot]:
    levels = {"encoder": len(config.strides), "decoder": len(decoder_of(config).upsampling)}
    for path, snake, name in _MODULES[naming](levels):
        upsamples = path[1].startswith("up_")
        yield from _weight_normed(path, name, tensors.TRANSPOSED_CONVOLUTION if upsamples else tensors.CONVOLUTION)
        if snake:
            yield Slot((*path, "alpha"), f"{snake}.alpha", (None, 0, None))
    for stage in range(config.codebooks):
        yield Slot(("quantizer", "tables"), _STAGE.format(stage, "codebook.weight"), (0, 1), stage)
        for ours, theirs in (("project_in", "in_proj"), ("project_out", "out_proj")):
            yield from _weight_normed(("quantizer", ours), _STAGE.format(stage, theirs), tensors.POINTWISE, stage)


def decoder_of(config: DacConfig) -> DacConfig:
    """The config of the decoder, in a model that is a DAC throughout."""
    return cast(DacConfig, config.decoder_config)


def expected_shapes(config: DacConfig, naming: Naming = "descript") -> Shapes:
    return tensors.shapes_of(_slots(config, naming), variable_shapes(config)["params"])


def to_torch(config: DacConfig, params: Variables, naming: Naming) -> Tensors:
    """Each weight is a direction, `weight_v`, and a gain, `weight_g`."""
    return tensors.tensors_of(_slots(config, naming), params)


def variables_from(config: DacConfig, stored: Tensors, naming: Naming, origin: object) -> Variables:
    params = tensors.params_of(_slots(config, naming), tensors.fitted(expected_shapes(config, naming), stored, origin))
    return {"params": params, "ema": {"quantizer": {"usage": initial_usage(config.codebooks, config.codebook_size)}}}


def from_torch(stored: Tensors, sample_rate: Any, codebooks: Any, origin: object) -> tuple[DacConfig, Variables]:
    """The model, under either naming, with or without weight norm.

    Shapes tell the whole architecture, and the configs in use do not: old files lack `latent_dim`, and some on the hub
    have a wrong `hop_length`. `codebooks` is the stated number, or None. It shows whether a last stage is missing.
    """
    naming: Naming = "transformers" if any(".res_unit" in name for name in stored) else "descript"
    values = _architecture(stored, naming, origin) | {"sample_rate": sample_rate}
    config = validate(DacConfig, values | ({} if codebooks is None else {"codebooks": codebooks}), str(origin))
    return config, variables_from(config, stored, naming, origin)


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

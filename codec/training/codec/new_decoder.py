"""A model's encoder and quantizer with a new decoder, which a recipe asks for with `model.decoder`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt

from codec.config import ModelConfig, validate
from codec.config.architecture import KEPT
from codec.errors import CodecError
from codec.inference.description import megaflops
from codec.inference.model import Model
from codec.nn.interface import Variables

KEYS = ("decoder", "kept_layers")


class _Wish(BaseModel):
    """What the other keys follow from, so that it is checked before them."""

    kept_layers: NonNegativeInt | None
    sample_rate: Annotated[int, Field(ge=1000, le=384000)] | None


def architecture(source: str, model: ModelConfig, asked: Mapping[str, Any]) -> ModelConfig:
    """`model` with the `KEYS` that are asked for. What they leave open follows from its frames."""
    own = model.model_dump(exclude=set(KEYS))
    wish = validate(
        _Wish, {"kept_layers": asked.get("kept_layers"), "sample_rate": asked["decoder"].get("sample_rate")}
    )
    trained = model.kept_layers if model.decoder else len(model.decoder_layers()) - 1
    kept = min(model.layers_worth_keeping(), trained) if wish.kept_layers is None else wish.kept_layers
    if kept > trained:
        raise CodecError(f"model.kept_layers={kept}, but only {trained} layers of {source} can be kept.")
    rate, step_rate = wish.sample_rate or model.sample_rate, model.frame_rate * model.steps_after(kept)
    hop, rest = divmod(rate * model.hop, model.sample_rate * model.steps_after(kept))
    if rest:
        raise CodecError(
            f"The new decoder gets {step_rate:g} steps a second from {source}, and at {rate} Hz those are no whole "
            f"number of samples. Choose a multiple of {step_rate:g}, such as {2 * model.sample_rate}."
        )
    fitting = ModelConfig.for_values({"family": model.family, **asked["decoder"]}).keys_for_hop(hop, rate)
    changes = {"decoder": {**fitting, **asked["decoder"]}, "kept_layers": kept}
    return validate(ModelConfig, own | changes, "Under model")


def comparison(old: ModelConfig, new: ModelConfig) -> str:
    """What the new decoder keeps and costs. A preset that is light beside one model is heavy beside another."""
    kept = f"the first {new.kept_layers} layers" if new.kept_layers else "no layer"
    return (
        f"It keeps {kept} of the old one. A second of audio takes it {megaflops(new)[1]:,.0f} MFLOP at "
        f"{new.output_rate} Hz, where the old one takes {megaflops(old)[1]:,.0f} at {old.output_rate} Hz."
    )


def kept_variables(model: Model, kept_layers: int) -> Variables:
    """The model's variables without the decoder's layers after the kept ones."""
    params, prefix = model.variables["params"], KEPT if model.config.decoder else ""
    names = [str(layer.name) for layer in model.config.decoder_layers()[:kept_layers]]
    kept = {KEPT + name: params["decoder"][prefix + name] for name in names if prefix + name in params["decoder"]}
    return {**model.variables, "params": {**params, "decoder": kept}}

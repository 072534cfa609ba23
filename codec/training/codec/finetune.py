"""Starting a run from an existing model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from codec import loading
from codec.config import Config, ModelConfig, resolve, validate
from codec.config.resolve import is_for_fine_tuning, layered, merged, parse_override, read_values
from codec.config.schema import DiscriminatorConfig
from codec.errors import CodecError
from codec.nn.interface import Variables
from codec.runs.checkpoints import Checkpoints, Damaged
from codec.runs.folder import CHECKPOINTS, CONFIG, Run
from codec.training.codec import new_decoder, state

WARMUP_STEPS = 1000
"""For a new discriminator or head, whose first gradients would harm a trained codec. At most a tenth of the run."""
_SHAPE = ("windows", "filters", "leaky_slope", "extra")
_KEPT_FROM_A_RUN = {"data": True, "loss": True, "discriminator": True, "mesh": True, "train": {"batch_size", "freeze"}}
"""What a run's model was trained on and towards, and what its hardware allowed."""


def configure(
    source: str, preset: str | None, name: str | None, overrides: Sequence[str], flags: Mapping[str, Any]
) -> tuple[Config, state.Start]:
    """The recipe is `name`, or else the family's for fine-tuning.

    The architecture is the model's, unless the recipe asks for another decoder.
    """
    loaded, place = loading.read(source, preset), loading.locate(source)
    model = loaded.model.config
    if is_for_fine_tuning(name) and name != model.fine_tuning_recipe:
        raise CodecError(f"{name} is for other models. Leave it out, and {source} takes {model.fine_tuning_recipe}.")
    layers = [read_values(name or model.fine_tuning_recipe, default_base=model.fine_tuning_recipe)]
    asked = merged(overrides, *layers).get("model") if (layers[0].get("model") or {}).get("decoder") else None
    _refuse_another_architecture(source, model, overrides, new_decoder.KEYS if asked else ())
    if asked and isinstance(asked.get("decoder"), Mapping):
        model = new_decoder.architecture(source, model, asked)
    is_new = model != loaded.model.config
    if place and not name:
        layers.append(_recipe_of(place.run))
    layers += [{"model": None}, {"model": model.model_dump()}, dict(flags)]
    config = layered(Config, overrides, *layers)

    alone = min(WARMUP_STEPS, max(1, config.train.steps // 10))
    if config.distillation.teacher:
        layers.append({"distillation": {"warmup_steps": config.distillation.warmup_steps or alone}})
    found = None
    if config.discriminator.start_step is not None and not is_new:
        found = _from_run(place.run, loaded) if place else _from_checkpoint(loaded, config)
        settings: dict[str, Any] = {"warmup_steps": config.discriminator.warmup_steps or alone}
        if found:
            settings = {
                "warmup_steps": 0,
                "start_step": config.discriminator.start_step if name else 1,
                **found.settings,
            }
        layers.append({"discriminator": settings})
    config = layered(Config, overrides, *layers)
    if found and (
        changed := [
            f"discriminator.{key}" for key in _SHAPE if getattr(config.discriminator, key) != found.settings[key]
        ]
    ):
        raise CodecError(
            f"The discriminator is that of {source}. Leave out {', '.join(changed)}, or `codec convert` it away."
        )
    start = loaded.model
    variables = new_decoder.kept_variables(start, model.kept_layers) if is_new else start.variables
    discriminator = found.params if found else None
    replaced = start.config if is_new else None
    return config, state.Start(variables, discriminator, str(start.fingerprint), start.credit(), replaced)


def _refuse_another_architecture(
    source: str, model: ModelConfig, overrides: Sequence[str], free: Sequence[str]
) -> None:
    """Only the bandwidths and the `free` keys may change. Another rate would otherwise be blamed on the bandwidths."""
    changed = []
    for override in overrides:
        given = parse_override(override).get("model")
        for key, value in given.items() if isinstance(given, Mapping) else ():
            with suppress(CodecError):
                if key in ("bandwidths", *free) or layered(ModelConfig, [], model.model_dump(), {key: value}) == model:
                    continue
            changed.append(f"model.{key}")
    if changed:
        resampled = f" Audio of any rate is resampled to the model's {model.sample_rate} Hz."
        raise CodecError(
            f"With --init the architecture is that of {source}. Leave out {', '.join(changed)}."
            + (resampled if "model.sample_rate" in changed else "")
            + (" For a new decoder: codec train light_decoder --init ..." if "model.decoder" in changed else "")
        )


def _recipe_of(run: Run) -> dict[str, Any]:
    config = resolve(run / CONFIG)
    return config.model_dump(mode="json", include=_KEPT_FROM_A_RUN)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Discriminator:
    settings: dict[str, Any]
    params: Variables


def _from_run(run: Run, loaded: loading.Loaded) -> _Discriminator | None:
    """The discriminator of the model's own checkpoint, or of an earlier one. A later one may have collapsed."""
    config, link = validate(Config, run.record().config, str(run)), loaded.model.run_link
    try:
        restored = Checkpoints(run / CHECKPOINTS).read_newest(state.shapes(config), up_to=link.step if link else None)
    except Damaged:
        return None
    if restored is None or restored[1].discriminator_optimizer[0].count == 0:
        return None
    return _Discriminator({key: getattr(config.discriminator, key) for key in _SHAPE}, restored[1].discriminator)


def _from_checkpoint(loaded: loading.Loaded, config: Config) -> _Discriminator | None:
    if (found := loaded.discriminator()) is None:
        return None
    discriminator = validate(DiscriminatorConfig, found.settings, "The imported discriminator")
    shapes = state.shapes(config.model_copy(update={"discriminator": discriminator})).discriminator
    return _Discriminator(found.settings, found.params(shapes))

"""Starting a run from an existing model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from codec import loading
from codec.config import Config, differences, resolve, validate
from codec.config.schema import DiscriminatorConfig
from codec.errors import CodecError
from codec.formats import encodec_tensors
from codec.formats.imported import Imported
from codec.nn.interface import Variables
from codec.runs.checkpoints import Checkpoints, Damaged
from codec.runs.folder import CHECKPOINTS, CONFIG, Run
from codec.training import state

WARMUP_STEPS = 1000
"""For a new discriminator, whose first verdicts would only harm a trained generator. At most a tenth of the run."""
_SHAPE = ("windows", "filters", "leaky_slope", "extra")


def configure(
    source: str, preset: str | None, name: str | None, overrides: Sequence[str], flags: Mapping[str, Any]
) -> tuple[Config, state.Start]:
    """The architecture is the model's. The recipe is `name`, or else the source run's, or the preset for its rate."""
    imported, place = loading.read(source, preset), loading.locate(source)
    model, fingerprint = imported.model.config, str(imported.model.fingerprint)
    recipe = name or (place.run / CONFIG if place else model.default_recipe())
    layers: list[Mapping[str, Any]] = [{"model": None}, {"model": model.model_dump()}, flags]
    config = resolve(recipe, overrides, *layers)
    if changed := [f"model.{key}" for key in differences(model, config.model) if key != "bandwidths"]:
        raise CodecError(f"With --init the architecture is that of {source}. Leave out {', '.join(changed)}.")
    if config.discriminator.start_step is None:
        return config, state.Start(imported.model.variables, None, fingerprint)

    found = _from_run(place.run, imported) if place else _from_checkpoint(imported, config)
    warmup = 0 if found else config.discriminator.warmup_steps or min(WARMUP_STEPS, max(1, config.train.steps // 10))
    settings = {"warmup_steps": warmup} | ({} if name else {"start_step": 1}) | (found.settings if found else {})
    config = resolve(recipe, overrides, *layers, {"discriminator": settings})
    if found and (
        changed := [f"discriminator.{key}" for key in _SHAPE if getattr(config.discriminator, key) != settings[key]]
    ):
        raise CodecError(
            f"The discriminator is that of {source}. Leave out {', '.join(changed)}, or `codec convert` it away."
        )
    return config, state.Start(imported.model.variables, found.params if found else None, fingerprint)


@dataclass(frozen=True)
class _Discriminator:
    settings: dict[str, Any]
    params: Variables


def _from_run(run: Run, imported: Imported) -> _Discriminator | None:
    """The discriminator of the model's own checkpoint, or of an earlier one. A later one may have collapsed."""
    config, link = validate(Config, run.record().config, str(run)), imported.model.run_link
    try:
        restored = Checkpoints(run / CHECKPOINTS).read_newest(state.shapes(config), up_to=link.step if link else None)
    except Damaged:
        return None
    if restored is None or restored[1].discriminator_optimizer[0].count == 0:
        return None
    return _Discriminator({key: getattr(config.discriminator, key) for key in _SHAPE}, restored[1].discriminator)


def _from_checkpoint(imported: Imported, config: Config) -> _Discriminator | None:
    if (found := imported.discriminator()) is None:
        return None
    first = found.tensors.get("discriminators.0.convs.0.conv.bias", ())
    settings = {"windows": found.windows, "filters": max(1, len(first)), "leaky_slope": found.leaky_slope, "extra": ()}
    shaped = config.model_copy(
        update={"discriminator": validate(DiscriminatorConfig, settings, "The imported discriminator")}
    )
    return _Discriminator(
        settings, encodec_tensors.discriminator_from_torch(state.shapes(shaped).discriminator, found.tensors)
    )

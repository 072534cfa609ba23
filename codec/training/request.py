"""From the arguments of `codec train` or `codec.train` to a run and its task."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from codec import loading
from codec.config import Config, preset_names, resolve
from codec.config.resolve import flatten, is_for_fine_tuning, parse_override, read_values
from codec.data.sources.arrays import Pairs
from codec.errors import CodecError
from codec.losses.objective import OwnLosses
from codec.runs import folder, history
from codec.runs.folder import CONFIG, RECORD, Init, Run
from codec.runs.history import Command
from codec.training.codec import finetune
from codec.training.codec.task import CodecTask

_DATA_KEYS = ("sources", "valid")
_WITHOUT_BFLOAT16 = ("5.", "6.", "7.")
"""The compute capabilities of NVIDIA's cards before the A100, such as the T4 and the V100."""


@dataclass(frozen=True)
class Request:
    """What the user asked to train, before any config or model has been read."""

    recipe: str | None
    """A preset, a YAML file or a run."""
    overrides: Sequence[str]
    data: Mapping[str, Any]
    """The `data` section's keys that flags gave."""
    init: str | None = None
    preset: str | None = None
    arrays: Mapping[str, Pairs] = field(default_factory=dict)
    """The recordings that a program gave, under the names by which `data` lists them."""
    losses: OwnLosses | None = None
    """The losses that a program adds. None if it did not mention any, as a command line cannot."""

    def run(self, out: str | None) -> Run:
        """The run that `out` names, or else the one that the recipe names, or else a folder under `runs`."""
        if out is None and (named := self._named_run()):
            return named
        default = f"{Path(self.init).stem}-finetuned" if self.init else Path(self.recipe or "demo").stem
        return folder.for_training(out or f"runs/{default}")

    def timeout_seconds(self, run: Run) -> float:
        """The value of `mesh.timeout_seconds`, which the processes need before they join.

        Reading a model starts JAX, so with --init only the mesh's keys can be checked at this point.
        """
        if self.init:
            mesh = [item for item in self.overrides if item.startswith("mesh.")]
            return resolve(self._recipe_file() or "demo", mesh, {"data": {"weights": []}}).mesh.timeout_seconds
        return self._config(run).mesh.timeout_seconds

    def task(self, run: Run, device: jax.Device | None = None) -> tuple[CodecTask, Command]:
        """The task, in a precision that suits `device`, and the command that `run` is to record. This starts JAX."""
        task, command = self._configured_task(run)
        if not self._states_precision(task.config):
            task = replace(task, config=_with_precision(task.config, run, device or jax.local_devices()[0]))
        for name in self.arrays:
            if name not in (*task.config.data.sources, task.config.data.valid):
                raise CodecError("The overrides name other audio in place of the given arrays. Leave out one of them.")
        command = replace(command, arrays=self.arrays)
        if self.losses is None:
            return task, command
        task = replace(task, losses=self.losses)
        return task, replace(command, losses={name: float(weight) for name, (_, weight) in task.losses.items()})

    def _states_precision(self, config: Config) -> bool:
        """The recipe that comes with an `init` run does not count, since that run may have had other hardware."""
        if self.init and not self.recipe:
            return "train.precision" in _overridden(self.overrides)
        return "precision" in config.train.model_fields_set

    def _configured_task(self, run: Run) -> tuple[CodecTask, Command]:
        given = data_keys(self.data, self.overrides)
        if self.init:
            return self._fine_tuning(self.init, run, given)
        if self._recipe_is(run) and not run.steps():
            began = run.record().began_from
            if isinstance(began, Init):
                # It was stopped before its first checkpoint, so it starts from the same model again.
                return replace(self, init=began.source, preset=began.preset)._configured_task(run)
        if is_for_fine_tuning(self.recipe) or self.recipe == "light_decoder":
            raise CodecError(f"{self.recipe} needs a trained model. Give the model to start from with --init.")
        return CodecTask(self._config(run)), Command(None, given)

    def _config(self, run: Run) -> Config:
        recipe = self._recipe_file() or "demo"
        return history.with_absolute_sources(resolve(recipe, self.overrides, self._data_layer(run, recipe)))

    def _data_layer(self, run: Run, recipe: str | Path) -> dict[str, Any]:
        """The config layer with the given sources, and with the run's own where none were given."""
        given = data_keys(self.data, self.overrides)
        inherited = {} if self._recipe_is(run) else inherited_data(run, read_values(recipe), given)
        return {"data": inherited | dict(self.data)}

    def _fine_tuning(self, model: str, run: Run, given: tuple[str, ...]) -> tuple[CodecTask, Command]:
        recipe = self._recipe_file()
        in_run = loading.locate(model)
        data_layer = self._data_layer(run, recipe or (in_run.run / CONFIG if in_run else "demo"))
        config, start = finetune.configure(model, self.preset, recipe, self.overrides, data_layer)
        is_local = in_run is not None or Path(model).expanduser().exists()
        init = Init(
            source=_absolute(model) if is_local else model,
            preset=_absolute(self.preset) if self.preset and Path(self.preset).is_file() else self.preset,
            fingerprint=start.fingerprint,
            credit=start.credit,
        )
        command = Command(init, given, init_is_a_run=in_run is not None)
        return CodecTask(history.with_absolute_sources(config), start), command

    def _named_run(self) -> Run | None:
        """The run that the recipe names, by its folder or by its config file. None for any other recipe."""
        if self.recipe is None or self.recipe in preset_names():
            return None
        path = Path(self.recipe).expanduser()
        run = Run(path.parent if path.name == CONFIG else path)
        if run.exists():
            if run.trains_language_model():
                raise CodecError(f"{run} is a language model's run. Repeat its `codec train-lm` command to resume it.")
            if not (run / CONFIG).is_file() or not read_values(run / CONFIG):
                raise CodecError(f"{run / CONFIG} is missing or empty. Restore it from `config` in {run / RECORD}.")
            return run
        if path.is_dir():
            raise CodecError(
                f"{path} is a folder, and not a run. To train on the audio in it, give it with --data. To fine-tune "
                "a model in it, give it with --init."
            )
        if place := loading.locate(self.recipe):
            raise CodecError(
                f"A run resumes from its newest checkpoint: codec train {place.run}. To go on from another step, "
                f"start a new run: codec train --init {self.recipe} --out NEW_RUN"
            )
        return None

    def _recipe_is(self, run: Run) -> bool:
        """Whether the recipe is `run` itself, as in `codec train RUN`."""
        named = self._named_run()
        return named is not None and named.path.resolve() == run.path.resolve()

    def _recipe_file(self) -> str | None:
        named = self._named_run()
        return str(named / CONFIG) if named else self.recipe


def _with_precision(config: Config, run: Run, device: jax.Device) -> Config:
    """The config with the run's own precision, or for a new run with the fastest one on this device."""
    too_old = getattr(device, "compute_capability", "").startswith(_WITHOUT_BFLOAT16)
    precision = "float32" if device.platform == "cpu" or too_old or config.train.true_float32 else "bfloat16"
    if run.exists() and run.steps():
        precision = run.record().config["train"].get("precision", "float32")
    return config.model_copy(update={"train": config.train.model_copy(update={"precision": precision})})


def data_keys(flags: Mapping[str, Any], overrides: Sequence[str]) -> tuple[str, ...]:
    """Which of `sources` and `valid` a command line gives."""
    return tuple(key for key in _DATA_KEYS if key in flags or f"data.{key}" in _overridden(overrides))


def _overridden(overrides: Sequence[str]) -> set[str]:
    return {key for item in overrides for key in flatten(parse_override(item))}


def inherited_data(run: Run, recipe: Mapping[str, Any], given: Sequence[str]) -> dict[str, Any]:
    """The keys of the `data` section that a command takes from the run, because it does not repeat them.

    `given` names the keys that the command line gives. A source that the recipe's file states replaces the run's,
    unless an earlier command line has overridden that key.
    """
    if not run.exists():
        return {}
    record = run.record()
    stored = record.config.get("data", {})
    stated = recipe["data"] if isinstance(recipe.get("data"), dict) else {}
    inherited = {}
    for key in _DATA_KEYS:
        recipe_decides = stated.get(key) and key not in record.given_on_command_line
        if stored.get(key) and key not in given and not recipe_decides:
            inherited[key] = stored[key]
    if "sources" in inherited and not stated.get("weights"):
        inherited["weights"] = stored.get("weights", [])
    return inherited


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))

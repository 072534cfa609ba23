"""`codec.load`, and the ways of naming a run's models."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from codec.errors import CodecError
from codec.formats import detect
from codec.formats.interface import ImportedDiscriminator
from codec.inference.model import Model
from codec.runs import folder, models
from codec.runs.folder import Run

_OWN_FILES = r"(config|checkpoint)\.json|(model|part-\d+)\.safetensors"
"""Each stands for the model or the checkpoint in whose folder it lies."""


class InRun(NamedTuple):
    run: Run
    step: int | str | None
    """A step number, "best" or a fingerprint; None for the newest model."""


class Loaded(NamedTuple):
    kind: str
    model: Model
    discriminator: Callable[[], ImportedDiscriminator | None] = lambda: None
    """Reads the one that another tool's checkpoint may hold."""


def load(source: str | os.PathLike[str], preset: str | None = None, *, step: int | str | None = None) -> Model:
    """A model from a run, a native folder, another tool's checkpoint or a Hugging Face hub id.

    `preset`, a name or a YAML file, gives the architecture of a checkpoint that does not state its own. `step` chooses
    among a run's models: a number, "best", or a fingerprint. `RUN@STEP` as the source does the same.
    """
    return read(os.fspath(source), preset, step).model


def read(source: str, preset: str | None = None, step: int | str | None = None) -> Loaded:
    place = locate(source)
    if step is not None and (place is None or place.step is not None):
        raise CodecError(f"step={step!r} needs the folder of a run, and {source} is not one.")
    if place is None:
        imported = detect.read(source, preset)
        model = Model(imported.config, imported.variables, imported.name)
        model.language_models, model.credit = imported.language_models, imported.credit
        return Loaded(imported.kind, model, imported.discriminator)
    model = models.load(place.run, place.step if step is None else step)
    detect.check_preset(source, preset, model.config)
    return Loaded("run", model)


def locate(source: str) -> InRun | None:
    """The run and the step that `source` names, if it names a run or something among its models or checkpoints."""
    path = Path(source).expanduser()
    if not path.exists():
        name, at, step = source.rpartition("@")
        if not (at and name and (run := Run(Path(name).expanduser())).path.exists()):
            return None
        if not run.exists():
            raise CodecError(f"{name} is not a run, so it has no step {step}.")
        return InRun(run, step)
    if Run(path).exists():
        return InRun(Run(path), None)
    if (outer := folder.containing(path)) is None:
        return None
    real = path.resolve()
    if real.is_file() and re.fullmatch(_OWN_FILES, real.name):
        real = real.parent
    # People put models of their own in a run. Its name for a folder counts only if the model inside confirms it.
    label = models.saved_in(real) if real.is_dir() else None
    match real.relative_to(outer.path).parts:
        case (folder.MODEL,) | (folder.CHECKPOINTS,):
            return InRun(outer, None)
        case (folder.BEST,) if label:
            return InRun(outer, folder.BEST)
        case (folder.KEPT, name) if label and name == f"{label.step}-{label.fingerprint}":
            return InRun(outer, str(label.fingerprint))
        case (folder.CHECKPOINTS, number) if number.isdecimal() and not (real / "config.json").exists():
            return InRun(outer, number)
    return None


def native_folder(source: str) -> Path | None:
    """The local native folder in which the language models of `source` belong, if there is one."""
    if place := locate(source):
        return place.run / folder.MODEL
    return detect.native_folder(source)

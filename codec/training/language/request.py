"""From what `codec train-lm` was given to a run and its task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from codec import loading, outputs
from codec.config.language import resolve_language
from codec.errors import CodecError
from codec.formats import native
from codec.runs import folder, history
from codec.runs.folder import Run
from codec.runs.history import Command
from codec.training.language.task import LanguageTask
from codec.training.request import data_keys, inherited_data


def default_folder(model: str) -> Path:
    place = loading.locate(model)
    return (place.run.path if place else _home(model)) / "lm"


def task(
    model: str, preset: str | None, overrides: Sequence[str], data: Mapping[str, Any], run: Run, own_folder: bool
) -> tuple[LanguageTask, Run, Command]:
    """The task, its run and the command.

    `own_folder` says that the user named no folder. If `run` has learnt other codebooks, a new one is then made.
    """
    codec, home, in_run = loading.load(model, preset), _home(model), loading.locate(model) is not None
    books = codec.fingerprint.codebooks
    if not native.is_folder(home):
        outputs.check_folder(home, "codec train-lm", {"config.json": False, "model.safetensors": False})
    elif not in_run and loading.load(home).fingerprint != codec.fingerprint:
        raise CodecError(f"{home} holds another model. `codec convert {model} FOLDER`, then use -m FOLDER.")
    if own_folder and in_run and run.exists() and run.record().config.get("books") != books:
        run = folder.for_training(f"{run}-{books}")
    given = data_keys(data, overrides)
    config = resolve_language(
        codec.config, overrides, {"books": books, "data": inherited_data(run, {}, given) | dict(data)}
    )
    name = model if in_run else str(home)
    return LanguageTask(history.with_absolute_sources(config), codec, home, name), run, Command(None, given)


def _home(model: str) -> Path:
    """Another tool's checkpoint has no place for a language model, so the two go into a new native folder."""
    return loading.native_folder(model) or Path(f"runs/{Path(model).stem}-with-lm")

"""The models of a run: the newest, the best, those kept for good, and those inside its checkpoints."""

import copy
import json
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from codec import files, outputs
from codec.bitstream.language import LanguageModels
from codec.config import ModelConfig, validate
from codec.errors import CodecError, CodecWarning
from codec.formats import card, detect, folders, native
from codec.formats.credit import Credit
from codec.formats.weights import SafetensorsFile
from codec.identity import Fingerprint
from codec.inference.model import Model
from codec.module import with_quantizer_variables
from codec.nn.interface import Variables
from codec.runs import cards
from codec.runs.checkpoints import Checkpoints, Damaged
from codec.runs.folder import BEST, CHECKPOINTS, FORMAT, KEPT, MODEL, VALIDATION, Run

_FINGERPRINT = "([0-9a-f]{16})-([0-9a-f]{16})"
_START_OF_FINGERPRINT = "([0-9a-f]{4,16})(?:-([0-9a-f]{4,16}))?"
_WRITING_CARDS = threading.Lock()


class Score(NamedTuple):
    """A model's `overall_score`, with a hash of the clips on which it was taken."""

    value: float
    clips: str


@dataclass(frozen=True)
class Saved:
    """A native model folder in a run."""

    folder: Path
    step: int
    fingerprint: Fingerprint
    score: Score | None = None
    """Only the best model has one."""


def load(run: Run, step: int | str | None = None) -> Model:
    """`step` is a number, `best`, a fingerprint or its first digits, or None for the newest."""
    if run.trains_language_model():
        raise CodecError(f"{run} is a language model's run. Give the codec, which stores the result.")
    if step is None:
        model, number = _newest(run)
    elif step == BEST:
        model, number = _best(run)
    # Eight decimal digits may be a step, or the name that packets of version 1 give a model.
    elif re.fullmatch("[0-9]{1,18}", str(step)) and (len(str(step)) != 8 or int(step) in steps(run)):
        model, number = _at_step(run, int(step)), int(step)
    elif match := re.fullmatch(_START_OF_FINGERPRINT, str(step)):
        if (found := _with_fingerprint(run, Fingerprint(*match.groups("")))) is None:
            raise CodecError(f"The run {run} has no model with the fingerprint {step}. `codec info {run}` lists them.")
        model, number = found
    else:
        raise CodecError(f"{step!r} is not a step of {run}. Give a number or `best`; `codec info {run}` lists them.")
    return _attached(model, RunModels(Run(run.path.absolute()), number, chosen=step is not None))


@dataclass(frozen=True)
class RunModels:
    """A loaded model's link to its run."""

    run: Run
    step: int | None
    """None if the model does not say, as in a version 1 run."""
    chosen: bool
    """Whether the user asked for this very step."""

    def keep(self, model: Model) -> None:
        try:
            keep(self.run, model, self.step)
        except (CodecError, OSError) as error:
            warnings.warn(
                f"this model could not be kept in its run, and further training may replace it. {error} What it "
                f"writes needs it, so make a copy: codec convert {self.run}@{model.fingerprint} FOLDER",
                CodecWarning,
                stacklevel=2,
            )

    def describe(self, model: Model) -> tuple[dict[str, str], list[list[str]]]:
        if not self.run.exists():  # It has been moved or removed since the model was loaded.
            return {"steps": "not recorded" if self.step is None else f"{self.step:,}"}, []
        return cards.training(self.run, self.step), cards.scores(self.run, self.step, model.config)

    def credit(self) -> Credit:
        init = self.run.init()
        return init.credit if init else {}

    def writer_of(self, model: Model, fingerprint: Fingerprint) -> Model:
        same_codes = model.fingerprint.has_codebooks_of(fingerprint)
        if model.fingerprint.starts_with(fingerprint) or (same_codes and self.chosen):
            return model
        found = _with_fingerprint(self.run, fingerprint)
        if found is None and not same_codes:
            found = _with_fingerprint(self.run, fingerprint._replace(weights=""))
        if found is None:
            return model
        writer = _attached(found[0], RunModels(self.run, found[1], chosen=True))
        with suppress(CodecError, OSError):
            keep(self.run, writer, found[1])  # A version 1 run kept none of the models that wrote its files.
        return writer


def save(model: Model, step: int, folder: Path, score: Score | None = None) -> None:
    """The label is in the weights' own file, so that the two are replaced together."""
    label: dict[str, Any] = {"step": step, "fingerprint": str(model.fingerprint)}
    if score:
        label["score"] = score._asdict()
    # Without its language models, which stay in one place for the whole run.
    native.save(Model(model.config, model.variables, model.name), folder, {FORMAT: json.dumps(label)})


def write_cards(run: Run, model: Model, step: int) -> None:
    """Bring the cards of the folders that hold this model up to date.

    Saving and validating both call this, from two threads. Whichever is later has both the folder and the scores.
    """
    described = _attached(copy.copy(model), RunModels(run, step, chosen=True))
    with _WRITING_CARDS:
        for item in saved(run):
            if (item.step, item.fingerprint) == (step, model.fingerprint):
                described.card().write(item.folder)


def keep(run: Run, model: Model, step: int | None) -> None:
    """Put a model in `kept/`, from which nothing removes it. Several commands may do this at once, beside training."""

    def same() -> list[Saved]:
        return [item for item in kept(run) if item.fingerprint == model.fingerprint and step in (None, item.step)]

    def is_kept() -> bool:
        return any(saved_in(item.folder) and native.is_folder(item.folder) for item in same())

    def write(number: int, folder: Path) -> None:
        save(model, number, folder)
        _attached(copy.copy(model), RunModels(run, number, chosen=True)).card().write(folder)

    if is_kept():
        return
    if incomplete := same():
        write(incomplete[0].step, incomplete[0].folder)  # In place, since it may hold an edited card.
        return
    (run / KEPT).mkdir(exist_ok=True)
    number = _step_of(run, model) if step is None else step
    try:
        with outputs.published(run / KEPT / f"{number}-{model.fingerprint}", folder=True) as place:
            write(number, place)
    except CodecError:
        if not is_kept():
            raise


def keep_start(run: Run, model: Model) -> None:
    """Keep the model that a fine-tune begins from, as step 0. It is the best until a validation finds a better."""
    keep(run, model, 0)
    save(model, 0, run / BEST)
    write_cards(run, model, 0)


def kept_start(run: Run) -> Saved | None:
    """The model that a fine-tune began from, if the run has kept it."""
    wanted = (0, init.fingerprint) if (init := run.init()) else None
    return next((item for item in kept(run) if (item.step, str(item.fingerprint)) == wanted), None)


def start_of(run: Run) -> Model | None:
    return _read(start.folder)[0] if (start := kept_start(run)) else None


def keep_before_training(run: Run, done: int) -> None:
    """Keep the models that the steps after `done` would replace, and that the run could not make again."""
    if run.trains_language_model():
        return
    if not run.is_marked():
        # Nothing tells which of a version 1 run's models have written a file.
        for model, number in _in_checkpoints(run):
            keep(run, model, number)
        if (step := best_step(run)) is not None:
            with suppress(_Unreadable):
                save(_at_step(run, step), step, run / BEST)
    newest = saved_in(run / MODEL)
    if native.is_folder(run / MODEL) and (newest is None or newest.step > done):
        with suppress(_Unreadable):
            keep(run, *_read(run / MODEL))
    if done == 0 and (run / BEST).exists():
        with suppress(_Unreadable):
            keep(run, *_read(run / BEST))
        _remove_model(run / BEST)


def _remove_model(folder: Path) -> None:
    """An edited card stays, as does anything else that the user has put there."""
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink(missing_ok=True)
    card.remove(folder)
    with suppress(OSError):
        folder.rmdir()


def saved_in(folder: Path) -> Saved | None:
    """None if the folder holds no model with a label."""
    try:
        label = json.loads(SafetensorsFile(folder / "model.safetensors").metadata[FORMAT])
        score = Score(float(label["score"]["value"]), label["score"]["clips"]) if "score" in label else None
        return Saved(folder, int(label["step"]), Fingerprint(*label["fingerprint"].split("-")), score)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def kept(run: Run) -> list[Saved]:
    """The latest step first."""
    matches = (re.fullmatch(rf"(\d+)-{_FINGERPRINT}", path.name) for path in (run / KEPT).glob("*"))
    found = [Saved(run / KEPT / m[0], int(m[1]), Fingerprint(m[2], m[3])) for m in matches if m]
    return sorted(found, key=lambda item: (item.step, item.folder.stat().st_mtime_ns), reverse=True)


def saved(run: Run) -> list[Saved]:
    return [*filter(None, (saved_in(run / MODEL), saved_in(run / BEST))), *kept(run)]


def steps(run: Run) -> list[int]:
    """All that can be loaded."""
    return sorted({*run.steps(), *(item.step for item in saved(run))})


def scores(run: Run) -> dict[int, float]:
    """The validation score of each step that has one."""
    rows = files.read_rows(run / VALIDATION, ["step"])
    return {row["step"]: score for row in rows if np.isfinite(score := overall_score(row))}


def overall_score(validation: dict[str, Any]) -> float:
    """The mel distance, averaged over bandwidths; lower is better. SI-SNR would favour a low-pass filter."""
    distances = [value for key, value in validation.items() if key.startswith("valid/mel_distance/")]
    return float(np.mean(distances)) if distances and None not in distances else np.inf


def best_step(run: Run) -> int | None:
    """A version 1 run kept no best model, so there it is the best of those that are left."""
    if best := saved_in(run / BEST):
        return best.step
    scored = scores(run)
    return min((step for step in steps(run) if step in scored), key=scored.__getitem__, default=None)


def averaged(config: ModelConfig, weights: Variables, codebook: Variables, quantizer: Variables) -> Model:
    """The model that a training state's averaged weights, averaged codebook and quantizer's state make."""
    if codebook:
        quantizer = config.build_quantizer().with_codebook(quantizer, codebook)
    params = {network: own for network, own in weights.items() if network != "distillation"}
    variables = with_quantizer_variables({"params": params}, quantizer)
    return Model(config, jax.tree.map(lambda x: np.asarray(x, np.float32), variables))


class _Unreadable(CodecError):
    pass


def _attached(model: Model, link: RunModels) -> Model:
    model.run_link, model.language_models = link, LanguageModels(folders.local(link.run / MODEL).find)
    model.credit = link.credit
    return model


def _read(folder: Path) -> tuple[Model, int | None]:
    try:
        stored = detect.read(str(folder))
    except CodecError as error:
        raise _Unreadable(str(error)) from None
    model = Model(stored.config, stored.variables, stored.name)
    # Training may have replaced the file since, so the label counts only if it is of these weights.
    label = saved_in(folder)
    return model, label.step if label and label.fingerprint == model.fingerprint else None


def _from_checkpoint(run: Run, step: int) -> Model:
    try:
        leaves = Checkpoints(run / CHECKPOINTS).read(step)
    except Damaged as damage:
        raise _Unreadable(str(damage)) from None
    state = unflatten_dict({name: leaf for name, leaf in leaves.items() if "optimizer." not in name}, sep=".")
    config, average = validate(ModelConfig, run.record().config.get("model"), str(run)), state["average"]
    return averaged(config, average["generator"], average.get("codebook", {}), state.get("quantizer", {}))


def _newest(run: Run) -> tuple[Model, int | None]:
    if (run / MODEL).is_dir():
        return _read(run / MODEL)
    if not (available := steps(run)):
        raise CodecError(f"The run {run} has no model yet. One appears at its first checkpoint.")
    return _at_step(run, available[-1]), available[-1]


def _best(run: Run) -> tuple[Model, int | None]:
    if saved_in(run / BEST):
        return _read(run / BEST)
    if (step := best_step(run)) is None:
        raise CodecError(
            f"The run {run} has no best model: none of its steps has been validated (train.validate_every)."
        )
    return _at_step(run, step), step


def _at_step(run: Run, step: int) -> Model:
    places = [item.folder for item in saved(run) if item.step == step]
    # A step that was taken twice, after going back to an earlier checkpoint, means the later of the two.
    if step in run.steps() and run / MODEL not in places:
        try:
            return _from_checkpoint(run, step)
        except _Unreadable:
            if not places:
                raise
    for place in places:
        model, number = _read(place)
        if number == step:
            return model
    if step in run.steps():
        return _from_checkpoint(run, step)
    listed = ", ".join(map(str, steps(run))) or "none yet"
    raise CodecError(f"The run {run} has not kept step {step}. It has {listed}. train.keep_every keeps more.")


def _in_checkpoints(run: Run) -> Iterator[tuple[Model, int]]:
    for step in reversed(run.steps()):
        with suppress(_Unreadable):
            yield _from_checkpoint(run, step), step


def _with_fingerprint(run: Run, wanted: Fingerprint) -> tuple[Model, int | None] | None:
    def candidates() -> Iterator[tuple[Model, int | None]]:
        yield from (_read(item.folder) for item in saved(run) if item.fingerprint.starts_with(wanted))
        if native.is_folder(run / MODEL) and not saved_in(run / MODEL):
            yield _read(run / MODEL)
        yield from _in_checkpoints(run)

    return next(((model, step) for model, step in candidates() if model.fingerprint.starts_with(wanted)), None)


def _step_of(run: Run, model: Model) -> int:
    """0 if no checkpoint tells."""
    return next((step for other, step in _in_checkpoints(run) if other.fingerprint == model.fingerprint), 0)

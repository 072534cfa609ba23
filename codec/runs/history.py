"""What a later command may change in a run, and the log of what it did change."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from codec import files
from codec.config import differences, dump, validate
from codec.config.run import RunConfig
from codec.data import sources
from codec.data.sources.arrays import Pairs
from codec.errors import CodecError
from codec.runs import models
from codec.runs.folder import CHECKPOINTS, CONFIG, HISTORY, MODEL, SAMPLES, Init, Record, Run


@dataclass(frozen=True)
class Command:
    """What a training command asks of a run, apart from its config."""

    init: Init | None = None
    data_keys: tuple[str, ...] = ()
    """Which of `sources` and `valid` it gave on the command line."""
    init_is_a_run: bool = False
    """Whether `init` names a run, whose model changes as that run is trained further."""
    arrays: Mapping[str, Pairs] = field(default_factory=dict)
    """The recordings that a program gave, under the names by which the config lists them as sources."""
    losses: Mapping[str, float] | None = None
    """The weights of a program's own losses. None if it did not mention losses, which differs from giving none."""


def with_absolute_sources(config: Any) -> Any:
    """The config with absolute paths for its sources and teacher, so that any working folder will do."""
    data = config.data
    places = {
        "sources": tuple(map(sources.absolute, data.sources)),
        "valid": data.valid and sources.absolute(data.valid),
    }
    sections = {"data": data.model_copy(update=places)}
    distillation = getattr(config, "distillation", None)
    if distillation and distillation.teacher and os.path.isdir(folder := os.path.expanduser(distillation.teacher)):
        sections["distillation"] = distillation.model_copy(update={"teacher": os.path.abspath(folder)})
    return config.model_copy(update=sections)


def check(run: Run, config: RunConfig, fixed_keys: tuple[str, ...]) -> RunConfig | None:
    """Refuse a command that contradicts the run. Returns the config of the run's latest steps, if it has taken any."""
    if not run.exists():
        return None
    record = run.record()
    is_language_model = "lm" in record.config
    if is_language_model != hasattr(config, "lm"):
        kind = "language model" if is_language_model else "codec"
        raise CodecError(f"{run} holds the run of a {kind}. Choose another --out.")
    if not run.steps():
        if (run / MODEL).exists():
            raise CodecError(
                f"{run} has a trained model but no checkpoint to go on from, and starting afresh would replace the "
                f"model. Train it further in a new run: codec train --init {run} --out NEW_RUN"
            )
        return None
    earlier = with_absolute_sources(validate(type(config), record.config, str(run / CONFIG)))
    changed = differences(earlier, config).items()
    fixed = [f"{key} ({old} there, {new} here)" for key, (old, new) in changed if key.startswith(fixed_keys)]
    if fixed:
        resume = f", or go on with `codec train {run}`, after undoing any such edit of {run / CONFIG}"
        raise CodecError(
            f"{run} holds a run of another model: {'; '.join(fixed)}. Choose another --out"
            f"{'' if is_language_model else resume}."
        )
    return earlier


def check_init(run: Run, command: Command) -> str | None:
    """Refuse to resume a run that began from another model than `--init`. Returns a warning if that is in doubt."""
    init = command.init
    if init is None or not (run.exists() and run.steps()):
        return None
    began = run.record().began_from
    if began == "unknown":
        return f"{run} does not say what it began from. It goes on from its checkpoint, and --init has no effect."
    if isinstance(began, Init) and began.fingerprint == init.fingerprint:
        return None
    # The same command must still resume when the run that it names has been trained further.
    if isinstance(began, Init) and began.source == init.source and command.init_is_a_run:
        return f"{init.source} has changed since {run} began from it. This run goes on from its own checkpoint."
    raise CodecError(
        f"{run} began from {began}, not from {init}. Choose another --out, or go on with `codec train {run}`."
    )


def check_losses(run: Run, command: Command) -> dict[str, tuple[float | None, float | None]]:
    """Refuse to go on without the losses that a program added to the run, unless the command says which it wants.

    Returns the old and the new weight of each loss that changes. The weight of an absent loss is None.
    """
    before = run.record().losses if run.exists() else {}
    if before and command.losses is None:
        example = ", ".join(f'"{name}": (function, {weight})' for name, weight in before.items())
        raise CodecError(
            f"{run} was trained with losses from a Python program ({', '.join(before)}), and a run cannot store their "
            f'functions. Give them again: codec.train("{run}", losses={{{example}}}). To go on without them, give '
            "losses={}."
        )
    now = command.losses or {}
    return {name: (before.get(name), now.get(name)) for name in {**before, **now} if before.get(name) != now.get(name)}


def describe_loss_change(name: str, old: float | None, new: float | None) -> str:
    if old is None:
        return f"loss {name} added with weight {new}"
    if new is None:
        return f"loss {name} dropped"
    return f"weight of loss {name} {old} -> {new}"


def prepare(run: Run, config: RunConfig, command: Command, done: int) -> Record:
    """Make the folder ready for the steps after `done`. Returns the record for `log` and `commit`."""
    before = run.record() if run.exists() else None
    began = before.began_from if before and done else (command.init or "random weights")
    given = {*command.data_keys, *(before.given_on_command_line if before else ())}
    record = Record(
        began_from=began,
        given_on_command_line=sorted(given),
        config=config.model_dump(mode="json"),
        losses=dict(command.losses or {}),
    )
    if before is None:
        commit(run, record, config)
    else:
        for place in (run.path, run / SAMPLES):
            files.remove_drafts(place)
        models.keep_before_training(run, done)
    (run / CHECKPOINTS).mkdir(exist_ok=True)
    return record


def log(run: Run, record: Record, done: int, changes: Mapping[str, Any]) -> None:
    """Add a line to the history, if the run starts here or anything changes after step `done`."""
    if changes or not done:
        beginning = {} if done else record.model_dump(include={"began_from"})
        time = datetime.now(UTC).isoformat(timespec="seconds")
        rows = files.read_rows(run / HISTORY, ["step"])
        files.write_rows(run / HISTORY, [*rows, {"step": done, "time": time, **beginning, **changes}])


def commit(run: Run, record: Record, config: RunConfig) -> None:
    """Store the record and the config.

    This comes after the log: if a command dies in between, the next finds the same changes and logs them again.
    """
    run.write_record(record)
    files.write_text(run / CONFIG, dump(config))


def describe(run: Run) -> list[str]:
    """The run's history for people to read: a line for each command that changed something."""
    lines = []
    for number, row in enumerate(files.read_rows(run / HISTORY, ["step"])):
        parts = [f"{key} {old} -> {new}" for key, (old, new) in row.get("config", {}).items()]
        parts += [describe_loss_change(name, old, new) for name, (old, new) in row.get("losses", {}).items()]
        if (data := row.get("data")) and "began_from" not in row:
            parts.append(f"{data['new']:,} recordings new and {data['gone']:,} gone")
            if data.get("changed_sides"):
                parts.append(f"{data['changed_sides']:,} moved between training and validation")
        if "began_from" in row and number:
            parts.append("started afresh")
        if "from_version" in row:
            parts.append(f"taken over from format version {row['from_version']}, which logged no changes")
        if damaged := row.get("damaged_checkpoints"):
            parts.append(f"went back from the damaged checkpoint of step {max(damaged)}")
        if parts:
            lines.append(f"after step {row['step']}: {'; '.join(parts)}")
    return lines

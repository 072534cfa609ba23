"""What a command does with a run that has no step left."""

from contextlib import closing

from codec.config import differences
from codec.errors import CodecError
from codec.runs.history import describe_loss_change
from codec.training.report.logs import Logs
from codec.training.startup import Setup
from codec.training.validator import Validator, missed_step

_SAME_MODEL_KEYS = (
    *("train.steps", "train.log_every", "train.checkpoint_every", "train.validate_every", "train.keep_"),
    "train.stop_if_worse_by",
    *("data.sources", "data.valid", "data.workers", "data.threads", "mesh."),
)
"""Prefixes of the keys that do not change the steps so far. The data may have moved, so its recordings are compared."""


def revisit(setup: Setup) -> None:
    """Say that no step is left, and export or validate the model if the last command ended before it could."""
    task, run, done = setup.task, setup.run, setup.done
    earlier = setup.earlier or task.config
    changed = differences(earlier, task.config)
    _refuse_changes(setup, changed)
    if not setup.job.leads:
        return
    unapplied = f", so nothing was changed ({', '.join(changed)})" if changed else ""
    setup.display.say(f"The run is already at step {done}{unapplied}. Raise train.steps to go on.")
    if not task.is_exported(setup.state, done, run):
        setup.lock()
        task.export(setup.state, done, run)
    same_clips = not setup.inputs.changes and earlier.data == task.config.data
    if same_clips and missed_step(run, earlier, done) is not None:
        setup.lock()
        setup.job.doing("validating", done, long=True)
        with (
            closing(Logs(run.path, done)) as logs,
            closing(Validator(setup, logs)) as validator,
        ):
            validator.start_missed()
            validator.wait()


def _refuse_changes(setup: Setup, changed: dict[str, tuple]) -> None:
    """A command that asks for another model would otherwise be given the old one."""
    changes = [
        f"{key} {old} -> {new}"
        for key, (old, new) in changed.items()
        if key == "mesh.sync_every" or not key.startswith(_SAME_MODEL_KEYS)
    ]
    changes += [describe_loss_change(name, *weights) for name, weights in setup.loss_changes.items()]
    changes += [
        f"{count:,} recordings {kind.replace('_', ' ')}" for kind, count in setup.inputs.changes.items() if count
    ]
    if changes:
        raise CodecError(
            f"{setup.run} is already at step {setup.done}, so no step is left to take with these changes: "
            f"{'; '.join(changes)}. Choose another --out for a new run, or raise train.steps to go on with them."
        )

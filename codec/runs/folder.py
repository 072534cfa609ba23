"""A run's folder: how it is recognised, and what it says about itself."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from codec import files, outputs
from codec.config import validate
from codec.config.resolve import read_values
from codec.errors import CodecError, LaterVersion
from codec.formats import native

FORMAT, VERSION = "encodec-jax run", 2
RECORD, CONFIG, HISTORY, RECORDINGS = "run.json", "config.yaml", "history.jsonl", "recordings.jsonl"
METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
CHECKPOINTS, MODEL, BEST, KEPT, SAMPLES, TENSORBOARD = "checkpoints", "model", "best", "kept", "samples", "tensorboard"
COMPILED = ".compiled"
_WRITTEN = (CONFIG, MODEL, CHECKPOINTS, METRICS, VALIDATION, RECORD, HISTORY, RECORDINGS, BEST, KEPT, SAMPLES)


class Init(BaseModel):
    """The model that `--init` named."""

    source: str
    preset: str | None = None
    fingerprint: str
    credit: dict[str, str] = {}
    """What its card said of its licence and its origin."""

    def __str__(self) -> str:
        return f"{self.source} (fingerprint {self.fingerprint})"


class Record(BaseModel):
    """The content of `run.json`, which also marks the folder as a run."""

    began_from: Init | Literal["random weights", "unknown"]
    given_on_command_line: list[str] = []
    """Which of the `data` section's `sources` and `valid` came from a flag or an override, and not from a file."""
    config: dict[str, Any]
    """The config of the latest steps. Users may edit `config.yaml`, so changes are measured against this."""
    losses: dict[str, float] = {}
    """The weight of each loss that a program added to the latest steps. Their functions cannot be stored."""


@dataclass(frozen=True)
class Run:
    """A training run's folder, which need not exist yet."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def exists(self) -> bool:
        """Whether the folder holds a run.

        Version 1 had no `run.json`, so such a run is known by two of three things that only a run has: a resolved
        config, checkpoints and a model.
        """
        if self.is_marked():
            return True
        if not (self / CONFIG).is_file():
            return False
        resolved = False
        with suppress(CodecError, KeyError, TypeError):
            values = read_values(self / CONFIG)
            resolved = "plain_outer_blocks" in values["model"] and "keep_checkpoints" in values["train"]
        signs = [resolved, (self / CHECKPOINTS).is_dir(), native.is_folder(self / MODEL)]
        return sum(signs) >= 2

    def is_marked(self) -> bool:
        """Whether it has the `run.json` that marks a run since version 2."""
        return files.read_object(self / RECORD).get("format") == FORMAT

    def record(self) -> Record:
        """The content of `run.json`. For a version 1 run, as much of that as its other files tell."""
        if not self.is_marked():
            config = read_values(self / CONFIG)
            if "lm" not in config and native.is_folder(self / MODEL):
                # Users may have edited config.yaml, but not the model's own config.
                config["model"] = files.read_object(self / MODEL / "config.json").get("model")
            return Record(began_from="unknown", config=config)
        stored = files.read_object(self / RECORD)
        if stored.get("version") != VERSION:
            raise LaterVersion(self / RECORD, stored.get("version"), VERSION)
        return validate(Record, stored, str(self / RECORD))

    def init(self) -> Init | None:
        """The model that the run fine-tunes, if it is known to have begun from one."""
        began = self.record().began_from if self.exists() else None
        return began if isinstance(began, Init) else None

    def write_record(self, record: Record) -> None:
        content = {"format": FORMAT, "version": VERSION, **record.model_dump()}
        if not record.losses:
            del content["losses"]
        files.write_text(self / RECORD, json.dumps(content, indent=2) + "\n")

    def trains_language_model(self) -> bool:
        return "lm" in self.record().config

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order."""
        return steps_in(self / CHECKPOINTS)


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def local_path(out: str) -> Path:
    if "://" in out:
        raise CodecError(
            f"{out} is not a local path. Mount the bucket (with gcsfuse, say) and give a folder in the mount."
        )
    return Path(out).expanduser()


def for_training(out: str) -> Run:
    """The run at `out`, or the place for a new one."""
    run = Run(local_path(out))
    ours = run.exists()
    outputs.check_folder(run.path, "a training run", dict.fromkeys(_WRITTEN, ours))
    if not ours and (outer := containing(run.path)):
        raise CodecError(f"{out} is a part of the run {outer}. Choose another --out.")
    if not ours and (run / "model.safetensors").exists():
        raise CodecError(f"{out} holds a model, which a run in the same folder would hide. Choose another --out.")
    return run


def containing(path: Path) -> Run | None:
    """The run among whose models or checkpoints `path` lies."""
    real = path.resolve()
    for part in (real, *real.parents):
        if part.name in (MODEL, BEST, KEPT, CHECKPOINTS) and Run(part.parent).exists():
            return Run(part.parent)
    return None

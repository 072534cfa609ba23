"""Checkpoints: a pytree's leaves by name, in a few safetensors files from one host, so that any layout can read them.

Each file has a checksum, and reading falls back to the checkpoint before a damaged one.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from more_itertools import constrained_batches

from codec import files
from codec.errors import CodecError, LaterVersion
from codec.runs import checkpoints_1
from codec.runs.folder import steps_in

FORMAT, VERSION = "encodec-jax checkpoint", 2
INDEX = "checkpoint.json"
_PARTS, _PART_BYTES = 16, 1 << 27
"""A part is copied in memory on its way to and from the disk, so a large state has several."""
_MOMENTS_THAT_FREEZE = r"generator_optimizer\..*\.(mu|nu)\.(encoder|quantizer)\."
_VERSION_1_DRAFTS = "*.orbax-checkpoint-tmp*"


def named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Damaged(CodecError):
    """The checkpoint could be read, and its content failed the checks."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def save(self, step: int, state: Any, keep: int) -> None:
        """Returns when the checkpoint is whole. Only then are older ones removed."""
        try:
            self.folder.mkdir(exist_ok=True)
            files.remove_drafts(self.folder)
            for draft in self.folder.glob(_VERSION_1_DRAFTS):
                shutil.rmtree(draft)
            with files.new_folder(self.folder / str(step)) as draft:
                _write(named_leaves(state), draft)
        except (files.WriteError, OSError) as error:
            reason = error.reason if isinstance(error, files.WriteError) else error.strerror
            raise CodecError(
                f"Could not save step {step} in {self.folder}: {reason}. Earlier checkpoints are intact, and the same "
                "command goes on from the newest."
            ) from None
        for old in steps_in(self.folder)[:-keep]:
            # A kill halfway through removing it must not leave something that looks like a checkpoint.
            shutil.rmtree((self.folder / str(old)).rename(files.draft_in(self.folder)))

    def read_newest(
        self, like: Any, warn: Callable[[str], None] = lambda _: None, up_to: int | None = None
    ) -> tuple[int, Any] | None:
        """The newest whole checkpoint's step, and its state in the structure and dtypes of `like`.

        What a checkpoint may lack comes back as zeros: the running norm of a loss that is added on resuming, a
        discriminator that was never used, and the moments of a part that was frozen.
        """
        steps = [step for step in steps_in(self.folder) if up_to is None or step <= up_to]
        for step in reversed(steps):
            try:
                stored = self.read(step)
            except Damaged as damage:
                warn(str(damage))
                continue
            optional: tuple[str, ...] = ("balancer.",)
            if not any(name.startswith("discriminator") for name in stored):
                optional += ("discriminator",)
            leaves = []
            for name, leaf in named_leaves(like).items():
                if name not in stored and (name.startswith(optional) or re.match(_MOMENTS_THAT_FREEZE, name)):
                    stored[name] = np.zeros(leaf.shape, leaf.dtype)
                if name not in stored or np.shape(stored[name]) != leaf.shape:
                    raise CodecError(
                        f"Checkpoint {self.folder / str(step)} does not fit the run's config.yaml: see {name}."
                    )
                leaves.append(np.asarray(stored[name], leaf.dtype))
            return step, jax.tree.unflatten(jax.tree.structure(like), leaves)
        if steps:
            raise Damaged(f"Every checkpoint in {self.folder} is damaged. Start a new run from its model with --init.")
        return None

    def set_aside_after(self, step: int) -> list[int]:
        """Rename the damaged checkpoints after `step`, since those steps will be saved again. Returns their steps."""
        damaged = [number for number in steps_in(self.folder) if number > step]
        for later in damaged:
            shutil.rmtree(aside := self.folder / f"damaged-step-{later}.old", ignore_errors=True)
            (self.folder / str(later)).rename(aside)
        return damaged

    def read(self, step: int) -> dict[str, Any]:
        """The leaves by name."""
        path = self.folder / str(step)
        try:
            return checkpoints_1.read(path) if (path / checkpoints_1.INDEX).exists() else _read(path)
        except LaterVersion:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            raise Damaged(f"The checkpoint {path} is damaged: {Path(error.filename).name} is missing.") from None
        except ValueError as error:
            raise Damaged(f"The checkpoint {path} is damaged: {error}.") from None
        except (OSError, MemoryError) as error:
            trouble = (error.strerror or error) if isinstance(error, OSError) else "out of memory"
            raise CodecError(
                f"Could not read the checkpoint {path}: {trouble}. It may well be whole, so it stays as it is. Run "
                "the command again once that is mended."
            ) from None


def _write(leaves: dict[str, Any], folder: Path) -> None:
    checksums, part_bytes = [], max(_PART_BYTES, sum(leaf.nbytes for leaf in leaves.values()) // _PARTS)
    parts = constrained_batches(leaves, part_bytes, get_len=lambda name: leaves[name].nbytes, strict=False)
    for number, names in enumerate(parts):
        # safetensors ignores strides.
        content = safetensors.numpy.save({name: np.asarray(leaves[name], order="C") for name in names})
        (folder / _part_name(number)).write_bytes(content)
        checksums.append(zlib.crc32(content))
    (folder / INDEX).write_text(json.dumps({"format": FORMAT, "version": VERSION, "checksums": checksums}) + "\n")


def _part_name(number: int) -> str:
    return f"part-{number:02}.safetensors"


def _read(folder: Path) -> dict[str, Any]:
    """Raises ValueError for content that fails the checks."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if (version := index["version"]) == VERSION:
            checksums = list(index["checksums"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{INDEX} cannot be understood") from None
    if version != VERSION:
        raise LaterVersion(folder, version, VERSION)
    leaves = {}
    for number, checksum in enumerate(checksums):
        content = (folder / _part_name(number)).read_bytes()
        if zlib.crc32(content) != checksum:
            raise ValueError(f"the checksum of {_part_name(number)} is wrong")
        leaves |= safetensors.numpy.load(content)
    return leaves

"""Checkpoints: a pytree's leaves by name, written by Orbax from the host, so any layout can read them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from codec.errors import CodecError

VERSION = 1


def named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder.absolute(), keep

    def _open(self) -> Any:
        policy = ocp.training.preservation_policies.LatestN(self._keep)
        return ocp.training.Checkpointer(self.folder, preservation_policy=policy, cleanup_tmp_directories=True)

    def save(self, step: int, state: Any) -> None:
        with self._open() as checkpointer:
            checkpointer.save(step, named_leaves(state), force=True, custom_metadata={"version": VERSION})

    def restore(self, like: Any) -> tuple[int, Any] | None:
        """The newest checkpoint's step, and its state in the structure and dtypes of `like`."""
        steps = steps_in(self.folder)
        if not steps:
            return None
        with self._open() as checkpointer:
            stored = checkpointer.load(steps[-1])
        leaves = [np.asarray(stored[name], leaf.dtype) for name, leaf in named_leaves(like).items()]
        return steps[-1], jax.tree.unflatten(jax.tree.structure(like), leaves)

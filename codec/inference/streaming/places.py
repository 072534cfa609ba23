"""Where a pool keeps its streams' states: one array for each part of the state, with a row for each place."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codec.errors import CodecError
from codec.inference.network import State
from codec.inference.streaming.steps import GROUP


class Places:
    """A step takes a batch of some places' rows. The last batch stays together until another is asked for.

    So while the same streams go on in step, no state is copied, which for a transformer takes as long as the step.
    """

    def __init__(self, size: int) -> None:
        self._size, self._free = size, list(range(size))
        largest = size if size < GROUP else size + -size % GROUP
        powers = [2**power for power in range(size.bit_length() + 1)]
        between = [3 * power for power in powers if power >= GROUP]
        self.batch_sizes = sorted({min(rows, largest) for rows in (*powers, *between)})
        """A batch is filled up to the next of these, since each is a compilation of its own."""
        self._all: State | None = None
        self._batch: State | None = None
        self._in_batch: list[int] = []

    def take(self) -> int:
        return self._free.pop()

    def free(self, place: int) -> None:
        self._free.append(place)

    def batch_size(self, rows: int) -> int:
        return min(size for size in self.batch_sizes if size >= rows)

    def lend(self, places: list[int]) -> State | None:
        """The state of these places as one batch, which the caller may use up, and must replace with `keep`."""
        if places != self._in_batch:
            self._put_back()
            self._batch, self._in_batch = _rows(self._all, self._index(places)), places
        return self._batch

    def keep(self, places: list[int], state: State) -> None:
        if self._all is None:
            self._all = _zeros(state, self._size)
        if places != self._in_batch:
            self._put_back()
        self._batch, self._in_batch = state, places

    def copy_of(self, place: int) -> State:
        """One place's state, as a batch of one row."""
        self._put_back()
        return _rows(self._all, self._index([place]))

    def _put_back(self) -> None:
        if self._in_batch:
            self._all = _with_rows(self._all, self._index(self._in_batch), self._batch)
            self._batch, self._in_batch = None, []

    def _index(self, places: list[int]) -> np.ndarray:
        """The rows that fill a batch up have a place beyond the last, so they are never written."""
        return np.array(places + [self._size] * (self.batch_size(len(places)) - len(places)), np.int32)


@partial(jax.jit, static_argnums=1)
def _zeros(one_row: State, rows: int) -> State:
    for name, own in one_row.items():
        if any(leaf.shape[:1] != (1,) for leaf in jax.tree.leaves(own)):
            raise CodecError(f"This model has no pools: the state of its layer {name} lacks a first axis of rows.")
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(rows, *leaf.shape[1:])), one_row)


@jax.jit
def _rows(state: Any, index: Any) -> State:
    return jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), state)


@partial(jax.jit, donate_argnums=0)
def _with_rows(state: Any, index: Any, rows: Any) -> State:
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new, mode="drop"), state, rows)

"""Pools: independent streams that start and stop at any time, and share their steps.

A step of one frame spends most of its time reading the weights, so a batch of streams costs far less than each alone.
"""

from collections.abc import Hashable, KeysView, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from codec.errors import CodecError
from codec.inference import checks
from codec.inference.streaming.places import Places
from codec.inference.streaming.streams import Stream

LARGEST = 4096


class RefusedChunk(CodecError):
    """A push has taken none of its chunks, because of the one under `key`."""

    key: Hashable


@dataclass
class _Member:
    """An open stream."""

    place: int
    held: np.ndarray
    """[features, steps] of input that no step has taken yet."""
    started: bool = False
    outputs: list[np.ndarray] = field(default_factory=list)


class Pool:
    """Up to `size` streams, each under a key. Each gets what a stream of its own would give it."""

    # Setting an attribute that only a stream has, such as `bandwidth`, is then an error.
    __slots__ = ("_members", "_places", "_stream", "delay", "size", "startup_delay")

    def __init__(self, stream: Stream, size: int) -> None:
        """`stream` lends its programs, and keeps no state of the pool's."""
        if not isinstance(size, int | np.integer) or not 1 <= size <= LARGEST:
            raise CodecError(f"A pool takes the most streams that it is to hold, from 1 to {LARGEST:,}, not {size!r}.")
        self.size, self.delay, self.startup_delay = int(size), stream.delay, stream.startup_delay
        self._stream, self._places = stream, Places(self.size)
        self._members: dict[Hashable, _Member] = {}

    def keys(self) -> KeysView[Hashable]:
        """The keys of the open streams."""
        return dict(self._members).keys()

    def push(self, chunks: Mapping[Any, Any]) -> dict[Any, np.ndarray]:
        """For each key, the output that its chunk completes, which may be none. A new key opens a stream.

        If it raises, no stream has changed, and the error's `key` names the chunk to leave out.
        """
        inputs = self._stream.inputs(self._checked(chunks))
        for key, x in zip(chunks, inputs, strict=True):
            if key not in self._members:
                self._members[key] = _Member(self._places.take(), x.T[:, :0])
            self._members[key].held = np.concatenate([self._members[key].held, x.T], axis=-1)
        self._run([self._members[key] for key in chunks])
        return {key: self._collect(self._members[key]) for key in chunks}

    def close(self, key: Hashable) -> np.ndarray:
        """End a stream and free its place. Returns the rest of its output."""
        if key not in self._members:
            raise CodecError(f"The pool has no open stream {key!r}.")
        member = self._members.pop(key)
        state = self._places.copy_of(member.place) if member.started else None
        self._places.free(member.place)
        member.outputs += [output[0] for output in self._stream.rest(state, member.held[None])]
        return self._collect(member)

    def warm_up(self) -> None:
        """Compile now what any later call will need, so that none of them waits for it. It changes no stream."""
        stream, scratch = self._stream, Pool(self._stream, self.size)
        stream.warm_up()
        scratch.push(dict.fromkeys(range(self.size), stream.zeros(stream.startup_frames)))
        for rows in self._places.batch_sizes[::-1]:
            scratch.push(dict.fromkeys(range(rows), stream.zeros(1)))
        scratch.close(0)

    def _checked(self, chunks: Mapping[Any, Any]) -> list[np.ndarray]:
        """Each chunk as [steps, features]."""
        if not isinstance(chunks, Mapping):
            raise CodecError(f'A pool takes a dict of chunks, such as {{"anna": chunk}}, not {type(chunks).__name__}.')
        checked, open_streams = [], len(self._members)
        for key, chunk in chunks.items():
            try:
                if (array := checks.array(chunk, "chunk")).ndim != 2:
                    found = list(array.shape) if array.ndim else type(chunk).__name__
                    raise CodecError(f"A chunk in a pool is {self._stream.axes}, with no batch axis, not {found}.")
                rows = self._stream.checked(array, is_first=key not in self._members)
                if (open_streams := open_streams + (key not in self._members)) > self.size:
                    raise CodecError(f"The pool is full, with {self.size} streams. Close one, or make a larger pool.")
            except CodecError as error:
                refused = RefusedChunk(f"Stream {key!r}: {error} This push has changed no stream.")
                refused.key = key
                raise refused from None
            checked.append(rows[0])
        return checked

    def _run(self, members: list[_Member]) -> None:
        """Take all whole frames: one of every stream together, or several of one stream if those are more."""
        stream = self._stream
        for member in members:
            if not member.started and self._frames(member) >= stream.startup_frames:
                self._step([member], stream.startup_frames)
        while ready := [member for member in members if member.started and self._frames(member)]:
            longest = max(ready, key=self._frames)
            frames = stream.frames_to_take(self._frames(longest), started=True)
            if frames > len(ready):
                self._step([longest], frames)
            else:
                self._step(sorted(ready, key=lambda member: member.place), 1)

    def _step(self, members: list[_Member], frames: int) -> None:
        steps, places = frames * self._stream.frame, [member.place for member in members]
        chunk = np.zeros((self._places.batch_size(len(members)), len(members[0].held), steps), np.float32)
        chunk[: len(members)] = [member.held[:, :steps] for member in members]
        state, output = self._stream.advance(self._places.lend(places) if members[0].started else None, chunk)
        self._places.keep(places, state)
        for member, row in zip(members, np.asarray(output), strict=False):
            member.held, member.started = member.held[:, steps:], True
            member.outputs.append(row)

    def _frames(self, member: _Member) -> int:
        return member.held.shape[-1] // self._stream.frame

    def _collect(self, member: _Member) -> np.ndarray:
        outputs, member.outputs, member.held = member.outputs, [], member.held.copy()
        return np.concatenate([self._stream.no_output, *outputs], axis=-1)

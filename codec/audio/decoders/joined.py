"""Files that follow each other in one file, read as one recording at the rate and channel count of the first."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import pairwise

import numpy as np

from codec.audio.decoders.blocks import between, converted
from codec.audio.decoders.channels import remix
from codec.audio.decoders.content import Content
from codec.audio.decoders.interface import BLOCK, Decoder, check_rate
from codec.errors import CodecError


class JoinedDecoder:
    def __init__(
        self, content: Content, starts: list[int], open_part: Callable[[Content], AbstractContextManager[Decoder]]
    ) -> None:
        """`starts` are the offsets of the files after the first."""
        self._open_part = open_part
        self._parts: list[tuple[Content, int]] = []
        for begin, end in pairwise([0, *starts, content.size]):
            try:
                with open_part(part := content.part(begin, end)) as decoder:
                    check_rate(decoder.sample_rate, content.name)
                    if not self._parts:
                        self.sample_rate, self.channels = decoder.sample_rate, decoder.channels
                    self._parts.append((part, decoder.frames * self.sample_rate // decoder.sample_rate))
            except CodecError:
                content.problems.append("holds a stream that cannot be decoded")
        if not self._parts:
            raise CodecError(f"{content.name} is damaged: no part of it can be decoded.")
        self.frames = self.declared_frames = sum(length for _, length in self._parts)

    def blocks(self, start: int = 0, size: int = BLOCK) -> Iterator[np.ndarray]:
        channels = min(2, self.channels)
        for part, length in self._parts:
            if start < length:
                with self._open_part(part) as decoder:
                    if decoder.sample_rate == self.sample_rate:
                        yield from (remix(block, channels) for block in decoder.blocks(start, size))
                    else:
                        blocks = converted(decoder.blocks(), decoder.sample_rate, self.sample_rate, channels, part.name)
                        yield from between(blocks, start, length)
            start = max(0, start - length)

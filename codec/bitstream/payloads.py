"""What follows an `.ecdc` header: each segment's scale, then its codes, packed plainly or entropy coded."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from codec import optional
from codec.audio.reading import cut
from codec.bitstream.encoded import Encoded, Segment, segment_frames, split_codes
from codec.bitstream.entropy import Coder
from codec.bitstream.language import LanguageModel
from codec.config import ModelConfig
from codec.errors import CodecError

BLOCK_FRAMES = 4096
"""Part of the entropy-coded format. A multiple of 8, so that plain blocks end on bytes."""
_SCALE, _SIZE = struct.Struct("!f"), struct.Struct("!I")


class Plain:
    """Codes frame by frame, least significant bit first. A segment is padded to a byte."""

    def __init__(self, file: IO[bytes], config: ModelConfig, codebooks: int) -> None:
        self.file, self._config, self._codebooks = file, config, codebooks

    def begin(self, scale: np.float32 | None) -> None:
        """Start writing a segment."""
        if scale is not None:
            self.file.write(_SCALE.pack(scale))

    def write(self, codes: np.ndarray) -> None:
        """[frames, codebooks]. All blocks but a segment's last have `BLOCK_FRAMES`."""
        bits = codes.reshape(-1, 1) >> np.arange(self._config.bits) & 1
        self.file.write(np.packbits(bits.astype(np.uint8).ravel(), bitorder="little").tobytes())

    def segments(self, length: int, name: str) -> Iterator[Segment]:
        for frames in segment_frames(self._config, length):
            scale = None
            if self._config.loudness_scale:
                scale = np.float32(*_SCALE.unpack(self._read(_SCALE.size, name)))
                if not 0 <= scale < 1e12:
                    raise CodecError(f"{name} is damaged: it has a loudness scale of {scale}.")
            sizes = (min(BLOCK_FRAMES, frames - start) for start in range(0, frames, BLOCK_FRAMES))
            yield Segment(scale, self._blocks(sizes, name))

    def _blocks(self, sizes: Iterator[int], name: str) -> Iterator[np.ndarray]:
        bits = self._config.bits
        for frames in sizes:
            count = frames * self._codebooks * bits
            flat = np.unpackbits(np.frombuffer(self._read(-(-count // 8), name), np.uint8), None, count, "little")
            codes = (flat.reshape(-1, self._codebooks, bits) @ (1 << np.arange(bits))).astype(np.int32)
            if codes.max() >= self._config.codebook_size:
                raise CodecError(f"{name} is damaged: it has the code {codes.max()}, which is outside the codebook.")
            yield codes

    def _read(self, size: int, name: str) -> bytes:
        if len(data := self.file.read(size)) < size:
            raise CodecError(f"{name} is damaged: its codes end before its audio does.")
        return data


class EntropyCoded(Plain):
    """Each block is its size in bytes, then the range coder's words. A segment does not see the one before."""

    def __init__(self, file: IO[bytes], config: ModelConfig, codebooks: int, model: LanguageModel) -> None:
        super().__init__(file, config, codebooks)
        optional.constriction()  # Its absence must not be taken for damage later.
        self._new_coder = lambda: Coder(model, codebooks)
        self.checksum = 0
        """The CRC-32 of the codes written or read so far."""

    def begin(self, scale: np.float32 | None) -> None:
        super().begin(scale)
        self._coder = self._new_coder()

    def write(self, codes: np.ndarray) -> None:
        data = self._coder.encode(self._summed(codes))
        self.file.write(_SIZE.pack(len(data)) + data)

    def _blocks(self, sizes: Iterator[int], name: str) -> Iterator[np.ndarray]:
        coder = self._new_coder()
        for frames in sizes:
            (size,) = _SIZE.unpack(self._read(_SIZE.size, name))
            try:
                # No code takes more than 24 bits.
                codes = coder.decode(self._read(min(size, 4 * frames * self._codebooks + 8), name), frames)
            except ValueError:
                raise CodecError(f"{name} is damaged: its codes cannot be decoded.") from None
            yield self._summed(codes)

    def _summed(self, codes: np.ndarray) -> np.ndarray:
        self.checksum = zlib.crc32(np.ascontiguousarray(codes, "<u2").data, self.checksum)
        return codes


def write(segments: Iterable[Segment], *payloads: Plain) -> None:
    for scale, blocks in segments:
        for payload in payloads:
            payload.begin(scale)
        for codes in cut(blocks, BLOCK_FRAMES, BLOCK_FRAMES):
            for payload in payloads:
                payload.write(codes)


def coded_size(config: ModelConfig, encoded: Encoded, model: LanguageModel) -> int:
    """Bytes of one recording's payload, entropy coded or plain, whichever is smaller."""
    codebooks, pieces = len(encoded.codes), split_codes(config, encoded)
    scales = [None] * len(pieces) if encoded.scales is None else encoded.scales
    payload = EntropyCoded(io.BytesIO(), config, codebooks, model)
    write((Segment(scale, [codes]) for scale, codes in zip(scales, pieces, strict=True)), payload)
    return min(payload.file.tell(), plain_size(config, encoded.length, codebooks))


def plain_size(config: ModelConfig, length: int, codebooks: int) -> int:
    """The bytes of a plain payload. It does not loop over segments, since a damaged `length` may be absurd."""
    size, stride = config.segment_length or length, config.segment_stride or length

    def one(samples: int) -> int:
        return _SCALE.size * config.loudness_scale + -(-config.frames(samples) * codebooks * config.bits // 8)

    whole = max(0, (length - size) // stride + 1)
    return whole * one(size) + sum(one(length - start) for start in range(whole * stride, length, stride))

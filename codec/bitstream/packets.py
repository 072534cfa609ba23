"""The packet format, version 2: codes to bytes, and back from bytes that may be damaged.

docs/reference/formats.md defines it.

A frame at 1.5 kbps is three or four bytes, so a packet adds only a counter and a check. All else is in a description,
which comes before a few of the packets. The check also covers what the latest description said, and the packet's whole
number, so a packet that is taken for one of another stream, size or time fails it.
"""

import binascii
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from codec.config import ModelConfig
from codec.errors import CodecError, LaterVersion
from codec.identity import Fingerprint

VERSION = 2
_CODEBOOK_DIGITS = {1: 8, 2: 4}
"""In each version, so many of the eight digits that name a model are its codebooks'. The rest are its weights'."""
NUMBERS = 1 << 32
"""Packets are numbered modulo this."""
COUNTERS = 1 << 7
"""A packet holds its number modulo this, so its first byte is never a description's."""
REPEATS = 3
"""So many packets in a row have a description after a start or a change, in case some are lost."""
_MARK = 0xEC
_FIELDS = struct.Struct("!BB4sHIBBH")
DESCRIPTION_BYTES = _FIELDS.size + 4
_COUNTER_AND_CHECK_BYTES = 3
_MAX_FRAMES, _MAX_SAMPLES = 255, 65534


class Description(NamedTuple):
    """Everything about a packet but its codes."""

    model: Fingerprint
    """The first digits of the fingerprint of the sender's model."""
    stream: int
    """Drawn at random for each recording."""
    number: int
    codebooks: int
    frames: int
    """The frames in each of the stream's packets but the last."""
    last_samples: int | None = None
    """The samples that this packet holds, if it is the stream's last."""

    def fields(self) -> bytes:
        end = 0 if self.last_samples is None else self.last_samples + 1
        version, model = VERSION if self.model.weights else 1, bytes.fromhex("".join(self.model))
        return _FIELDS.pack(_MARK, version, model, self.stream, self.number, self.codebooks - 1, self.frames, end)


class Packet(NamedTuple):
    description: Description
    codes: np.ndarray
    """[codebooks, frames]."""


def distance(number: int, origin: int, modulus: int = NUMBERS) -> int:
    """How many packets `number` lies after `origin`, the short way round. It is negative for an earlier one."""
    return (number - origin + modulus // 2) % modulus - modulus // 2


def most_frames(config: ModelConfig) -> int:
    """The most frames that a packet can hold."""
    return min(_MAX_FRAMES, _MAX_SAMPLES // config.hop)


def kbps(config: ModelConfig, codebooks: int, frames: int) -> float:
    """The rate of a steady stream, with all that the format adds."""
    packet = _COUNTER_AND_CHECK_BYTES + -(-frames * codebooks * config.bits // 8)
    return (packet + DESCRIPTION_BYTES / _description_interval(config, frames)) * config.frame_rate / frames * 8 / 1000


def starts_with_description(data: bytes) -> bool:
    """Of any model and version, as every stream does."""
    fields, check = data[: _FIELDS.size], data[_FIELDS.size : DESCRIPTION_BYTES]
    return data[:1] == bytes([_MARK]) and zlib.crc32(fields).to_bytes(4) == check


def _description_interval(config: ModelConfig, frames: int) -> int:
    """The packets in a second, and at least one."""
    return max(1, config.sample_rate // (frames * config.hop))


def _check(description: Description, body: bytes) -> bytes:
    return binascii.crc_hqx(description.fields() + body, 0xFFFF).to_bytes(2)


class Writer:
    """Makes the packets of one recording."""

    def __init__(self, config: ModelConfig, model: Fingerprint, frames: int) -> None:
        if not isinstance(frames, int | np.integer) or not 1 <= frames <= most_frames(config):
            raise CodecError(f"A packet of this model holds 1 to {most_frames(config)} frames, not {frames!r}.")
        self._config = config
        digits = _CODEBOOK_DIGITS[VERSION]
        name = Fingerprint(model.codebooks[:digits], model.weights[: 8 - digits])
        self._next = Description(name, secrets.randbits(16), number=0, codebooks=0, frames=int(frames))
        self._repeats_left = 0

    def packet(self, codes: np.ndarray, last_samples: int | None = None) -> bytes:
        """The next packet, of [codebooks, frames] codes. Only the last may have fewer frames, or none."""
        if len(codes) != self._next.codebooks:
            self._repeats_left = REPEATS
        description = self._next._replace(codebooks=len(codes), last_samples=last_samples)
        self._next = description._replace(number=(description.number + 1) % NUMBERS)
        bits = codes.T.reshape(-1, 1) >> np.arange(self._config.bits) & 1
        payload = np.packbits(bits.astype(np.uint8).ravel(), bitorder="little").tobytes()
        body = bytes([description.number % COUNTERS]) + payload
        packet = body + _check(description, body)

        is_due = description.number % _description_interval(self._config, description.frames) == 0
        if is_due or self._repeats_left or last_samples is not None:
            self._repeats_left = max(0, self._repeats_left - 1)
            fields = description.fields()
            return fields + zlib.crc32(fields).to_bytes(4) + packet
        return packet


class _Incomplete(Exception):
    """More bytes must arrive before it is known whether a packet starts here."""


class Reader:
    """Finds the sound packets in bytes that are cut anywhere. It keeps at most one packet's bytes."""

    def __init__(self, config: ModelConfig, check_model: Callable[[Fingerprint], object]) -> None:
        """`check_model` is given the model that each description names, and raises if that one cannot be decoded."""
        self._config, self._check_model = config, check_model
        self._bytes = bytearray()
        self.latest: Description | None = None
        """What packets without a description are read by. The caller sets it, as it knows which packets are stale."""
        self.skipped_bytes = 0

    def read(self, data: bytes, ended: bool = False) -> Iterator[Packet]:
        """The packets that `data` completes. With `ended`, no more bytes will come."""
        self._bytes += data
        while self._bytes:
            try:
                found = self._first_packet()
            except _Incomplete:
                if not ended:
                    return
                found = None
            if found is None:
                del self._bytes[0]
                self.skipped_bytes += 1
            else:
                packet, size = found
                del self._bytes[:size]
                yield packet

    def discard(self) -> None:
        """Skip the bytes that are not yet read, so that a caller who goes on after an error does not meet it again."""
        self.skipped_bytes += len(self._bytes)
        self._bytes.clear()

    def _first_packet(self) -> tuple[Packet, int] | None:
        """The packet at the start of the bytes and its size, if there is one."""
        if self._bytes[0] == _MARK:
            description, start = self._description(), DESCRIPTION_BYTES
        elif self._bytes[0] < COUNTERS and self.latest is not None:
            number = (self.latest.number + distance(self._bytes[0], self.latest.number, COUNTERS)) % NUMBERS
            description, start = self.latest._replace(number=number, last_samples=None), 0
        else:
            return None
        if description is None:
            return None
        config, samples = self._config, description.last_samples
        frames = description.frames if samples is None else config.frames(samples)
        count = frames * description.codebooks * config.bits
        size = start + _COUNTER_AND_CHECK_BYTES + -(-count // 8)
        packet = self._first_bytes(size)[start:]
        if packet[-2:] != _check(description, packet[:-2]):
            return None
        bits = np.unpackbits(np.frombuffer(packet[1:-2], np.uint8), count=count, bitorder="little")
        codes = bits.reshape(frames, description.codebooks, config.bits) @ (1 << np.arange(config.bits))
        if (codes >= config.codebook_size).any():
            return None
        return Packet(description, codes.T.astype(np.int32)), size

    def _description(self) -> Description | None:
        given, config = self._first_bytes(DESCRIPTION_BYTES), self._config
        if not starts_with_description(given):
            return None
        _, version, name, stream, number, codebooks, frames, end = _FIELDS.unpack(given[:-4])
        if version not in _CODEBOOK_DIGITS:
            raise LaterVersion("The stream", version, VERSION)
        digits = _CODEBOOK_DIGITS[version]
        model = Fingerprint(name.hex()[:digits], name.hex()[digits:])
        self._check_model(model)
        if codebooks >= config.codebooks or not 1 <= frames <= most_frames(config) or end - 1 > frames * config.hop:
            return None
        return Description(model, stream, number, codebooks + 1, frames, end - 1 if end else None)

    def _first_bytes(self, size: int) -> bytes:
        if len(self._bytes) < size:
            raise _Incomplete
        return bytes(self._bytes[:size])

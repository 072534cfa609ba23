"""Meta's `.ecdc` files, with a checksum and a fingerprint in header keys that Meta's reader ignores."""

import json
import os
import shutil
import struct
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from codec.coding import identity, recordings
from codec.coding.encoded import segment_frames
from codec.coding.recordings import Counted, Segment
from codec.config import ModelConfig
from codec.errors import CodecError, CodecWarning

if TYPE_CHECKING:
    from codec.coding.model import Model

VERSION = 1
"""Of our keys. The container's own version byte stays 0."""
MAX_HEADER_BYTES = 1 << 16
MAX_SAMPLES = 1 << 40
_START = struct.Struct("!4sBI")
_SCALE = struct.Struct("!f")
_THEIRS = {"m": str, "al": int, "nc": int, "lm": bool}
_OURS = {"jax": int, "rate": int, "bytes": int, "books": str, "weights": str, "crc": int}
_FRAMES_AT_ONCE = 4096
"""A multiple of 8, so that blocks of codes end on bytes."""


def write(model: "Model", blocks: Iterable[np.ndarray], codebooks: int, file: IO[bytes]) -> None:
    """Encode [samples, channels] blocks. The header needs their length and checksum, so the payload waits on disk."""
    config, counted = model.config, Counted(blocks)
    with tempfile.SpooledTemporaryFile(1 << 20) as payload:
        for data in pack(recordings.encode(model._engine, counted, codebooks), config.bits):
            payload.write(data)
        header = {"m": model.name, "al": counted.length, "nc": codebooks, "lm": False}
        header["fr"] = next(segment_frames(config, counted.length))  # encodec-pytorch's reader needs it.
        header |= {
            "jax": VERSION,
            "rate": config.sample_rate,
            "bytes": payload.tell(),
            "books": model._fingerprint.codebooks,
            "weights": model._fingerprint.weights,
        }
        payload.seek(0)
        text = json.dumps(header | {"crc": _checksum(header, payload)}, separators=(",", ":")).encode()
        file.write(_START.pack(b"ECDC", 0, len(text)) + text)
        payload.seek(0)
        shutil.copyfileobj(payload, file)


def pack(segments: Iterable[Segment], bits: int) -> Iterator[bytes]:
    """Each segment is its scale, then its codes frame by frame, least significant bit first, padded to a byte."""
    for scale, blocks in segments:
        if scale is not None:
            yield _SCALE.pack(scale)
        left = np.zeros(0, np.uint8)
        for codes in blocks:
            left = np.concatenate([left, (codes.reshape(-1, 1) >> np.arange(bits) & 1).astype(np.uint8).ravel()])
            whole = len(left) // 8 * 8
            yield np.packbits(left[:whole], bitorder="little").tobytes()
            left = left[whole:]
        yield np.packbits(left, bitorder="little").tobytes()


class Reader:
    """A seekable file, checked as far as that is possible without a model."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file, name
        self.header = self._read_header()
        self._start = file.tell()
        self.payload_bytes = file.seek(0, os.SEEK_END) - self._start
        self.checked = "crc" in self.header
        if self.checked:
            self._check_size(self.header["bytes"], "")
            file.seek(self._start)
            if _checksum(self.header, file) != self.header["crc"]:
                raise CodecError(f"{name} is damaged: its checksum does not match.")

    def decode(self, model: "Model") -> Iterator[np.ndarray]:
        """[samples, channels] blocks. Everything is checked before the first."""
        self._check_model(model)
        return recordings.decode(model._engine, self.segments(model.config), self.header["al"])

    def segments(self, config: ModelConfig) -> Iterator[Segment]:
        self._file.seek(self._start)
        for frames in segment_frames(config, self.header["al"]):
            scale = np.float32(*_SCALE.unpack(self._file.read(_SCALE.size))) if config.loudness_scale else None
            if scale is not None and not 0 <= scale < 1e12:
                raise CodecError(f"{self.name} is damaged: it has a loudness scale of {scale}.")
            yield Segment(scale, self._codes(frames, config.bits))

    def _codes(self, frames: int, bits: int) -> Iterator[np.ndarray]:
        for start in range(0, frames, _FRAMES_AT_ONCE):
            count = min(_FRAMES_AT_ONCE, frames - start) * self.header["nc"] * bits
            flat = np.unpackbits(
                np.frombuffer(self._file.read(-(-count // 8)), np.uint8), count=count, bitorder="little"
            )
            yield (flat.reshape(-1, self.header["nc"], bits) @ (1 << np.arange(bits))).astype(np.int32)

    def _read_header(self) -> dict[str, Any]:
        name, start = self.name, self._file.read(_START.size)
        if not start or not b"ECDC".startswith(start[:4]):
            raise CodecError(f"{name} is not an .ecdc file." if start else f"{name} is empty.")
        _, version, size = _START.unpack(start.ljust(_START.size, b"\0"))
        if version != 0:
            raise CodecError(f"{name} is damaged, or of the unknown .ecdc version {version}.")
        if size > MAX_HEADER_BYTES:
            raise CodecError(
                f"{name} is damaged: it claims a header of {size} bytes, and the limit is {MAX_HEADER_BYTES}."
            )
        if len(start) < _START.size or len(text := self._file.read(size)) < size:
            raise CodecError(f"{name} is cut short, inside its header.")
        try:
            header = json.loads(text)
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict):
            raise CodecError(f"{name} is damaged: its header is not a JSON object.")
        if header.get("jax", VERSION) != VERSION:
            raise CodecError(
                f"{name} has format version {header['jax']}; this release reads {VERSION}. Upgrade encodec-jax."
            )
        # One of our keys demands all, so that damage to a key's name cannot switch the checks off.
        for key, kind in (_THEIRS | (_OURS if header.keys() & _OURS else {})).items():
            if type(header.get(key)) is not kind:
                raise CodecError(f"{name} is damaged: its header has no valid {key!r}.")
        if not (0 < header["al"] <= MAX_SAMPLES and 0 < header["nc"] <= 256):
            raise CodecError(f"{name} is damaged: it claims {header['al']} samples in {header['nc']} codebooks.")
        return header

    def _check_size(self, expected: int, doubt: str) -> None:
        if self.payload_bytes != expected:
            state = "is cut short" if self.payload_bytes < expected else "has bytes after its end"
            raise CodecError(f"{self.name} {state}{doubt}: it has {self.payload_bytes} bytes of codes, not {expected}.")

    def _check_model(self, model: "Model") -> None:
        header, config = self.header, model.config
        if header["lm"]:
            raise CodecError(
                f"{self.name} was entropy coded with Meta's float language model, which decodes reliably only on the "
                "software and hardware that wrote it. Decompress it there with `encodec`, and compress it without --lm."
            )
        if self.checked:
            wrong = header["books"] != model._fingerprint.codebooks
        else:
            wrong = header["m"] in identity.META_NAMES and header["m"] != identity.meta_name(config)
        if (
            wrong
            or header["nc"] > config.codebooks
            or header.get("fr") not in (None, next(segment_frames(config, header["al"])))
        ):
            made = f"{header['m']}, with codebooks {header['books']}" if self.checked else header["m"]
            raise CodecError(f"{self.name} was made with another model ({made}). Give that one with -m.")
        self._check_size(_payload_bytes(config, header["al"], header["nc"]), ", or was made with another model")
        if self.checked and header["weights"] != model._fingerprint.weights:
            warnings.warn(
                f"{self.name} was made with these codebooks but other weights, as after fine-tuning.",
                CodecWarning,
                stacklevel=2,
            )


def _payload_bytes(config: ModelConfig, length: int, codebooks: int) -> int:
    """Without a loop over segments, since `length` may be absurd."""
    size, stride = config.segment_length or length, config.segment_stride or length

    def one(samples: int) -> int:
        return _SCALE.size * config.loudness_scale + -(-config.frames(samples) * codebooks * config.bits // 8)

    whole = max(0, (length - size) // stride + 1)
    return whole * one(size) + sum(one(length - start) for start in range(whole * stride, length, stride))


def _checksum(header: dict[str, Any], payload: IO[bytes]) -> int:
    crc = zlib.crc32(json.dumps({key: value for key, value in header.items() if key != "crc"}, sort_keys=True).encode())
    while data := payload.read(1 << 20):
        crc = zlib.crc32(data, crc)
    return crc

"""Meta's `.ecdc` files, with a checksum and a fingerprint in header keys that Meta's reader ignores."""

import json
import os
import re
import shutil
import struct
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Protocol

import numpy as np

from codec import identity
from codec.audio.reading import Counted
from codec.bitstream import payloads
from codec.bitstream.encoded import Segment, segment_frames
from codec.bitstream.entropy import SCHEME
from codec.bitstream.language import LanguageModels
from codec.config import ModelConfig
from codec.errors import CodecError, CodecWarning, LaterVersion
from codec.files import Draft

VERSION = 1
"""Version of the header keys that this package adds."""
MAX_HEADER_BYTES = 1 << 16
MAX_SAMPLES = 1 << 40
_START = struct.Struct("!4sBI")
_PLAIN, _ENTROPY_CODED = 0, 128
"""The container's version byte. The PyTorch tools refuse all but 0."""
_THEIRS = {"m": str, "al": int, "nc": int, "lm": bool}
_OURS = {"jax": int, "rate": int, "bytes": int, "books": str, "weights": str, "crc": int}
_CODED = {"scheme": str, "model": str, "codes": int}


class Codec(Protocol):
    """What reading and writing a file needs of a model."""

    config: ModelConfig
    name: str
    language_models: LanguageModels

    @property
    def fingerprint(self) -> identity.Fingerprint: ...

    def encode_blocks(self, blocks: Iterable[np.ndarray], codebooks: int) -> Iterator[Segment]: ...

    def decode_segments(self, segments: Iterable[Segment], length: int) -> Iterator[np.ndarray]: ...


def write(
    model: Codec, blocks: Iterable[np.ndarray], codebooks: int, file: IO[bytes] | Draft, lm: bool = False
) -> None:
    """Encode [samples, channels] blocks. The header needs their length and checksum, so the payload waits on disk."""
    config, counted = model.config, Counted(blocks)
    language = model.language_models.for_codebooks(model.fingerprint.codebooks) if lm else None
    with (
        tempfile.SpooledTemporaryFile(1 << 20) as packed,
        tempfile.SpooledTemporaryFile(1 << 20) as ranged,
        ThreadPoolExecutor(1) as beside,
    ):
        # The weights are hashed while the encoder's programs load, which keeps only one core busy.
        fingerprint = beside.submit(lambda: model.fingerprint)
        plain = payloads.Plain(packed, config, codebooks)
        coded = [payloads.EntropyCoded(ranged, config, codebooks, language)] if language else []
        payloads.write(model.encode_blocks(counted, codebooks), plain, *coded)
        books, weights = fingerprint.result()
        header = {"m": model.name, "al": counted.length, "nc": codebooks, "lm": False}
        header["fr"] = next(segment_frames(config, counted.length))  # encodec-pytorch's reader needs it.
        header |= {"jax": VERSION, "rate": config.sample_rate, "bytes": 0, "books": books, "weights": weights}
        versions = [(_start(_PLAIN, header, packed), packed)]
        if language:
            header |= {"lm": True, "scheme": SCHEME, "model": language.fingerprint, "codes": coded[0].checksum}
            versions.append((_start(_ENTROPY_CODED, header, ranged), ranged))
        start, payload = min(versions, key=lambda version: len(version[0]) + version[1].tell())
        file.write(start)
        payload.seek(0)
        shutil.copyfileobj(payload, file)


def _start(version: int, header: dict[str, Any], payload: IO[bytes]) -> bytes:
    """All that comes before the payload."""
    header = header | {"bytes": payload.tell()}
    payload.seek(0)
    text = json.dumps(header | {"crc": _checksum(header, payload)}, separators=(",", ":")).encode()
    return _START.pack(b"ECDC", version, len(text)) + text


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

    @property
    def fingerprint(self) -> identity.Fingerprint | None:
        """The fingerprint of the model that wrote the file. Other tools' files have none."""
        return identity.Fingerprint(self.header["books"], self.header["weights"]) if self.checked else None

    def decode(self, model: Codec) -> Iterator[np.ndarray]:
        """[samples, channels] blocks. They count only if no error follows the last."""
        return model.decode_segments(self.segments(model), self.header["al"])

    def segments(self, model: Codec) -> Iterator[Segment]:
        """Everything is checked before the first, but for the checksum of entropy-coded codes."""
        header, config = self.header, model.config
        self._check_model(model)
        self._file.seek(self._start)
        if not header["lm"]:
            return payloads.Plain(self._file, config, header["nc"]).segments(header["al"], self.name)
        language = model.language_models.named(header["model"])
        if language is None or language.books != header["books"] or language.codebooks < header["nc"]:
            raise CodecError(
                f"{self.name} needs the language model {header['model']}, which this model lacks. "
                "Use the model folder that compressed it, with its lm*.safetensors files, or the whole run. If they "
                "were deleted, repeating the `codec train-lm` command restores them from its checkpoint."
            )
        return self._verified(payloads.EntropyCoded(self._file, config, header["nc"], language))

    def _verified(self, payload: payloads.EntropyCoded) -> Iterator[Segment]:
        yield from payload.segments(self.header["al"], self.name)
        if payload.checksum != self.header["codes"]:
            raise CodecError(f"{self.name} decodes to other codes than were compressed: their checksum does not match.")

    def _read_header(self) -> dict[str, Any]:
        name, start = self.name, self._file.read(_START.size)
        if start.startswith(b"\x93NUMPY"):
            raise CodecError(
                f"{name} is not an .ecdc file but a NumPy array, as tokens and some other tools' codes are. Decode "
                "tokens with `codec detokenize`, and other codes with the tool that wrote them."
            )
        if not start or not b"ECDC".startswith(start[:4]):
            raise CodecError(f"{name} is not an .ecdc file." if start else f"{name} is empty.")
        _, version, size = _START.unpack(start.ljust(_START.size, b"\0"))
        if version not in (_PLAIN, _ENTROPY_CODED):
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
            raise LaterVersion(name, header["jax"], VERSION)
        # One of our keys demands all, so that damage to a key's name cannot switch the checks off.
        coded = version == _ENTROPY_CODED
        for key, kind in (_THEIRS | (_OURS | _CODED if coded else _OURS if header.keys() & _OURS else {})).items():
            if type(header.get(key)) is not kind:
                raise CodecError(f"{name} is damaged: its header has no valid {key!r}.")
        if coded and not re.fullmatch("[0-9a-f]{16}", header["model"]):
            raise CodecError(f"{name} is damaged: its header has no valid 'model'.")
        if not (0 < header["al"] <= MAX_SAMPLES and 0 < header["nc"] <= 256):
            raise CodecError(f"{name} is damaged: it claims {header['al']} samples in {header['nc']} codebooks.")
        if "crc" in header and header["lm"] != coded:
            raise CodecError(f"{name} is damaged: its version byte contradicts its header.")
        return header

    def _check_size(self, expected: int, doubt: str) -> None:
        if self.payload_bytes != expected:
            state = "is cut short" if self.payload_bytes < expected else "has bytes after its end"
            raise CodecError(f"{self.name} {state}{doubt}: it has {self.payload_bytes} bytes of codes, not {expected}.")

    def _check_model(self, model: Codec) -> None:
        header, config = self.header, model.config
        if header["lm"] and not self.checked:
            raise CodecError(
                f"{self.name} was entropy coded with Meta's float language model, which decodes reliably only on the "
                "software and hardware that wrote it. Decompress it there with `encodec`, and compress it without --lm."
            )
        if header["lm"] and header["scheme"] != SCHEME:
            raise CodecError(f"{self.name} has the entropy coding {header['scheme']!r}. Upgrade encodec-jax.")
        if self.checked:
            wrong = header["books"] != model.fingerprint.codebooks
        else:
            wrong = header["m"] in identity.META_NAMES and header["m"] != identity.meta_name(config)
        if (
            wrong
            or header["nc"] > config.codebooks
            or header.get("fr") not in (None, next(segment_frames(config, header["al"])))
        ):
            made = f"{header['m']}, with codebooks {header['books']}" if self.checked else header["m"]
            raise CodecError(f"{self.name} was made with another model ({made}). Give that one with -m.")
        if not header["lm"]:
            expected = payloads.plain_size(config, header["al"], header["nc"])
            self._check_size(expected, ", or was made with another model")
        if self.checked and header["weights"] != model.fingerprint.weights and not config.decoder:
            warnings.warn(
                f"{self.name} was made with these codebooks but other weights, as after fine-tuning.",
                CodecWarning,
                stacklevel=2,
            )


def _checksum(header: dict[str, Any], payload: IO[bytes]) -> int:
    crc = zlib.crc32(json.dumps({key: value for key, value in header.items() if key != "crc"}, sort_keys=True).encode())
    while data := payload.read(1 << 20):
        crc = zlib.crc32(data, crc)
    return crc

"""Trained language models, and their files in a model's folder."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from codec import files
from codec.bitstream import predictor
from codec.config import validate
from codec.config.language import LanguageConfig
from codec.errors import CodecError, LaterVersion
from codec.nn.kernels import platforms

FORMAT, VERSION = "encodec-jax language model", 1
NEWEST = "lm.safetensors"


@dataclass(frozen=True, eq=False)
class LanguageModel:
    config: LanguageConfig
    books: str
    """The fingerprint of the codebooks whose codes it predicts."""
    weights: Mapping[str, np.ndarray]
    """The int16 weights, with the names and shapes that `predictor.shapes` lists."""

    @property
    def codebooks(self) -> int:
        return len(self.weights["guesser/stages"])

    @cached_property
    def fingerprint(self) -> str:
        """Stored in files: what goes into it must never change."""
        digest = hashlib.sha256(self.books.encode())
        for name in sorted(self.weights):
            digest.update(np.ascontiguousarray(self.weights[name], "<i2").data)
        return digest.hexdigest()[:16]

    @cached_property
    def placed(self) -> predictor.Weights:
        """The weights on the CPU, if JAX may use it: each small step of decoding waits for the range coder."""
        return jax.device_put(dict(self.weights), platforms.cpu_device())


class LanguageModels:
    """A model's language models. Each is read when it is first needed, so that a damaged one stops nothing else."""

    def __init__(self, find: Callable[[str], Path | None] = lambda _: None) -> None:
        self._find, self._read = find, dict[str, LanguageModel]()

    @property
    def newest(self) -> LanguageModel | None:
        return self._get(NEWEST)

    def matching(self, books: str) -> LanguageModel | None:
        """The newest one that was trained for these codebooks."""
        for path in self.paths():
            if "unreadable" not in path.name and (found := self._get(path.name)) and found.books == books:
                return found
        return None

    def for_codebooks(self, books: str) -> LanguageModel:
        """The one that compresses."""
        if self.newest is None:
            raise CodecError("This model has no language model. `codec train-lm SOURCE -m MODEL` trains one.")
        if (found := self.matching(books)) is None:
            raise CodecError(
                "The codebooks have changed since this model's language model was trained. Run `codec train-lm` again."
            )
        return found

    def named(self, fingerprint: str) -> LanguageModel | None:
        for name in (_kept_name(fingerprint), NEWEST):
            if (found := self._get(name)) and found.fingerprint == fingerprint:
                return found
        return None

    def paths(self) -> list[Path]:
        """The newest first."""
        if (newest := self._find(NEWEST)) is None:
            return []
        return [newest, *sorted(newest.parent.glob(_kept_name("*")), key=lambda path: -path.stat().st_mtime_ns)]

    def _get(self, name: str) -> LanguageModel | None:
        if name not in self._read and (path := self._find(name)):
            self._read[name] = read(path)
        return self._read.get(name)


def store(model: LanguageModel, folder: Path) -> None:
    """Make it the folder's newest. The one before is kept, since files that it wrote need it."""
    path = folder / NEWEST
    if path.exists():
        try:
            earlier = read(path).fingerprint
        except CodecError:
            earlier = f"unreadable-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
        if earlier == model.fingerprint:
            return
        files.write_bytes(folder / _kept_name(earlier), path.read_bytes())
    header = {"version": VERSION, "lm": model.config.model_dump(), "books": model.books, "id": model.fingerprint}
    tensors = {name: np.ascontiguousarray(value) for name, value in model.weights.items()}
    files.write_bytes(path, safetensors.numpy.save(tensors, {FORMAT: json.dumps(header)}))


def read(path: Path) -> LanguageModel:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header: dict[str, Any] = json.loads(file.metadata()[FORMAT])
            if header["version"] != VERSION:
                raise LaterVersion(path, header["version"], VERSION)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        model = LanguageModel(validate(LanguageConfig, header["lm"], str(path)), str(header["books"]), weights)
        expected = predictor.shapes(model.config, *weights["guesser/keys/bias"].shape)
        found = {name: value.shape for name, value in weights.items() if value.dtype == np.int16}
        if len(found) == len(weights) and found == expected and model.fingerprint == header["id"]:
            return model
    except LaterVersion:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise CodecError(f"{path} is damaged, or is not a language model. Copy it again.")


def _kept_name(fingerprint: str) -> str:
    return f"lm-{fingerprint}.safetensors"

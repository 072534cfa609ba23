"""A file of named tensors, PyTorch's or safetensors, told apart by its content."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from codec import files
from codec.errors import CodecError
from codec.formats.folders import Folder
from codec.formats.tensors import Tensors, renamed
from codec.formats.torch_file import Tensor, TorchFile, check_total

FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")
"""The weights that a config.json beside them describes."""
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights themselves. Run `git lfs pull`",
    b"ECDC": "compressed audio, not a model",
    b"\x93NUMPY": "a NumPy array, such as tokens or another tool's compressed audio, not a model",
    b"RIFF": "audio, not a model",
    b"fLaC": "audio, not a model",
    b"<": "a web page, not a model. The download probably failed",
    b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": "in PyTorch's format from before 1.6. Save it again with a newer one",
}
_SPELLINGS = {
    # What DistributedDataParallel and torch.compile add to a name, at whichever depth they wrap a module.
    r"(?<![^.])(module|_orig_mod)\.": "",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
}
_PLACES = (("best_state", "model"), ("best_state",), ("model_state_dict",), ("model",), ("state_dict",), ())
"""Where a checkpoint may keep its weights. Averaged ones, under `best_state`, come before raw ones."""


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            self.content = {name: name for name in file.keys()}  # noqa: SIM118

    def read(self, tensors: Mapping[str, str]) -> Tensors:
        with self._open() as file:
            check_total(self.path, (file.get_slice(stored).get_shape() for stored in tensors.values()))
            return {name: np.asarray(file.get_tensor(stored), np.float32) for name, stored in tensors.items()}

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.path, "numpy") as file:
                yield file
        except (safetensors.SafetensorError, TypeError) as error:
            raise CodecError(f"{self.path} is cut short or damaged ({error}). Download or copy it again.") from None


WeightsFile = TorchFile | SafetensorsFile


def open_weights(path: Path) -> WeightsFile:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"PK"):
        return TorchFile(path)
    if start[8:9] == b"{":
        return SafetensorsFile(path)
    known = (what for magic, what in _OTHER_FILES.items() if start.startswith(magic))
    raise CodecError(f"{path} is {next(known, 'neither a PyTorch checkpoint nor safetensors') if start else 'empty'}.")


def state_dict(file: WeightsFile, entries: Any, prefix: str = "") -> dict[str, Any]:
    """The unread tensors among `entries` that start with `prefix`, without it or the marks of PyTorch's wrappers."""
    kind = Tensor if isinstance(file, TorchFile) else str
    items = entries.items() if isinstance(entries, dict) else ()
    named = {renamed(key, _SPELLINGS): value for key, value in items if type(key) is str and isinstance(value, kind)}
    return _under(prefix, named)


def main_state_dict(file: WeightsFile) -> dict[str, Any]:
    """The unread tensors of the model in a checkpoint, which may hold an optimiser and a config beside it."""
    return next(filter(None, (state_dict(file, content_at(file, *place)) for place in _PLACES)), {})


def content_at(file: WeightsFile, *keys: str) -> Any:
    """What the file holds under these nested keys, or None."""
    content = file.content
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def prefixes(names: Iterable[str], landmark: str) -> set[str]:
    """What stands before the names of each codec that has this landmark, such as a Lightning module's `model.`."""
    return {match[1] or "" for name in names if (match := re.match(rf"(.*\.)?(?:{landmark})", name))}


def unwrapped(entries: dict[str, Any], landmark: str, origin: object) -> dict[str, Any]:
    """The codec's own tensors, if a larger module holds it as an attribute."""
    found = prefixes(entries, landmark) or {""}
    if len(found) > 1:
        raise CodecError(f"{origin} holds several codecs, under {sorted(found)}. Save one of them on its own.")
    return _under(found.pop(), entries)


def _under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}


def read_folder(folder: Folder, prefix: str = "", named: object = None) -> Tensors:
    """The tensors of a transformers folder, in one file or in shards, that start with `prefix`, without it.

    `named` is the config's `transformers_weights`, by which a folder can hold another tool's weights as well.
    """
    stored: Tensors = {}
    for file in map(open_weights, _weight_files(folder, prefix, named)):
        stored |= file.read(state_dict(file, file.content, prefix))
    return stored


def _weight_files(folder: Folder, prefix: str, named: object) -> list[Path]:
    names = [Path(str(named)).name.removesuffix(".index.json")] if named else FOLDER_FILES
    for name in names:
        if path := folder.find(name):
            return [path]
        if isinstance(shards := (folder.json(f"{name}.index.json") or {}).get("weight_map"), dict):
            wanted = {str(shard) for key, shard in shards.items() if key.startswith(prefix)}
            return [folder.need(Path(shard).name) for shard in wanted]
    raise CodecError(f"{folder} has a config.json but {'no' if named else 'neither'} {' nor '.join(names)}.")


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    # safetensors ignores strides, and its own writer makes files that only their owner can read.
    data = safetensors.numpy.save(
        {name: np.asarray(value, np.float32, order="C") for name, value in tensors.items()}, metadata
    )
    files.write_bytes(path, data)

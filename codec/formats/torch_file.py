"""Reading what `torch.save` writes, without PyTorch and without running anything from the file.

The file is a zip archive of one pickle and the tensors' storages. The pickle may name only what is on an allow-list,
and each such name gives a stand-in of ours that holds its arguments. Tensors are read later, and only those wanted.
"""

import io
import math
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from codec.errors import CodecError

MAX_PICKLE_BYTES = 1 << 28
MAX_ELEMENTS = 1 << 30
"""Of all the tensors read from one file. The released codecs have less than a tenth of that."""

_STORAGES = {
    "Float": np.float32, "Double": np.float64, "Half": np.float16, "BFloat16": ml_dtypes.bfloat16, "Long": np.int64,
    "Int": np.int32, "Short": np.int16, "Char": np.int8, "Byte": np.uint8, "Bool": np.bool_,
}  # fmt: skip
_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict", "collections.Counter"}
_INERT = {
    # What configs, optimisers and schedulers leave beside the weights.
    "builtins": "bool bytes complex dict float frozenset int list long object set slice str tuple unicode",
    "_codecs": "encode",
    "argparse": "Namespace",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode BytesNode FloatNode IntegerNode PathNode StringNode",
    "pathlib": "Path PosixPath WindowsPath",
    "torch": "Size device",
    "typing": "Any",
}
_ALIASES = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray", "pathlib._local": "pathlib"}


class Inert:
    """Stands in for an object that is not a weight. `state` is what the pickle would have given it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Mapping(dict):
    def __init__(self, items: Any = ()) -> None:
        super().__init__(items if isinstance(items, list | dict) else ())

    def __setstate__(self, state: Any) -> None:
        pass


class Storage(NamedTuple):
    dtype: np.dtype
    key: str


class Tensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        # Classes and functions are made afresh, since a pickle can set attributes on what it is given.
        module = _ALIASES.get(module, module)
        if f"{module}.{name}" in _MAPPINGS:
            return type(name, (_Mapping,), {})
        if name in _INERT.get(module, "").split():
            return type(name, (Inert,), {})
        if module == "torch" and name.endswith("Storage") and name.removesuffix("Storage") in _STORAGES:
            return name.removesuffix("Storage")
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor(storage, offset, shape, strides)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        raise CodecError(
            f"{self._path} names {module}.{name}, which is not on the allow-list: loading it could run code. "
            "If you trust the file, load it in PyTorch and save only the model's state_dict()."
        )

    def persistent_load(self, identifier: Any) -> Storage:
        _, kind, key, *_ = identifier
        return Storage(np.dtype(_STORAGES[kind]), str(key))


class TorchFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            pickles = [entry for entry in archive.infolist() if entry.filename.partition("/")[2] == "data.pkl"]
            if any(name.endswith("/.data/extern_modules") for name in archive.namelist()):
                raise CodecError(
                    f"{path} is a torch.package archive, which holds code and is never opened. Give a file of plain "
                    "weights, such as a weights.pth that was saved beside it."
                )
            if not pickles:
                raise CodecError(f"{path} is a zip archive, but not a PyTorch checkpoint.")
            self._root = pickles[0].filename.partition("/")[0]
            if self._size(pickles[0]) > MAX_PICKLE_BYTES:
                raise CodecError(
                    f"{path} has a pickle of {pickles[0].file_size} bytes; the limit is {MAX_PICKLE_BYTES}."
                )
            if (order := f"{self._root}/byteorder") in archive.namelist() and archive.open(order).read(6) != b"little":
                raise CodecError(
                    f"{path} was written on a big-endian machine. Load and save it on a little-endian one."
                )
            data = archive.read(pickles[0])
            _check_opcodes(data)
            self.content: Any = _Unpickler(data, path).load()
            """The saved object, with a `Tensor` in the place of each tensor."""

    def read(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        with self._archive() as archive:
            entries = {
                tensor.storage.key: archive.getinfo(f"{self._root}/data/{tensor.storage.key}")
                for tensor in tensors.values()
            }
            for name, tensor in tensors.items():
                self._check_view(name, tensor, self._size(entries[tensor.storage.key]))
            check_total(self.path, (tensor.shape for tensor in tensors.values()))
            check_total(self.path, ((entry.file_size // 4,) for entry in entries.values()))
            storages = {key: archive.read(entry) for key, entry in entries.items()}
            return {name: _view(tensor, storages[tensor.storage.key]) for name, tensor in tensors.items()}

    def _size(self, entry: zipfile.ZipInfo) -> int:
        most_expansion = 1 if entry.compress_type == zipfile.ZIP_STORED else 1040
        if entry.file_size > most_expansion * min(entry.compress_size, self.path.stat().st_size):
            raise CodecError(f"{self.path} is damaged: {entry.filename} declares more bytes than the file holds.")
        return entry.file_size

    def _check_view(self, name: str, tensor: Tensor, stored_bytes: int) -> None:
        stored, elements = stored_bytes // tensor.storage.dtype.itemsize, math.prod(map(int, tensor.shape))
        if not all(type(number) is int and number >= 0 for number in (tensor.offset, *tensor.shape, *tensor.strides)):
            raise CodecError(f"{self.path} is damaged: {name} has an impossible shape.")
        last = tensor.offset + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)
        )
        if elements and (last >= stored or elements > stored):
            raise CodecError(
                f"{self.path} is damaged: {name} declares {list(tensor.shape)}, more than its {stored} stored values."
            )

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except CodecError:
            raise
        # A damaged pickle can end in almost any built-in exception.
        except (
            zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError,
            AttributeError, RuntimeError, OverflowError, OSError,
        ) as error:  # fmt: skip
            raise CodecError(f"{self.path} is cut short or damaged ({error}). Download or copy it again.") from None


def check_total(path: Path, shapes: Iterable[tuple[int, ...]]) -> None:
    if (total := sum(map(math.prod, shapes))) > MAX_ELEMENTS:
        raise CodecError(f"{path} declares {total:,} values; the limit for a codec is {MAX_ELEMENTS:,}.")


def _check_opcodes(data: bytes) -> None:
    """The unpickler allocates whatever a length or a memo index asks for. This pass allocates nothing."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise ValueError("its pickle declares more than it holds")


def _view(tensor: Tensor, storage: bytes) -> np.ndarray:
    dtype = tensor.storage.dtype
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, storage, tensor.offset * dtype.itemsize, strides).astype(np.float32)

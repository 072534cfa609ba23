"""Writing a file that `torch.load` opens, also with `weights_only=True`, without PyTorch.

Python's pickler insists on importing each class that it names, so this writes the few opcodes that are needed itself.
"""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from codec import files

_ROOT = "archive"


def save(content: Any, path: Path) -> None:
    """`content` is made of dicts, lists, tuples, strings, integers and arrays. Arrays become float32 tensors."""
    storages: list[np.ndarray] = []
    data = pickle.PROTO + b"\x02" + _pickled(content, storages) + pickle.STOP
    entries: dict[str, Any] = {"data.pkl": data, "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{key}": values.reshape(-1).view(np.uint8).data for key, values in enumerate(storages)}
    with files.new_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, stored in entries.items():
            # A ZipInfo has a fixed date, so the same model always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(f"{_ROOT}/{name}"), stored)


def _pickled(value: Any, storages: list[np.ndarray]) -> bytes:
    """The opcodes that build `value`. The values of its tensors are appended to `storages`."""

    def marked(items: Any) -> bytes:
        return pickle.MARK + b"".join(_pickled(item, storages) for item in items)

    match value:
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int():
            return pickle.BININT + struct.pack("<i", value)
        case str():
            return pickle.BINUNICODE + struct.pack("<I", len(text := value.encode())) + text
        case tuple():
            return marked(value) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + marked(value) + pickle.APPENDS
        case dict():
            return pickle.EMPTY_DICT + marked(part for item in value.items() for part in item) + pickle.SETITEMS
        case np.ndarray():
            return _tensor(np.ascontiguousarray(value, "<f4"), storages)
    raise TypeError(f"A {type(value).__name__} cannot be written to a PyTorch file.")


def _tensor(values: np.ndarray, storages: list[np.ndarray]) -> bytes:
    """A call of `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, backward_hooks)`."""

    def plain(*items: Any) -> bytes:
        return b"".join(_pickled(item, storages) for item in items)

    identifier = plain("storage") + _global("torch", "FloatStorage") + plain(str(len(storages)), "cpu", values.size)
    storages.append(values)
    storage = pickle.MARK + identifier + pickle.TUPLE + pickle.BINPERSID
    strides = tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = pickle.MARK + storage + plain(0, values.shape, strides, False) + hooks + pickle.TUPLE
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()

"""Writes files as `torch.save` does, for tests that run without PyTorch. tests/reference checks real ones."""

import io
import pickle
import zipfile
from dataclasses import dataclass

import numpy as np

_KINDS = {
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float64": "DoubleStorage",
}


@dataclass
class Call:
    """Pickles as a call of `module.name`, which need not exist here."""

    module: str
    name: str
    arguments: tuple | None = None


@dataclass
class View:
    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


class _Storage:
    def __init__(self, values):
        self.values = values


class _Pickler(pickle._Pickler):
    def __init__(self, file):
        super().__init__(file, protocol=2)
        self.storages = {}

    def persistent_id(self, value):
        if isinstance(value, _Storage):
            key = str(self.storages.setdefault(id(value.values), (len(self.storages), value.values))[0])
            return "storage", Call("torch", _KINDS[value.values.dtype.name]), key, "cpu", value.values.size
        return None

    def save(self, value, save_persistent_id=True):
        if isinstance(value, np.ndarray):
            value = np.ascontiguousarray(value)
            value = View(value, 0, value.shape, tuple(stride // value.itemsize for stride in value.strides))
        if isinstance(value, View):
            arguments = _Storage(value.storage), value.offset, value.shape, value.strides, False, {}
            value = Call("torch._utils", "_rebuild_tensor_v2", arguments)
        if not isinstance(value, Call):
            return super().save(value, save_persistent_id)
        self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        if value.arguments is not None:
            self.save(value.arguments)
            self.write(pickle.REDUCE)


def save(path, content):
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.dump(content)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", buffer.getvalue())
        for key, values in pickler.storages.values():
            archive.writestr(f"archive/data/{key}", values.tobytes())
    return path

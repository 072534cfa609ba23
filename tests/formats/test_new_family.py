"""A family is one folder: the formats find it, and a native model does not pay for them."""

import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard

import codec
import codec.families
from codec.config.registry import FAMILIES
from codec.formats import interface
from tests.support.cases import ARCHITECTURES, random_model, relative_error
from tests.support.onnx_exports import Export
from tests.support.paths import ROOT


@pytest.fixture
def cousin(tmp_path, monkeypatch):
    """A model of the new family, which is saved as `source` in the working folder."""
    (folder := tmp_path / "families" / "cousin").mkdir(parents=True)
    (folder / "__init__.py").touch()
    shutil.copy(ROOT / "tests" / "support" / "new_family.py", folder / "model.py")
    FAMILIES.names()
    monkeypatch.setattr(FAMILIES, "_classes", dict(FAMILIES._classes))
    monkeypatch.setattr(codec.families, "__path__", [*codec.families.__path__, str(folder.parent)])
    monkeypatch.chdir(tmp_path)
    interface._all_declared.cache_clear()
    (model := random_model(import_module("codec.families.cousin.model").TINY)).save("source")
    yield model
    interface._all_declared.cache_clear()
    del sys.modules["codec.families.cousin.model"], sys.modules["codec.families.cousin"]


def test_a_new_folder_brings_its_own_checkpoints_presets_and_onnx_forms(cousin, ok, refused):
    ok("convert", "source", "theirs", "--to", "cousin")
    assert ModelCard.load("theirs/README.md").data.library_name == "cousin"
    for source in ("theirs", "theirs/pytorch_model.bin"):
        assert codec.load(source).fingerprint == cousin.fingerprint
    assert "presets that fit: cousin_tiny" in ok("info", shutil.copy("theirs/pytorch_model.bin", "bare.pth"))
    for target in ("dac", "transformers"):
        assert "of the family cousin. Use --to cousin" in refused("convert", "source", "out", "--to", target)

    ok("convert", "source", "graphs", "--to", "onnx")
    codes = np.random.default_rng(0).integers(16, size=(1, 3, 9))
    assert relative_error(Export(Path("graphs")).run("decoder", codes=codes)["audio"], cousin.decode(codes)) < 1e-4


def test_loading_a_native_model_imports_no_other_tools_format(tmp_path):
    program = "import sys, codec; codec.load(sys.argv[1]); print(*sys.modules)"
    source = random_model(ARCHITECTURES["causal"]).save(tmp_path / "model")
    modules = subprocess.check_output([sys.executable, "-c", program, source], text=True, cwd=ROOT).split()
    assert "codec.families.encodec.model" in modules
    assert not [name for name in modules if "onnx" in name or name == "codec.families.encodec.tensors"]

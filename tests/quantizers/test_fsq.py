"""Finite scalar quantization. tests/reference has its parity, and test_every_codec.py what all quantizers share."""

import tarfile

import numpy as np
import pytest

import codec
from codec.config import resolve
from tests.support.cases import relative_error
from tests.support.paths import STORED


@pytest.fixture
def stored(tmp_path):
    """A model of 60 codes with its default levels, and a file that it wrote."""
    with tarfile.open(STORED / "fsq-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_stored_model_still_decodes_its_file(stored):
    decoded = codec.load(stored / "model").decompress((stored / "clip.ecdc").read_bytes())
    assert relative_error(decoded, np.load(stored / "decoded.npy")) < 1e-5


@pytest.mark.parametrize("target", ["transformers", "encodec"])
def test_the_pytorch_tools_cannot_take_it(stored, refused, target):
    assert "quantizer fsq" in refused("convert", stored / "model", stored / "out", "--to", target)


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.quantizer.levels=[8,5]", "Set model.codebook_size=40"), ("model.codebook_size=22", "no product")],
)
def test_levels_must_give_the_codebooks_size(override, message):
    with pytest.raises(codec.CodecError, match=message):
        resolve("tiny", ["model.quantizer.kind=fsq", override])

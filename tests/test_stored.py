"""What users stored with any release still opens. The archives in tests/stored are never rewritten.

Each `version-*` holds a run of two steps, and a clip of the bundled sample: as it is, compressed, decompressed,
tokenized and prepared. test_entropy.py reads `entropy-1`.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from codec.config import resolve
from codec.data import sources
from codec.files import read_rows
from codec.training import state
from codec.training.checkpoints import Checkpoints
from tests.cases import assert_identical

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("version-*.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_model_the_file_and_the_tokens_give_the_stored_audio(stored, run):
    model, (row,) = codec.load(stored / "run" / "model"), read_rows(stored / "tokens" / "index.jsonl")
    from_tokens = model.decode(codec.Encoded(np.load(stored / "tokens" / row["codes"]), row["length"], row["scales"]))
    expected = soundfile.read(stored / "decoded.wav")[0]
    assert expected.std() > 0.005
    for audio in (model.decompress((stored / "clip.ecdc").read_bytes()), from_tokens):
        np.testing.assert_allclose(audio[0], expected, atol=1e-4)
    assert "1 there already" in run("tokenize", stored / "audio", stored / "tokens", "-m", stored / "run")[1]


def test_the_checkpoint_holds_the_runs_model(stored):
    config = resolve(stored / "run" / "config.yaml")
    step, restored = Checkpoints(stored / "run" / "checkpoints").read_newest(state.shapes(config))
    assert step == restored.generator_optimizer[0].count == restored.discriminator_optimizer[0].count == 2
    assert_identical(state.averaged_model(config, restored).variables, codec.load(stored / "run").variables)


def test_the_prepared_dataset_holds_the_clip(stored):
    (recording,) = sources.index(str(stored / "prepared")).recordings
    expected, rate = soundfile.read(stored / "audio" / "clip.flac", always_2d=True)
    assert (recording.name, recording.sample_rate) == ("clip.flac", rate)
    np.testing.assert_array_equal(np.concatenate(list(recording.blocks())), expected)

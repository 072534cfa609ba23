"""What users stored with any release still opens. The archives in tests/stored are never rewritten.

Each `version-*` holds a run of two steps, and a clip of the bundled sample: as it is, compressed, decompressed,
tokenized and prepared. test_entropy.py reads `entropy-1`, test_segments.py `segments-1`,
test_dac.py `dac-1`, test_mimi.py `mimi-1`, test_packets.py `packets-*`, test_spectral.py `spectral-*` and
`source-filter-1`, and test_tokens.py `tokens-*`.
"""

import shutil
import tarfile

import numpy as np
import pytest
import soundfile

import codec
from codec.config import resolve
from codec.data import sources
from codec.files import read_rows
from codec.runs.checkpoints import Checkpoints
from codec.training.codec import state
from tests.support.cases import assert_identical, contents
from tests.support.paths import STORED

ARCHIVES = sorted((STORED).glob("version-*.tar.gz"))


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


def test_a_checkpoint_of_version_2_holds_its_runs_model_and_resumes(tmp_path, ok):
    with tarfile.open(STORED / "checkpoint-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    config = resolve(tmp_path / "run" / "config.yaml")
    step, restored = Checkpoints(tmp_path / "run" / "checkpoints").read_newest(state.shapes(config))
    assert step == restored.generator_optimizer[0].count == 2
    assert_identical(state.averaged_model(config, restored).variables, codec.load(tmp_path / "run").variables)
    assert "Resuming from step 2" in ok("train", tmp_path / "run", "train.steps=3")


def test_info_does_not_offer_a_damaged_checkpoint(tmp_path, ok):
    with tarfile.open(STORED / "checkpoint-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    checkpoints = tmp_path / "run" / "checkpoints"
    (shutil.copytree(checkpoints / "2", checkpoints / "3") / "part-00.safetensors").write_bytes(b"")
    output = ok("info", tmp_path / "run")
    assert "checkpoints:  steps 2\n" in output and "3 is damaged" in output and "run@3" not in output


def test_the_prepared_dataset_holds_the_clip(stored):
    (recording,) = sources.index(str(stored / "prepared")).recordings
    expected, rate = soundfile.read(stored / "audio" / "clip.flac", always_2d=True)
    assert (recording.name, recording.sample_rate) == ("clip.flac", rate)
    np.testing.assert_array_equal(np.concatenate(list(recording.blocks())), expected)


def test_the_run_resumes_and_what_it_wrote_still_decodes(stored, run):
    folder, before = stored / "run", codec.load(stored / "run")
    untouched = contents(folder)
    assert "already at step 2" in run("train", folder, "mesh.data=1")[1] and contents(folder) == untouched
    assert codec.load(folder / "checkpoints" / "2").fingerprint == before.fingerprint

    further = ["mesh.data=1", "train.steps=6", "train.checkpoint_every=1", "train.validate_every=0"]
    status, output = run("train", folder, *further)
    assert status == 0 and "Resuming from step 2" in output and not (folder / "checkpoints" / "2").exists()
    assert codec.load(folder).fingerprint != before.fingerprint == codec.load(f"{folder}@2").fingerprint
    assert run("decompress", stored / "clip.ecdc", stored / "again.wav", "-m", folder)[0] == 0
    np.testing.assert_allclose(*(soundfile.read(stored / name)[0] for name in ("again.wav", "decoded.wav")), atol=1e-4)

    audio, rate = soundfile.read(stored / "audio" / "clip.flac")
    soundfile.write(stored / "audio" / "more.wav", audio[::-1], rate)
    assert "1 recordings coded and 1 there" in run("tokenize", stored / "audio", stored / "tokens", "-m", folder)[1]
    expected = before.encode(codec.read_audio(stored / "audio" / "more.wav", rate, 1)).codes
    assert np.mean(np.load(stored / "tokens" / "codes" / "more.wav.npy") == expected) > 0.99

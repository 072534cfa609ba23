"""`codec detokenize`, on token folders and on bare arrays."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from codec.runs import models
from codec.runs.folder import Record, Run
from codec.tokens import decoding
from tests.support.cases import ARCHITECTURES, contents, random_model, variant, write_corpus
from tests.support.token_folders import BARE, NAMES, assert_is_audio, both_formats
from tests.tokens.test_tokenize import CONFIG

pytestmark = pytest.mark.usefixtures("workplace")


def test_generated_codes_become_audio(ok, monkeypatch):
    (model := random_model(BARE)).save("bare")
    codes = np.random.default_rng(0).integers(16, size=(2, 3, 50))
    np.save("batch.npy", codes[None]), np.save("one.npy", codes[1].astype(">u2"))
    monkeypatch.setattr(decoding, "_BLOCK_FRAMES", 7)
    ok("detokenize", "one.npy", "one", "-m", "bare"), ok("detokenize", "batch.npy", "batch", "-m", "bare")
    for path, row in (("one/one.wav", 1), ("batch/batch-0.wav", 0), ("batch/batch-1.wav", 1)):
        assert_is_audio(path, model.decode(codes[row]))
    np.save("none.npy", codes[0, :, :0]), ok("detokenize", "none.npy", "none", "-m", "bare")
    assert soundfile.info("none/none.wav").frames == 0
    np.save("swapped.npy", codes[0, :, :4])
    assert ok("detokenize", "swapped.npy", "swapped", "-m", "bare").count("axes may be swapped") == 1


def test_an_array_in_a_token_folder_is_decoded_by_that_folders_model(ok, refused):
    Path("run").mkdir(), Run(Path("run")).write_record(Record(began_from="random weights", config={}))
    models.save(first := random_model(BARE), 1, Path("run/model"))
    ok("tokenize", write_corpus(Path("a"), ["sub/a.wav"]), "t", "-m", "run")
    models.save(random_model(BARE, 1), 2, Path("run/model")), random_model(BARE, 1).save("other")
    array = Path("t/codes/sub/a.wav.npy")
    Path("link.npy").symlink_to(array), shutil.copy(array, "copy.npy")
    for path, out in ((array, "out/a.wav"), ("link.npy", "linked/link.wav")):
        assert "does not say" not in ok("detokenize", path, Path(out).parent, "-m", "run")
        assert_is_audio(out, first.decode(np.load(array)))
    assert "made with another model" in refused("detokenize", array, "refused", "-m", "other")
    assert "does not say which" in ok("detokenize", "copy.npy", "newest", "-m", "run")
    assert "does not say" not in ok("detokenize", "copy.npy", "chosen", "-m", "run@1")


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.zeros((2, 9)), "not float64"),
        (np.zeros(9, int), "not [9]"),
        (np.zeros((90, 2), int), "Swap the last two axes"),
        (np.full((2, 9), 16), "The code 16 is outside"),
        (np.full((2, 9), -1), "The code -1 is outside"),
        (np.array([{}]), "no plain array"),
        (b"[1, 2]", "is not a .npy file"),
        (b"\x93NUMPY\x01\x00\x04\x00{((", "is damaged"),
    ],
)
def test_wrong_codes_are_one_message(refused, codes, message):
    random_model(BARE).save("bare")
    Path("x.npy").write_bytes(codes) if isinstance(codes, bytes) else np.save("x.npy", codes)
    assert message in refused("detokenize", "x.npy", "out", "-m", "bare") and not Path("out").exists()


def test_detokenize_refuses_another_model_and_replaces_nothing(tokenize, refused):
    tokenize(write_corpus(Path("a"), NAMES[:2]), "npy"), random_model(CONFIG, 1).save("other")
    before = contents(Path())
    assert "made with another model" in refused("detokenize", "t", "out", "-m", "other")
    assert "a exists already" in refused("detokenize", "t", "a", "-m", "model")
    assert "not a folder from `codec tokenize`" in refused("detokenize", "a", "out", "-m", "model")
    assert "loudness scale" in refused("detokenize", "t/codes/0.wav.npy", "out", "-m", "model")
    assert contents(Path()) == before
    np.save("t/codes/1.wav.npy", np.load("t/codes/1.wav.npy") + 16)
    assert "1.wav in" in refused("detokenize", "t", "out", "-m", "model") and not Path("out").exists()


@pytest.mark.slow
@both_formats
def test_a_long_stereo_recording_decodes_segment_by_segment(ok, layout):
    config = variant(ARCHITECTURES["stereo"], loudness_scale=True, segment_seconds=0.1)
    (model := random_model(config)).save("stereo")
    ok("tokenize", write_corpus(Path("a"), NAMES[:1]), "t", "-m", "stereo", "--format", layout)
    ok("detokenize", "t", "out", "-m", "stereo")
    assert len(codec.Tokens("t")[0].scales) == 3
    assert_is_audio("out/0.wav", model.decode(model.encode(codec.read_audio("a/0.wav", 9600, 2))))

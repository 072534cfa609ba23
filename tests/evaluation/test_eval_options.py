"""`codec eval` with -b, --no-opus and --mos, two models' tokens, and the choice of a split."""

import json
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

import codec
from codec.evaluation import opinion, perceptual
from codec.formats import native
from tests.support.cases import LIKE_24KHZ, SPEECH, random_model

SPOKEN = codec.read_audio(SPEECH, 24000, 1)[0]


def scores():
    return json.loads(Path("evaluation/scores.json").read_text())


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(perceptual, "available", lambda visqol: {})
    Path("source").mkdir()
    soundfile.write("source/a.wav", SPOKEN[9000:21000], 24000)
    soundfile.write("source/b.wav", SPOKEN[30000:54000], 24000)
    native.save(model := random_model(LIKE_24KHZ), Path("model"))
    return model


def test_bandwidths_are_chosen_and_opus_may_be_left_out(ok, refused):
    ok("eval", "source", "-m", "model", "-b", 6, "-b", 1.5, "--no-opus")
    rows = scores()["results"]
    assert [(row["codec"], round(row["kbps"], 1)) for row in rows] == [("model", 1.5), ("model", 6)]
    message = refused("eval", "source", "-m", "model", "-b", 6, "-b", 7, "--out", "other")
    assert "7 kbps: model has 1.5, 3, 6" in message and not Path("other").exists()
    assert "FOLDER@KBPS" in refused("eval", "source", "--decoded", "source", "-b", 6)


def test_two_models_of_one_framing_get_the_share_of_their_equal_tokens(ok, model):
    random = np.random.default_rng(0)
    nudged = jax.tree.map(lambda x: x * (1 + 0.02 * random.standard_normal(x.shape, "f")), model.variables["params"])
    native.save(other := codec.Model(model.config, {**model.variables, "params": nudged}), Path("other"))
    output = ok("eval", "source", "-m", "model", "other", "-b", 3, "--no-opus")
    clips = [codec.read_audio(path, 24000, 1) for path in sorted(Path("source").iterdir())]
    share = np.concatenate([model.encode(clip, 3).codes == other.encode(clip, 3).codes for clip in clips], 1).mean()
    (row,) = scores()["differences"]
    assert 0 < share < 1 and row["token_agreement"] == pytest.approx(share) and f" {share:.1%} ±" in output


def test_predicted_opinion_is_given_for_the_originals_and_against_them(ok, monkeypatch):
    loudness = dict.fromkeys(opinion.KEYS, lambda _, audio, rate: float(np.abs(audio).max()))
    monkeypatch.setattr(opinion, "predictors", lambda: loudness)
    Path("half").mkdir()
    for path in Path("source").iterdir():
        soundfile.write(f"half/{path.name}", soundfile.read(path)[0] / 2, 24000, "FLOAT")
    output = ok("eval", "source", "--decoded", "half", "--mos")
    (half, original), (difference,) = scores()["results"], scores()["differences"]
    peak = np.mean([np.abs(soundfile.read(path)[0]).max() for path in Path("source").iterdir()])
    assert [original["dnsmos"], half["dnsmos"], difference["dnsmos"]] == pytest.approx([peak, peak / 2, -peak / 2])
    assert original["intervals"]["distill_mos"] and "si_snr" not in original | difference
    assert "half minus Original" in output


def test_without_its_extra_mos_is_refused_before_any_work(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "distillmos", None)
    assert 'pip install ".[mos]"' in refused("eval", "source", "-m", "model", "--mos")


def test_shards_of_several_splits_need_a_choice(ok, refused):
    Path("shards").mkdir()
    for split, name in ("train", "a.wav"), ("test", "b.wav"):
        with tarfile.open(f"shards/{split}-000.tar", "w") as shard:
            shard.add(f"source/{name}", name)
    assert "shards@test" in refused("eval", "shards", "--decoded", "source")
    ok("eval", "shards@test", "--decoded", "source")
    assert [Path(name).stem for name in scores()["clips"]] == ["b"]

"""`codec eval --mos` against Distill-MOS and DNSMOS, each called as its makers show."""

import json

import distillmos
import numpy as np
import pytest
import soundfile
import torch
from speechmos import dnsmos

import codec
from codec.evaluation import opinion
from codec.evaluation.pieces import ClipScorer
from tests.reference.parity import PEER_WARNINGS
from tests.support.cases import SPEECH

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(PEER_WARNINGS)]


def test_each_clip_of_each_system_gets_the_packages_own_scores(ok, tmp_path):
    (source := tmp_path / "source").mkdir()
    speech = np.concatenate([codec.read_audio(path, 16000, 1)[0] for path in sorted(SPEECH.parent.glob("en_*"))])
    # Both packages fill up the first, and take several windows of the second.
    soundfile.write(source / "a.wav", speech[:76000], 16000)
    soundfile.write(source / "b.wav", speech[80000:260000], 16000)
    ok("eval", source, "--decoded", f"{source}@6", "--whole", "--mos", "--save-audio", "--out", tmp_path / "out")
    _, opus, original = json.loads((tmp_path / "out" / "scores.json").read_text())["results"]
    network = distillmos.ConvTransformerSQAModel().eval()
    for row, folder in (opus, tmp_path / "out" / opus["audio"]), (original, source):
        for ours, path in zip(row["clips"], sorted(folder.glob("*.wav")), strict=True):
            with torch.no_grad():
                theirs = network(torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]).item()
            assert ours["distill_mos"] == pytest.approx(theirs, abs=0.01)
            assert ours["dnsmos"] == pytest.approx(dnsmos.run(str(path), 16000)["ovrl_mos"], abs=0.01)
    assert opus["distill_mos"] < original["distill_mos"] - 0.3


def test_silence_gets_the_floor_and_loud_stereo_at_another_rate_is_scored():
    speech = codec.read_audio(SPEECH, 44100, 2)[:, :200_000]
    scorer = ClipScorer(opinion.predictors(), speech, 44100)
    for key in opinion.KEYS:
        assert scorer.of_version(key, speech, 0 * speech) == 1
        assert scorer.of_version(key, speech, 2 * speech / np.abs(speech).max()) > 2.5

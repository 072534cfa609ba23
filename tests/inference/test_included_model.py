"""The trained model in models/speech."""

import pytest

import codec
from codec.config import resolve
from codec.evaluation import metrics
from tests.support.cases import SPEECH
from tests.support.paths import ROOT

FOLDER = ROOT / "models" / "speech"


@pytest.mark.parametrize(("kbps", "si_snr", "mel_distance"), [(1.5, -0.44, 0.451), (6, 5.65, 0.327)])
def test_it_codes_speech_as_it_did_when_it_was_trained(kbps, si_snr, mel_distance):
    model = codec.load(FOLDER)
    assert str(model.fingerprint) == "0f90d9e5073fc540-ee9bfaac25e8aba0"
    audio = codec.read_audio(SPEECH, model.sample_rate, model.channels)
    decoded = model.decode(model.encode(audio, bandwidth=kbps))
    assert metrics.si_snr(audio, decoded) == pytest.approx(si_snr, abs=0.2)
    assert metrics.mel_distance(audio, decoded, model.sample_rate) == pytest.approx(mel_distance, abs=0.01)


def test_its_training_config_is_of_this_model():
    config = resolve(FOLDER / "training.yaml", [], {"data": {"sources": ["a", "b", "c"]}})
    assert config.model == codec.load(FOLDER).config

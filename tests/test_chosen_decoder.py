"""A decoder that is chosen apart from the encoder: of another family, and at a higher rate."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from codec.config import resolve
from tests.support.cases import ARCHITECTURES, random_model, real_audio, relative_error, variant

SOURCE = ARCHITECTURES["causal"]
DECODER = {"family": "spectral", "sample_rate": 12000, "stride": 15, "width": 16}
SAMPLES, DECODED_SAMPLES = 4001, 6002


@pytest.fixture(scope="module")
def model():
    """The source's encoder and quantizer, with a new decoder."""
    source, new = random_model(SOURCE), random_model(variant(SOURCE, decoder=DECODER))
    params = source.variables["params"] | {"decoder": new.variables["params"]["decoder"]}
    return codec.Model(new.config, source.variables | {"params": params})


@pytest.fixture
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").mkdir()
    soundfile.write("a/clip.wav", real_audio(SOURCE, SAMPLES)[0, 0], 8000, "FLOAT")
    return codec.read_audio("a/clip.wav", 8000, 1)


def test_the_config_keeps_only_what_is_the_decoders_own(model):
    config, written = model.config, model.config.model_dump(mode="json")
    assert written["decoder"].items() >= DECODER.items() and "codebooks" not in written["decoder"]
    assert variant(config) == config == pickle.loads(pickle.dumps(config))
    assert (config.output_rate, config.output_hop, config.decoder_config.latent_dim) == (12000, 15, 8)


def test_a_decoder_of_the_same_family_inherits_the_encoders_keys():
    decoder = resolve("mimi_tiny", ["model.decoder.transformer_layers=0"]).model.decoder_config
    assert (decoder.family, decoder.transformer_layers) == ("mimi", 0)
    assert decoder.strides == resolve("mimi_tiny").model.strides


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["decoder.family=spectral"], "makes 320 samples a frame, and at 8000 Hz the encoder's frames have 20"),
        (["decoder.sample_rate=16000"], "makes 20 samples a frame, and at 16000 Hz the encoder's frames have 40"),
        (["decoder.sample_rate=4000", "decoder.strides=[10]"], "must be at least sample_rate=8000"),
        (["decoder.sample_rate=16000", "decoder.strides=[40]", "segment_seconds=1"], "with segment_seconds cannot"),
        (["decoder.family=spectral", "decoder.strides=[20]"], "Unknown key decoder.strides. Did you mean stride?"),
        (["decoder.latent_dim=4"], "Unknown key decoder.latent_dim"),
        (["decoder.family=vocos"], "no family called 'vocos'"),
        (["decoder.filters=0"], "model.decoder.filters="),
    ],
)
def test_a_decoder_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(codec.CodecError) as error:
        resolve("tiny", [f"model.{key}" for key in keys])
    assert message in str(error.value)


def test_codes_keep_their_meaning_and_decode_at_the_decoders_rate(model, audio):
    source = random_model(SOURCE)
    assert model.fingerprint.codebooks == source.fingerprint.codebooks
    assert (model.sample_rate, model.output_rate) == (8000, 12000)
    np.testing.assert_array_equal(model.encode(audio).codes, source.encode(audio).codes)
    decoded = codec.load(model.save("model")).decode(source.encode(audio))
    assert decoded.shape == (1, DECODED_SAMPLES)
    assert relative_error(decoded, model.module.apply(model.variables, audio.T[None])[0].T) < 1e-4


def test_the_sources_files_and_tokens_decode_at_the_decoders_rate(model, audio, ok):
    expected = model.decode(model.encode(audio))[0]
    codec.compress("a/clip.wav", "clip.ecdc", random_model(SOURCE))
    codec.decompress("clip.ecdc", "clip.wav", model, rescale=True)
    ok("tokenize", "a", "tokens", "-m", random_model(SOURCE).save("source"))
    ok("detokenize", "tokens", "out", "-r", "-m", model.save("model"))
    for path in ("clip.wav", "out/clip.wav"):
        written, rate = soundfile.read(path)
        assert (len(written), rate) == (DECODED_SAMPLES, 12000) and np.corrcoef(written, expected)[0, 1] > 0.9999


def test_it_is_scored_at_the_decoders_rate(model, audio, ok):
    soundfile.write("wide.wav", codec.read_audio("a/clip.wav", 16000, 1)[0], 16000)
    ok("eval", "wide.wav", "-m", model.save("model"), "--no-opus", "--out", "scores")
    (report,) = Path("scores").glob("*.json")
    assert json.loads(report.read_text())["sample_rate"] == 12000

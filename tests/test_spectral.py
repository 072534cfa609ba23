"""The spectral family and its loss. test_every_codec.py holds it to the rules of all families."""

import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import codec
from codec.families.spectral import SpectralConfig
from codec.losses.compressed_spectrum import CompressedSpectrumLoss
from codec.nn.spectral_frames import Analysis, Synthesis
from codec.nn.spectrum import mel_filters
from tests.cases import SPEECH, random_model, real_audio, relative_error
from tests.test_streams import streamed

STEREO = SpectralConfig(sample_rate=8000, channels=2, stride=10, width=8, latent_dim=8, codebooks=4, codebook_size=16)


@pytest.mark.parametrize(("hop", "channels"), [(320, 1), (441, 2)])
def test_synthesis_inverts_analysis_but_for_the_first_hop(hop, channels):
    audio = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 7 * hop - 3, channels)).astype(np.float32)

    @jax.jit
    def round_trip(audio):
        values = Analysis(hop).apply({}, audio).reshape(1, 7, channels, 3, hop + 1)
        directions, before_softplus = 1e4 * values[..., :2, :], jax.numpy.log(jax.numpy.expm1(values[..., 2:, :]))
        return Synthesis(hop).apply({}, jax.numpy.concatenate([directions, before_softplus], -2).reshape(1, 7, -1))

    heard = round_trip(audio)[:, : audio.shape[1]]
    assert relative_error(heard[:, hop:], audio[:, hop:]) < 1e-4
    fade = np.square(np.sin(np.pi / 2 * (np.arange(hop) + 0.5) / hop))[:, None]
    assert relative_error(heard[:, :hop], fade * audio[:, :hop]) < 1e-4


@given(length=st.integers(1, 60), cuts=st.lists(st.integers(0, 60), max_size=6))
def test_any_chunking_gives_the_offline_result(length, cuts):
    model, audio = random_model(STEREO), real_audio(STEREO, length)[0]
    codes = model.encode(audio).codes
    np.testing.assert_array_equal(streamed(model.encoder_stream(), audio, cuts), codes)
    heard = streamed(model.decoder_stream(), codes, [cut // 10 for cut in cuts])
    assert relative_error(heard, model.decode(codes)) < 1e-5


def test_the_encoder_waits_for_two_hops_and_then_gives_a_frame_for_each():
    stream, audio = random_model(STEREO).encoder_stream(), real_audio(STEREO, 50)[0]
    arrivals = [index + 1 for index in range(50) if stream.push(audio[:, index : index + 1]).size]
    assert arrivals == [20, 30, 40, 50] and stream.delay == stream.startup_delay == 20
    assert stream.flush().shape == (4, 1)


def test_the_loss_is_its_formula_and_has_a_gradient_in_silence():
    original = codec.read_audio(SPEECH, 16000, 1)[0, 16000:17000]
    decoded = np.roll(original, 3) * 0.7

    def compressed(audio):
        transform = signal.ShortTimeFFT(signal.get_window("hann", 128), 64, fs=1, scale_to="psd")
        bins = transform.stft(audio / np.sqrt(np.mean(original**2) + 1e-4)).T
        filters = mel_filters(16000, 128, 21, 0.0)
        return bins / np.abs(bins) ** 0.7, np.log10(np.abs(bins) ** 2 @ filters / filters.sum(0) + 1e-5)

    (a, a_mel), (b, b_mel) = compressed(decoded), compressed(original)
    expected = 9.6 * np.mean((abs(a) - abs(b)) ** 2) + 0.5 * np.mean(abs(a - b) ** 2) + np.mean(abs(a_mel - b_mel))
    loss = jax.jit(jax.value_and_grad(CompressedSpectrumLoss(sample_rate=16000, windows=(128,))))
    assert loss(decoded[None, :, None], original[None, :, None])[0] == pytest.approx(expected, rel=2e-3)
    value, gradient = loss(*np.zeros((2, 1, 1000, 1), np.float32))
    assert value < 1e-6 and not gradient.any()


def test_a_stored_model_reads_its_file_and_gives_its_codes(tmp_path):
    with tarfile.open(Path(__file__).parent / "stored" / "spectral-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, stored = codec.load(tmp_path / "model"), np.load(tmp_path / "expected.npz")
    np.testing.assert_array_equal(model.encode(stored["audio"]).codes, stored["codes"])
    assert relative_error(model.decompress((tmp_path / "audio.ecdc").read_bytes()), stored["decoded"]) < 1e-5

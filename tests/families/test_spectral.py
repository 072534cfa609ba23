"""The spectral family and its loss. test_every_codec.py holds it to the rules of all families."""

import tarfile

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import codec
from codec.config import resolve, resolve_model
from codec.families.spectral.frames import Analysis, Synthesis
from codec.families.spectral.model import SpectralConfig
from codec.families.spectral.source_filter import LEVEL_BANDS, Bands, SourceFilterSynthesis
from codec.inference import description
from codec.inference.streaming.streams import delays
from codec.losses.compressed_spectrum import CompressedSpectrumLoss
from codec.module import variable_shapes
from codec.nn.spectrum import mel_filters
from tests.inference.test_streams import streamed
from tests.support.cases import SPEECH, random_model, real_audio, relative_error
from tests.support.paths import STORED

STEREO = SpectralConfig(sample_rate=8000, channels=2, stride=10, width=8, latent_dim=8, codebooks=4, codebook_size=16)
SOURCE_FILTER = STEREO.model_copy(update={"waveform_hz": 2000.0})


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


@pytest.mark.parametrize("config", [STEREO, SOURCE_FILTER], ids=["all_bins", "source_filter"])
@given(length=st.integers(1, 60), cuts=st.lists(st.integers(0, 60), max_size=6))
def test_any_chunking_gives_the_offline_result(config, length, cuts):
    model, audio = random_model(config), real_audio(config, length)[0]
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


def source_alone(low, source):
    """The power spectrum above 3 kHz and the samples that one source gives, with the other turned off."""
    bands = Bands(16000, 320, 2000.0)
    gains = np.full((len(low), 2, LEVEL_BANDS), -50.0)
    gains[:, source] = 0
    rest = np.zeros((len(low), sum(bands.decoder_sizes[2:4])))
    values = np.concatenate([low.real, low.imag, rest, gains.reshape(len(low), -1)], axis=-1, dtype=np.float32)
    audio = np.asarray(jax.jit(SourceFilterSynthesis(320, bands).apply)({}, values[None]))[0, 640:, 0]
    high = signal.sosfiltfilt(signal.butter(8, 3000, "highpass", fs=16000, output="sos"), audio)
    return signal.welch(high, nperseg=1600)[1], high


def test_the_harmonics_continue_those_of_the_low_band():
    voice = sum(np.sin(2 * np.pi * 160 * number * np.arange(16000) / 16000 + number) / number for number in (1, 2, 3))
    frames = np.lib.stride_tricks.sliding_window_view(voice, 640)[::320] * np.sin(np.pi * (np.arange(640) + 0.5) / 640)
    power, _ = source_alone(np.fft.rfft(frames)[:, :80] / 100, source=0)
    assert power[320:640:16].sum() > 30 * power[328:640:16].sum()


def test_the_noise_does_not_buzz_at_the_frame_rate_although_the_frames_are_alike():
    random = np.random.default_rng(0)
    low = (1 + 0.3 * random.standard_normal((1000, 160))).view(complex)
    power, high = source_alone(low, source=1)
    by_place_in_the_frame = np.square(high).reshape(-1, 8, 40).mean((0, 2))
    assert np.ptp(10 * np.log10(by_place_in_the_frame)) < 1
    assert power[400:700:5].mean() < 1.1 * power[402:700:5].mean()


def test_large_outputs_of_the_network_give_finite_audio():
    bands = Bands(16000, 320, 2000.0)
    values = 300 * np.random.default_rng(0).standard_normal((1, 5, sum(bands.decoder_sizes)), np.float32)
    assert np.isfinite(jax.jit(SourceFilterSynthesis(320, bands).apply)({}, values)).all()


@pytest.mark.parametrize("hz", [50, 9000])
def test_a_waveform_band_that_does_not_fit_is_refused(hz):
    with pytest.raises(codec.CodecError, match=f"waveform_hz={hz} must be from 100.* to 8000"):
        resolve("speech_quick", [f"model.waveform_hz={hz}"])


@pytest.mark.parametrize("preset", ["speech_quick", "speech"])
def test_the_speech_presets_are_within_the_limits_of_a_low_resource_codec(preset):
    config = resolve_model(preset)
    sending, receiving = description.megaflops(config)
    assert sending <= 400 and receiving <= 300 and delays(config) == (640, 640)
    matrices = sum(leaf.size for leaf in jax.tree.leaves(variable_shapes(config)["params"]["decoder"]))
    assert 1 < receiving / (2e-6 * matrices * config.frame_rate) < 1.5


def test_contrast_makes_a_sharper_spectrum_the_best_one_and_keeps_its_level():
    def tones(*amplitudes):
        return (np.sin(2 * np.pi * np.arange(8000)[:, None] * [1000, 1125] / 16000) @ amplitudes)[None, :, None]

    original, weaker = tones(0.1, 0.025), np.linspace(0.005, 0.03, 26)
    for contrast, expected in ((0, 0.025), (0.5, 0.0125)):
        loss = jax.jit(CompressedSpectrumLoss(sample_rate=16000, windows=(1024,), mel=0.0, contrast=contrast))
        best = weaker[np.argmin([loss(tones(0.1, amplitude), original) for amplitude in weaker])]
        assert best == pytest.approx(expected, rel=0.2)


def test_the_phase_counts_only_up_to_phase_hz():
    loss = jax.jit(CompressedSpectrumLoss(sample_rate=16000, windows=(512,), phase_hz=2000.0))
    low, high = (np.hanning(4000) * np.sin(2 * np.pi * hz / 16000 * np.arange(4000)) for hz in (1000, 3000))
    turned_low, turned_high = (loss(x[None, :, None], (low + high)[None, :, None]) for x in (high - low, low - high))
    assert turned_low > 100 * turned_high


def unpacked(name, folder):
    with tarfile.open(STORED / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["spectral-1", "source-filter-1"])
def test_a_stored_model_reads_its_file_and_gives_its_codes(name, tmp_path):
    model, stored = codec.load(unpacked(name, tmp_path) / "model"), np.load(tmp_path / "expected.npz")
    np.testing.assert_array_equal(model.encode(stored["audio"]).codes, stored["codes"])
    assert relative_error(model.decompress((tmp_path / "audio.ecdc").read_bytes()), stored["decoded"]) < 1e-5


@pytest.mark.slow
def test_a_run_from_before_the_source_filter_resumes_as_it_was(tmp_path, ok):
    run = unpacked("spectral-run-2", tmp_path) / "run"
    before = codec.load(run)
    assert "Resuming from step 2" in ok("train", run, "train.steps=3", "mesh.data=1")
    after = codec.load(run)
    assert after.config == before.config and after.config.waveform_hz is None
    assert after.fingerprint != before.fingerprint

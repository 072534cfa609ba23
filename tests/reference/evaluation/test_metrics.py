"""Our scores against torchmetrics, torchaudio and torch."""

import numpy as np
import pytest
import torch
import torchaudio
from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio

from codec.evaluation import metrics, opus
from tests.reference.parity import PEER_WARNINGS
from tests.support.cases import LIKE_48KHZ, real_audio

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(PEER_WARNINGS)]


def test_scores_of_opus_on_speech_and_music():
    reference = real_audio(LIKE_48KHZ, 100_000)[0]
    estimate = opus.round_trip(reference, 48000, 24)[0]
    a, b = (torch.from_numpy(np.array(x)).double() for x in (reference, estimate))
    assert metrics.si_snr(reference, estimate) == pytest.approx(
        scale_invariant_signal_noise_ratio(b, a).mean().item(), rel=1e-5
    )

    def distance(transform):
        return (transform(a).clamp(min=1e-5).log10() - transform(b).clamp(min=1e-5).log10()).abs().mean().item()

    mel = torchaudio.transforms.MelSpectrogram(48000, 1024, hop_length=256, n_mels=80, pad_mode="constant").double()
    assert metrics.mel_distance(reference, estimate, 48000) == pytest.approx(distance(mel), rel=1e-4)
    spectra = [
        torchaudio.transforms.Spectrogram(n, hop_length=n // 4, power=1, pad_mode="constant") for n in (512, 2048)
    ]
    expected = np.mean([distance(spectrum.double()) for spectrum in spectra])
    assert metrics.stft_distance(reference, estimate) == pytest.approx(expected, rel=1e-4)

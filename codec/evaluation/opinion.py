"""Listeners' mean opinion of speech, from 1 to 5, as two networks predict it. They hear only the decoded audio."""

import io
from contextlib import redirect_stdout

import numpy as np

from codec.audio.reading import resample
from codec.errors import CodecError
from codec.evaluation.perceptual import Metric

KEYS = "distill_mos", "dnsmos"
INSTALL = 'pip install ".[mos]"'
_RATE = 16000


def predictors() -> dict[str, Metric]:
    try:
        import distillmos
        import torch
        from speechmos import dnsmos
    except (ImportError, OSError) as error:  # The second, if torchaudio was built for another torch.
        raise CodecError(f"--mos needs the mos extra. In the checkout, run `{INSTALL}`. The cause: {error}") from None

    with redirect_stdout(io.StringIO()):  # It announces its weights.
        network = distillmos.ConvTransformerSQAModel().eval()

    def distill_mos(_: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float | None:
        speech = _speech(estimate, sample_rate)
        with torch.inference_mode():
            return network(torch.tensor(speech)[None]).item() if speech.any() else None

    def overall_dnsmos(_: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float | None:
        speech = _speech(estimate, sample_rate)
        return float(dnsmos.run(speech, _RATE)["ovrl_mos"]) if speech.any() else None

    return dict(zip(KEYS, (distill_mos, overall_dnsmos), strict=True))


def _speech(audio: np.ndarray, sample_rate: int) -> np.ndarray:
    """The mono mix at 16 kHz, turned down if it passes full scale, which DNSMOS refuses."""
    speech = resample(audio, sample_rate, _RATE, 1)[0]
    return speech / max(1, np.abs(speech).max())

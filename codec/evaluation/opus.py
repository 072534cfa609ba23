"""Opus, as the baseline that a neural codec has to beat."""

import io
from collections.abc import Callable
from typing import Any

import av
import numpy as np

from codec.audio.reading import fit, resample

NAME = "Opus"
FRAME_MS = 60
"""Long frames spend the fewest bits on headers, which counts at low rates."""
LOWEST_KBPS = 2.4
"""Asked for less, libopus writes empty packets, which decode to silence."""
TOLERANCE = 0.01
_HIGHEST_KBPS_A_CHANNEL = 256
_TRIALS = 12
_SHORTEST_SECONDS = 0.01
"""Shorter audio is completed with zeros, since a file of a few samples decodes to nothing."""
_STEP_OFF_FLOOR = 1.25
_RATES = (8000, 12000, 16000, 24000, 48000)
_DECODED_RATE = 48000


def settings(sample_rate: int) -> dict[str, Any]:
    """How audio of this rate is coded. Wideband audio and below is taken for speech."""
    rate = next((rate for rate in _RATES if rate >= sample_rate), _RATES[-1])
    application = "voip" if rate <= 16000 else "audio"
    return {"encoder": "libopus", "sample_rate": rate, "application": application, "frame_ms": FRAME_MS, "vbr": True}


def describe(sample_rate: int) -> str:
    return f"libopus, {settings(sample_rate)['application']} mode, {FRAME_MS} ms frames, variable bitrate"


def encode(audio: np.ndarray, sample_rate: int, kbps: float) -> tuple[bytes, int]:
    """[channels, samples] as an Ogg Opus file for a request of `kbps`, and the bytes of its packets alone."""
    chosen, channels, file = settings(sample_rate), len(audio), io.BytesIO()
    rate, layout = chosen["sample_rate"], "mono" if channels == 1 else "stereo"
    options = {"application": chosen["application"], "frame_duration": str(FRAME_MS), "vbr": "on"}
    audio = fit(audio.T, max(audio.shape[1], round(_SHORTEST_SECONDS * sample_rate))).T
    with av.open(file, "w", format="ogg") as container:
        bit_rate = round(1000 * max(LOWEST_KBPS, kbps))
        stream: Any = container.add_stream("libopus", rate, options, layout=layout, bit_rate=bit_rate)
        samples = np.ascontiguousarray(resample(audio, sample_rate, rate, channels))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        packets = [*stream.encode(frame), *stream.encode()]
        size = sum(packet.size for packet in packets)
        container.mux(packets)
    return file.getvalue(), size


def round_trip(audio: np.ndarray, sample_rate: int, kbps: float) -> tuple[np.ndarray, int]:
    """[channels, samples] through Opus, aligned with the input, and the bytes of its packets."""
    channels, length = audio.shape
    data, size = encode(audio, sample_rate, kbps)
    # The container tells the decoder how much of the start is the encoder's delay.
    with av.open(io.BytesIO(data), "r") as source:
        decoded = np.concatenate([frame.to_ndarray() for frame in source.decode(audio=0)], axis=1)
    return fit(resample(decoded, _DECODED_RATE, sample_rate, channels).T, length).T, size


def request_for(kbps: float, channels: int, actual: Callable[[float], float]) -> float:
    """The request at which Opus spends `kbps`, or comes nearest. `actual` measures what it spends for a request."""
    low, high = LOWEST_KBPS, float(_HIGHEST_KBPS_A_CHANNEL * channels)
    if actual(low) >= kbps * (1 - TOLERANCE):
        return low
    tried, request = [low], round(min(max(kbps, low), high), 3)
    for _ in range(_TRIALS):
        tried.append(request)
        spent = actual(request)
        if abs(spent / kbps - 1) <= TOLERANCE:
            break
        low, high = (request, high) if spent < kbps else (low, request)
        # The rate is nearly proportional to the request, but it jumps where Opus changes its mode or its band.
        guess = request * kbps / spent
        if spent == actual(LOWEST_KBPS):  # A wide range of requests gives the floor.
            guess = max(guess, request * _STEP_OFF_FLOOR)
        request = round(guess if low < guess < high else (low + high) / 2, 3)
    return min(tried, key=lambda request: abs(actual(request) - kbps))

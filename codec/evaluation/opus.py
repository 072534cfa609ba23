"""Opus, as the baseline that a neural codec has to beat."""

import io
from typing import Any

import av
import numpy as np

from codec.data.audio import fit, resample

_RATES = (8000, 12000, 16000, 24000, 48000)
_DECODED_RATE = 48000


def round_trip(audio: np.ndarray, sample_rate: int, kbps: float) -> tuple[np.ndarray, int]:
    """[channels, samples] through Opus, aligned with the input, and the bytes of its packets."""
    channels, length = audio.shape
    rate, layout, file = (
        next((r for r in _RATES if r >= sample_rate), 48000),
        "mono" if channels == 1 else "stereo",
        io.BytesIO(),
    )
    with av.open(file, "w", format="ogg") as container:
        options = {"application": "voip" if rate <= 16000 else "audio"}
        stream: Any = container.add_stream(
            "libopus", rate, options, layout=layout, bit_rate=max(500, round(1000 * kbps))
        )
        frame = av.AudioFrame.from_ndarray(
            np.ascontiguousarray(resample(audio, sample_rate, rate, channels)), "fltp", layout
        )
        frame.sample_rate, frame.pts = rate, 0
        packets = [*stream.encode(frame), *stream.encode()]
        size = sum(packet.size for packet in packets)
        container.mux(packets)
    # The container tells the decoder how much of the start is the encoder's delay.
    with av.open(io.BytesIO(file.getvalue()), "r") as source:
        decoded = np.concatenate([frame.to_ndarray() for frame in source.decode(audio=0)], axis=1)
    return fit(resample(decoded, _DECODED_RATE, sample_rate, channels).T, length).T, size

"""Running an ONNX export as its documentation says, and comparing it with the model."""

import json
from functools import cache

import numpy as np
import onnxruntime

from codec.config import ModelConfig, resolve
from codec.training.codec import new_decoder
from tests.support.cases import ARCHITECTURES, LIKE_48KHZ, random_model, variant

_CODES = {"sample_rate": 8000, "latent_dim": 8, "codebooks": 4, "codebook_size": 32, "bandwidths": []}


def _config(**keys):
    return ModelConfig.model_validate(_CODES | keys)


def with_decoder(config, **keys):
    return ModelConfig.model_validate(config.model_dump() | {"decoder": keys})


_MIMI = resolve("mimi_tiny").model
_SPECTRAL = {"family": "spectral", "stride": 20, "width": 16}
CONFIGS = ARCHITECTURES | {
    "spectral": _config(**_SPECTRAL),
    "spectral_stereo_fsq": _config(**_SPECTRAL, channels=2, quantizer={"kind": "fsq", "levels": [8, 4]}),
    "source_filter": _config(**_SPECTRAL, channels=2, waveform_hz=2000),
    "loudness": _config(**_SPECTRAL, loudness_scale=True),
    # Three segments overlap, and none is a whole number of frames.
    "overlapping": _config(**_SPECTRAL, segment_seconds=0.0252, overlap=0.5),
    "like_48khz": LIKE_48KHZ,
    "zero_padding": variant(ARCHITECTURES["causal"], padding="zero", residual_layers=2, lstm_layers=1),
    "looks_ahead": variant(ARCHITECTURES["causal"], trim_right=0.5, lstm_layers=0),
    "dac": resolve("dac_tiny").model,
    "mimi": _MIMI,
    "mimi_to_spectral": with_decoder(_MIMI, family="spectral", stride=_MIMI.hop, width=16),
    "light": new_decoder.architecture(
        "mimi_tiny", _MIMI, {"decoder": {"family": "spectral", "width": 16, "sample_rate": 32000, "waveform_hz": 2000}}
    ),
    # Reflect padding makes the decoder's stream wait, and only the decoder's own config says that it ends in tanh.
    "wideband": _config(
        **_SPECTRAL,
        decoder={"family": "encodec", "sample_rate": 12000, "strides": [5, 6], "filters": 2, "output_tanh": True},
    ),
    "other_ends": with_decoder(variant(ARCHITECTURES["causal"], output_tanh=True), output_tanh=False, trim_right=0.5),
}
STREAMING = (
    "causal",
    "zero_padding",
    "spectral",
    "spectral_stereo_fsq",
    "source_filter",
    "mimi",
    "mimi_to_spectral",
    "light",
    "wideband",
)


@cache
def model_named(name):
    return random_model(CONFIGS[name])


class Export:
    def __init__(self, folder):
        self.folder, self.description = folder, json.loads((folder / "codec.json").read_text())
        self._sessions = {}

    def run(self, graph, **inputs):
        if graph not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._sessions[graph] = onnxruntime.InferenceSession(self.folder / f"{graph}.onnx", options)
        session = self._sessions[graph]
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))

    def stream(self, side, chunks):
        """The joined outputs of the `encoder` or the `decoder` stream."""
        given, result = ("audio", "codes") if side == "encoder" else ("codes", "audio")
        entries, outputs = self.description["streams"][side]["state"], []
        state = {
            entry["input"]: np.zeros([len(chunks[0]) if n == "batch" else n for n in entry["shape"]], entry["type"])
            for entry in entries
        }
        for chunk in chunks:
            outputs.append(self.run(f"{side}_stream", **{given: chunk}, **state))
            state = {entry["input"]: outputs[-1][entry["output"]] for entry in entries}
        return np.concatenate([output[result] for output in outputs], axis=-1)


def assert_same_codes(model, audio, codes):
    """Equal to the model's, but for near-ties. Returns the number of frames that have one.

    A near-tie is proven by finding latents within 1e-4 of the model's own (relative L2) for which the model too gives
    the other code. The later codes of that frame follow from it, and are not compared.
    """
    bandwidth = next(kbps for kbps in model.bandwidths if model.config.codebooks_at(kbps) == codes.shape[1])
    expected = model.encode(audio, bandwidth).codes
    assert codes.shape == expected.shape
    differing = np.argwhere((codes != expected).any(1))
    assert len(differing) <= 1 + 0.005 * expected[:, 0].size
    latents = model.latents(audio) if len(differing) else None
    for row, frame in differing:
        latent, other = latents[row, :, frame, None], codes[row, :, frame, None]
        stages = np.flatnonzero(other[:, 0] != expected[row, :, frame])[0] + 1
        noise = np.random.default_rng(0).standard_normal((len(latent), 500), np.float32)
        nearby = latent + noise * (1e-4 * np.linalg.norm(latent) / np.linalg.norm(noise, axis=0))
        assert (model.quantize(nearby, bandwidth)[:stages] == other[:stages]).all(0).any()
    return len(differing)

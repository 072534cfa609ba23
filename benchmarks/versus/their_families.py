"""The cases of DAC and Mimi with their makers' packages and with transformers, in the reference environment."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_model

from benchmarks.versus.theirs import DEVICE, device_bytes
from benchmarks.versus.worker import Call, serve

MIMI_CODEBOOKS = 8
"""As Moshi uses it, at 1.1 kbps."""


class Peer(NamedTuple):
    model: Any
    encode: Callable[[torch.Tensor], torch.Tensor]
    decode: Callable[[torch.Tensor], torch.Tensor]


def _descript(model: Any) -> Peer:
    return Peer(model, lambda x: model.encode(x)[1], lambda codes: model.decode(model.quantizer.from_codes(codes)[0]))


def _moshi(model: Any) -> Peer:
    model.set_num_codebooks(MIMI_CODEBOOKS)
    return Peer(model, model.encode, model.decode)


def _load(folder: Path, tool: str) -> Peer:
    """Each tool is imported only where it runs, so that the others add nothing to its memory."""
    if tool == "descript":
        from tests.reference.dac_peers import DAC

        return _descript(DAC.load(folder / "weights"))
    if tool == "moshi":
        from tests.reference.mimi_peers import Moshi

        return _moshi(Moshi(folder / "weights.safetensors").model)
    import transformers

    model = transformers.AutoModel.from_pretrained(folder / "transformers")
    options = {"num_quantizers": MIMI_CODEBOOKS} if model.config.model_type == "mimi" else {}
    return Peer(
        model, lambda x: model.encode(x, **options).audio_codes, lambda x: model.decode(audio_codes=x).audio_values
    )


def prepare(folder: Path, tool: str, shape: str) -> None:
    """Random weights from the maker's package, and its codes for the audio."""
    torch.manual_seed(0)
    audio = np.load(folder / f"audio-{shape}.npy")
    if tool == "descript":
        from tests.reference.dac_peers import DAC

        peer = _descript(DAC().eval())
        peer.model.save(str(folder / "weights"), package=False)
    else:
        from tests.reference.mimi_peers import random_moshi

        peer = _moshi(random_moshi(None, audio).model)
        save_model(peer.model, str(folder / "weights.safetensors"))
    with torch.inference_mode():
        np.save(folder / f"codes-{shape}.npy", peer.encode(torch.from_numpy(audio)).numpy().astype(np.int32))


def encode(folder: Path, shape: str, tool: str) -> Call:
    peer = _load(folder, tool)
    return _timed(peer.model, peer.encode, torch.from_numpy(np.load(folder / f"audio-{shape}.npy")))


def decode(folder: Path, shape: str, tool: str) -> Call:
    peer = _load(folder, tool)
    return _timed(peer.model, peer.decode, torch.from_numpy(np.load(folder / f"codes-{shape}.npy")).long())


def stream(folder: Path, direction: str, shape: str, tool: str) -> Call:
    """One frame at a time, with the clips as one batch."""
    audio, codes = (np.load(folder / f"{name}-{shape}.npy") for name in ("audio", "codes"))
    frames = [frame.copy() for frame in np.split(audio if direction == "encode" else codes, codes.shape[2], axis=-1)]
    if tool == "rustymimi":
        return _rustymimi(folder, direction, frames)
    peer = _load(folder, tool)
    peer.model.to(DEVICE).eval()
    tensors = [torch.from_numpy(frame if direction == "encode" else frame.astype(np.int64)) for frame in frames]

    @torch.inference_mode()
    def call() -> np.ndarray:
        with peer.model.streaming(len(codes)):
            return np.concatenate([getattr(peer, direction)(x.to(DEVICE)).cpu().numpy() for x in tensors], axis=-1)

    return call


def _rustymimi(folder: Path, direction: str, frames: list[np.ndarray]) -> Call:
    import rustymimi

    tokenizer = rustymimi.Tokenizer(str(folder / "released.safetensors"), num_codebooks=MIMI_CODEBOOKS)
    step = getattr(tokenizer, f"{direction}_step")
    frames = frames if direction == "encode" else [frame.astype(np.uint32) for frame in frames]

    def call() -> np.ndarray:
        tokenizer.reset()
        return np.concatenate(list(map(step, frames)), axis=-1)

    return call


def _timed(model: Any, method: Callable[[torch.Tensor], torch.Tensor], given: torch.Tensor) -> Call:
    model.to(DEVICE).eval()
    return torch.inference_mode()(lambda: method(given.to(DEVICE)).cpu().numpy())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[2] == "prepare":
        prepare(Path(sys.argv[1]), *sys.argv[3:])
    else:
        serve({"encode": encode, "decode": decode, "stream": stream, "pool": stream}, device_bytes)

"""EnCodec's cases with the PyTorch tools. It runs in the reference environment, on a GPU if PyTorch sees one."""

import itertools
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.versus.worker import Call, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True  # XLA also tries each convolution's algorithms.


def device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def _config(folder: Path) -> Any:
    """Our config as plain values. Importing it would add JAX to this side's memory."""
    config = json.loads((folder / "config.json").read_text(), object_hook=lambda values: SimpleNamespace(**values))
    config.model.decoder_config = config.model
    return config


def prepare(folder: Path) -> None:
    """Random weights, with codebooks among the latents of real audio."""
    from tests.reference import peers

    config = _config(folder)
    torch.manual_seed(0)
    model = peers.fit_codebooks(peers.randomise(peers.meta_model(config.model)), np.load(folder / "audio-1x10.npy"))
    save_file(model.state_dict(), folder / "weights.safetensors")
    judge = peers.adversary(config).adversary.state_dict()
    save_file({name: value for name, value in judge.items() if "spec_transform" not in name}, folder / "judge")


def _model(folder: Path, tool: str) -> Any:
    if tool == "transformers":
        import transformers

        return transformers.EncodecModel.from_pretrained(folder / "transformers").to(DEVICE).eval()
    import encodec

    model = encodec.EncodecModel.encodec_model_24khz(pretrained=False)
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    model.set_target_bandwidth(6.0)
    return model.to(DEVICE).eval()


def encode(folder: Path, shape: str, tool: str) -> Call:
    model, audio = _model(folder, tool), torch.from_numpy(np.load(folder / f"audio-{shape}.npy"))

    @torch.inference_mode()
    def call() -> np.ndarray:
        x = audio.to(DEVICE)
        return (model.encode(x)[0][0] if tool == "encodec" else model.encode(x, bandwidth=6.0)[0][0]).cpu().numpy()

    return call


def decode(folder: Path, shape: str, tool: str) -> Call:
    model, codes = _model(folder, tool), torch.from_numpy(np.load(folder / f"codes-{shape}.npy")).long()

    @torch.inference_mode()
    def call() -> np.ndarray:
        x = codes.to(DEVICE)
        return (model.decode([(x, None)]) if tool == "encodec" else model.decode(x[None], [None])[0]).cpu().numpy()

    return call


def train(folder: Path, shape: str, precision: str, tool: str) -> Call:
    step = _training_step(folder, shape, [precision])
    return partial(step, _config(folder).codebooks_in_use)


def default_steps(folder: Path, shape: str, count: str, *settings: str) -> Call:
    """So many steps, which go through the recipe's bandwidths in turn."""
    step, codebooks = _training_step(folder, shape, settings), itertools.cycle(_config(folder).codebook_counts)
    if "compiled" in settings:
        step(next(codebooks))
    return lambda: [step(next(codebooks)) for _ in range(int(count))][-1]


def _training_step(folder: Path, shape: str, settings: Sequence[str]) -> Callable[[int], np.ndarray]:
    """AudioCraft's modules, in the order in which its compression solver calls them.

    The settings may include `bfloat16`, `channels-last` and `compiled`. The step takes the number of codebooks.
    """
    from tests.reference import peers

    config = _config(folder)
    torch.backends.cuda.matmul.allow_tf32 = True  # as XLA does
    model, adversary = peers.audiocraft_model(config.model), peers.adversary(config)
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    adversary.adversary.load_state_dict(load_file(folder / "judge"), strict=False)
    model, adversary, mel = (part.to(DEVICE).train() for part in (model, adversary, peers.mel_loss(24000)))
    if "channels-last" in settings:
        adversary.to(memory_format=torch.channels_last)
    if "compiled" in settings:
        # The balancer goes backward several times, and each scale of the discriminator has shapes of its own.
        torch._functorch.config.donated_buffer, torch._dynamo.config.cache_size_limit = False, 64
        for network in (model.encoder, model.decoder, adversary.adversary):
            network.compile(dynamic=False)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, (0.5, 0.9), fused=DEVICE == "cuda")
    balancer = peers.balancer()
    averages = [weight.detach().clone() for weight in model.parameters()]
    audio = torch.from_numpy(np.load(folder / f"audio-{shape}.npy"))
    reduced = partial(torch.autocast, DEVICE, torch.bfloat16, enabled="bfloat16" in settings)

    def call(codebooks: int) -> np.ndarray:
        model.set_num_codebooks(codebooks)
        x = audio.to(DEVICE)
        with reduced():
            result = model(x)
        decoded = result.x.float()  # There is no FFT in bfloat16.
        with reduced():
            adversary.train_adv(decoded, x)
        losses = {"waveform": torch.nn.functional.l1_loss(decoded, x), "mel": mel(decoded, x)}
        with reduced():
            losses["adversarial"], losses["feature"] = adversary(decoded, x)
        result.penalty.backward(retain_graph=True)
        balancer.backward(losses, decoded)
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_lerp_(averages, [weight.detach() for weight in model.parameters()], 0.01)
        return np.array([losses[name].item() for name in ("waveform", "mel")])

    return call


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[2] == "prepare":
        prepare(Path(sys.argv[1]))
    else:
        cases = {case.__name__: case for case in (encode, decode, train, default_steps)}
        serve(cases, device_bytes)

"""Record what the PyTorch packages compute, so that `make test` can compare without them.

.venv-reference/bin/python -m tests.reference.record
"""

import numpy as np
import torch
from safetensors.numpy import save_file

from tests.reference import peers
from tests.support.cases import ARCHITECTURES, JUDGED, RECORDED, real_audio


def save(name, weights, **outputs):
    outputs = {
        key: np.asarray(value.detach() if torch.is_tensor(value) else value, order="C")
        for key, value in outputs.items()
    }
    save_file({f"weights/{key}": value for key, value in weights.items()} | outputs, RECORDED / f"{name}.safetensors")


def record_codec(name, config):
    model = peers.randomise(peers.audiocraft_model(config) if config.plain_outer_blocks else peers.meta_model(config))
    audio = real_audio(config, 403, batch=2)
    peers.fit_codebooks(model, audio)
    outputs = {}
    for key, x in (("", audio), ("short_", audio[..., :3].copy())):
        latents = model.encoder(torch.from_numpy(x))
        codes = model.quantizer.vq.encode(latents)
        decoded = model.decoder(model.quantizer.vq.decode(codes))
        outputs |= {
            f"{key}audio": x,
            f"{key}latents": latents,
            f"{key}codes": codes.transpose(0, 1),
            f"{key}decoded": decoded,
        }
    weights = peers.arrays(model)
    if config.plain_outer_blocks:  # AudioCraft's quantizer; Meta's has a fault in this loss.
        latents = model.encoder(torch.from_numpy(audio))
        outputs["commitment"] = model.quantizer.train()(latents, model.frame_rate).penalty
    save(name, weights, **outputs)


def record_judges(config):
    clips = real_audio(config.model, config.clip_samples, batch=config.loss.reference_batch)
    original = torch.from_numpy(clips)
    decoded = (0.7 * original.roll(2, -1) + 0.01 * torch.randn_like(original)).requires_grad_()
    adversary = peers.adversary(config)
    discriminator = peers.randomise(adversary.adversary)
    weights = {key: value for key, value in peers.arrays(discriminator).items() if "spec_transform" not in key}
    losses = dict(zip(("adversarial", "feature"), adversary(decoded, original), strict=True))
    losses["waveform"] = torch.nn.functional.l1_loss(decoded, original)
    losses["mel"] = peers.mel_loss(config.model.sample_rate)(decoded, original)
    peers.balancer().backward(losses, decoded)
    logits, maps = discriminator(decoded[:1])
    outputs = {f"logits/{scale}": value for scale, value in enumerate(logits)}
    outputs |= {f"last_map/{scale}": value[-1] for scale, value in enumerate(maps)}
    losses["discriminator"] = adversary.train_adv(decoded, original)
    outputs |= {f"gradient/{key}": parameter.grad for key, parameter in discriminator.named_parameters()}
    outputs |= {f"loss/{key}": value for key, value in losses.items()}
    save("judges", weights, original=original, decoded=decoded, balanced=decoded.grad, **outputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    for item in ARCHITECTURES.items():
        record_codec(*item)
    record_judges(JUDGED)

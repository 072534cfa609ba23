"""Kyutai's own Mimi and transformers', behind one interface."""

import importlib.util
import os
import sys
import warnings
from unittest.mock import MagicMock

import torch

os.environ.setdefault("NO_TORCH_COMPILE", "1")  # Otherwise moshi needs a C++ compiler for its rotary positions.
# moshi imports this for its text tokenizer, which nothing here calls. It must not stay, or transformers would use it.
_stand_in = importlib.util.find_spec("sentencepiece") is None
if _stand_in:
    sys.modules["sentencepiece"] = MagicMock()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from moshi.models import get_mimi
if _stand_in:
    del sys.modules["sentencepiece"]

MIMI_WARNINGS = "ignore:::(torch|moshi|transformers|huggingface_hub).*"
"""They warn about their own deprecations."""


class Moshi:
    """Audio is [batch, channels, samples], latents [batch, dim, frames] and codes [batch, codebooks, frames]."""

    def __init__(self, path, config=None):
        """`path` is None for random weights. `config` is moshi's `mimi_config`, or None for the released model's."""
        self.model = get_mimi(path, config, num_codebooks=config["quantizer"]["n_q"] if config else 32)

    def latents(self, audio):
        return self.model.encode_to_latent(audio, quantize=False)

    def encode(self, audio):
        return self.model.encode(audio)

    def decode(self, codes):
        return self.model.decode(codes)


class Transformers:
    """The same for a folder of transformers."""

    def __init__(self, folder):
        import transformers

        self.model, report = transformers.MimiModel.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())

    def latents(self, audio):
        seen = []
        downsample = next(module for name, module in self.model.named_modules() if name.endswith("downsample"))
        with downsample.register_forward_hook(lambda module, given, result: seen.append(result)):
            self.encode(audio)
        return seen[0]

    def encode(self, audio):
        return self.model.encode(audio).audio_codes

    def decode(self, codes):
        return self.model.decode(codes).audio_values


@torch.no_grad()
def random_moshi(config, audio):
    """No parameter keeps a value that would hide a mix-up, and the codes lie among the latents of `audio`."""
    torch.manual_seed(0)
    peer = Moshi(None, config)
    for name, parameter in peer.model.named_parameters():
        if "layer_scale" in name:
            parameter.uniform_(0.2, 0.6)
        elif "norm" in name:
            parameter.add_(0.2 * torch.randn_like(parameter))
        else:
            # Larger than at the start of training, so that the latents follow the audio and not the biases.
            parameter.mul_(0.3 if "bias" in name else 1.7)
    peer.model.encoder.model[0].conv.conv.weight.mul_(10)
    latents = peer.latents(torch.from_numpy(audio))
    for part in (peer.model.quantizer.rvq_first, peer.model.quantizer.rvq_rest):
        residual = part.input_proj(latents).mT.flatten(0, 1)
        for layer in part.vq.layers:
            book = layer._codebook
            picks = residual[torch.randint(len(residual), (4, len(book.cluster_usage)))].mean(0)
            table = picks + 0.3 * residual.std(0) * torch.randn_like(picks)
            book.cluster_usage.uniform_(0.2, 4)
            book.embedding_sum.copy_(table * book.cluster_usage[:, None])
            book._initialized.fill_(1)
            residual = residual - table[torch.cdist(residual, table).argmin(1)]
    return peer

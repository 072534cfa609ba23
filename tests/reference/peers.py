"""The PyTorch packages' own modules, built from one of our configs."""

import importlib.util
import sys
import types
import warnings
from unittest.mock import MagicMock

import torch


def _import_audiocraft_lightly():
    """Its `__init__` files and some modules import a whole training stack that the parts compared here never call."""
    root = importlib.util.find_spec("audiocraft").submodule_search_locations[0]
    for name in ("", ".models", ".utils"):
        sys.modules[f"audiocraft{name}"] = package = types.ModuleType(f"audiocraft{name}")
        package.__path__ = [root + name.replace(".", "/")]
    for name in ("xformers", "colorlog", "dora", "dora.distrib", "dora.log"):
        sys.modules[name] = MagicMock(__spec__=importlib.util.spec_from_loader(name, None))
    sys.modules["dora.distrib"].rank, sys.modules["dora.distrib"].world_size = lambda: 0, lambda: 1


_import_audiocraft_lightly()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import encodec
    from audiocraft import adversarial, losses, modules, quantization
    from audiocraft.models.encodec import EncodecModel as AudioCraftModel


def seanet_arguments(network):
    return {
        "n_filters": network.filters,
        "n_residual_layers": network.residual_layers,
        "ratios": list(network.strides[::-1]),
        "norm": {"weight": "weight_norm", "group": "time_group_norm", "none": "none"}[network.norm],
        "kernel_size": network.kernel_size,
        "last_kernel_size": network.last_kernel_size,
        "residual_kernel_size": network.residual_kernel_size,
        "dilation_base": network.dilation_base,
        "causal": network.causal,
        "pad_mode": {"zero": "constant", "reflect": "reflect"}[network.padding],
        "true_skip": network.shortcut == "identity",
        "compress": network.compress,
        "lstm": network.lstm_layers,
    }


def _networks(package, config, encoder_extras=None, decoder_extras=None):
    ends = {"channels": config.channels, "dimension": config.latent_dim}
    output = {"trim_right_ratio": config.trim_right, "final_activation": "Tanh" if config.output_tanh else None}
    return (
        package.SEANetEncoder(**ends, **seanet_arguments(config), **encoder_extras or {}),
        package.SEANetDecoder(**ends, **seanet_arguments(config.decoder_config), **output, **decoder_extras or {}),
    )


def meta_model(config, name="unset"):
    quantizer = encodec.quantization.ResidualVectorQuantizer(config.latent_dim, config.codebooks, config.codebook_size)
    return encodec.EncodecModel(
        *_networks(encodec.modules, config), quantizer, list(config.bandwidths), config.sample_rate, config.channels,
        config.loudness_scale, config.segment_seconds, config.overlap, name,
    ).eval()  # fmt: skip


def audiocraft_model(config):
    plain = ({"disable_norm_outer_blocks": network.plain_outer_blocks} for network in (config, config.decoder_config))
    quantizer = quantization.ResidualVectorQuantizer(config.latent_dim, config.codebooks, bins=config.codebook_size)
    return AudioCraftModel(
        *_networks(modules, config, *plain), quantizer, int(config.frame_rate), config.sample_rate, config.channels,
        renormalize=config.loudness_scale,
    ).eval()  # fmt: skip


def adversary(config):
    """AudioCraft's discriminator with its losses and optimiser."""
    windows = list(config.discriminator.windows)
    discriminator = adversarial.MultiScaleSTFTDiscriminator(
        config.discriminator.filters, config.model.channels, n_ffts=windows, win_lengths=windows,
        hop_lengths=[window // 4 for window in windows], activation_params={"negative_slope": 0.3},
    )  # fmt: skip
    return adversarial.AdversarialLoss(
        discriminator,
        torch.optim.Adam(discriminator.parameters(), 3e-4, (0.5, 0.9)),
        adversarial.get_adv_criterion("hinge"),
        adversarial.get_real_criterion("hinge"),
        adversarial.get_fake_criterion("hinge"),
        adversarial.FeatureMatchingLoss(),
    )


def mel_loss(sample_rate):
    return losses.MultiScaleMelSpectrogramLoss(sample_rate, f_min=64, normalized=True, alphas=False)


def balancer():
    return losses.Balancer({"waveform": 0.1, "mel": 2.0, "adversarial": 4.0, "feature": 4.0})


@torch.no_grad()
def randomise(module):
    """No parameter keeps a value, such as a gain of one, that would hide a mix-up."""
    for name, parameter in module.named_parameters():
        parameter.mul_(1 + 0.2 * torch.randn_like(parameter)).add_(
            0.03 * torch.randn_like(parameter) * ("bias" in name)
        )
        if name.endswith("weight_g"):
            parameter.mul_(1.7)
    return module


@torch.no_grad()
def fit_codebooks(model, audio):
    """Codes near real residuals, so that the search has real choices to make."""
    # Random weights give latents that are mostly bias, among which float32 cannot tell codes apart. A trained
    # encoder's follow the audio, so this one gets a louder input and loses most of its offset.
    first, last = model.encoder.model[0].conv.conv, model.encoder.model[-1].conv
    getattr(first, "weight_g", first.weight).mul_(20)
    getattr(last.norm, "bias", last.conv.bias).sub_(0.9 * model.encoder(torch.from_numpy(audio)).mean((0, 2)))
    residual = model.encoder(torch.from_numpy(audio)).transpose(1, 2).flatten(0, 1)
    for layer in model.quantizer.vq.layers:
        book = layer._codebook
        picks = residual[torch.randint(len(residual), (4, len(book.embed)))]
        book.embed.copy_(picks.mean(0) + 0.3 * residual.std(0) * torch.randn_like(book.embed))
        book.cluster_size.uniform_(2, 40)
        book.embed_avg.copy_(book.embed * book.cluster_size[:, None])
        book.inited.fill_(1)
        residual = residual - book.embed[book.encode(residual)]
    return model


def arrays(module):
    return {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}

"""DAC against descript-audio-codec and transformers: their files here, ours there, and the quantizer in training."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import codec
from codec.config import resolve_model
from codec.families.dac import tensors
from codec.families.dac.model import DacConfig
from codec.module import initial_variables
from tests.reference.dac_peers import DAC, DAC_WARNINGS, Discriminator
from tests.reference.parity import PEER_WARNINGS
from tests.support.cases import assert_identical, real_audio, relative_error
from tests.support.dac_models import SMALL, random_dac

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(PEER_WARNINGS, DAC_WARNINGS)]


def new_descript(config):
    torch.manual_seed(0)
    dim = config.quantizer.codebook_dim
    sizes = config.latent_dim, config.decoder_width, list(config.upsampling), config.codebooks, config.codebook_size
    return DAC(config.filters, list(config.strides), *sizes, dim, sample_rate=config.sample_rate).eval()


def new_transformers(config):
    torch.manual_seed(0)
    settings = transformers.DacConfig(
        encoder_hidden_size=config.filters, downsampling_ratios=list(config.strides), hidden_size=config.latent_dim,
        decoder_hidden_size=config.decoder_width, upsampling_ratios=list(config.upsampling),
        n_codebooks=config.codebooks, codebook_size=config.codebook_size,
        codebook_dim=config.quantizer.codebook_dim, sampling_rate=config.sample_rate,
        hop_length=512,  # As some configs on the hub have it, whatever their strides.
    )  # fmt: skip
    return transformers.DacModel(settings).eval()


@torch.no_grad()
def randomised(peer):
    """No tensor keeps a start that could hide its misplacement, and the signal keeps its size through the layers."""
    for name, value in peer.named_parameters():
        if name.endswith("alpha"):
            value.uniform_(0.3, 3)
        elif name.endswith("bias"):
            value.normal_(0, 0.02)
        elif name.endswith("weight_g"):
            value.uniform_(0.4, 0.9).mul_(8 if name.startswith("encoder.block.0.") else 0.2 if "out_" in name else 1)
        elif name.endswith("codebook.weight"):
            value.normal_(0, 0.3)
        elif name.endswith(".weight"):
            value.normal_(0, (5 if value.shape[1] == 1 else 0.1 if "out_" in name else 0.6) / value[0].numel() ** 0.5)
    return peer


def from_pretrained(folder):
    loaded, report = transformers.DacModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded.eval()


def assert_same_codes(model, latents, ours, theirs):
    """Equal but for near-ties, each proven in float64, in under 0.5% of frames or in one. All are [frames, ...]."""
    params = jax.tree.map(lambda x: np.asarray(x, float), model.variables["params"]["quantizer"])

    def project(name, stage, x):
        kernel, gain, bias = (params[name][key][stage] for key in ("kernel", "gain", "bias"))
        return x @ (kernel * gain / np.linalg.norm(kernel, axis=0)) + bias

    differing = np.flatnonzero((ours != theirs).any(1))
    for frame in differing:
        stage, residual = np.flatnonzero(ours[frame] != theirs[frame])[0], latents[frame].astype(float)
        for earlier in range(stage):
            residual = residual - project("project_out", earlier, params["tables"][earlier, theirs[frame, earlier]])
        query, rows = project("project_in", stage, residual), params["tables"][stage]
        cosines = rows @ query / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
        assert abs(cosines[ours[frame, stage]] - cosines[theirs[frame, stage]]) < 1e-5
    assert len(differing) <= max(1, 0.005 * len(ours))
    return len(differing)


@torch.no_grad()
def assert_parity(model, peer, audio):
    """`audio` is [1, samples] of any length. It goes through the loaded model, with its windows and its CPU kernels."""
    padded = torch.nn.functional.pad(torch.from_numpy(audio), (0, -audio.shape[1] % model.config.hop))
    latents = peer.encoder(padded[None])
    codes = peer.quantizer(latents)[1]
    decoded = peer.decoder(peer.quantizer.from_codes(codes)[0])[0].numpy()
    latents, codes = latents[0].numpy(), codes[0].numpy()

    own_latents, heard = model.latents(audio), model.decode(codes)
    assert heard.shape == padded.shape
    # With an odd stride they give fewer samples. The end is compared on its own too, where a mean would hide it.
    heard = heard[:, : decoded.shape[1]]
    errors = relative_error(own_latents, latents), relative_error(heard, decoded)
    ties = assert_same_codes(model, latents.T, model.quantize(own_latents).T, codes.T)
    print(f"latents {errors[0]:.1e}, audio {errors[1]:.1e}, near-ties in {ties} of {codes.shape[1]} frames")
    assert max(*errors, relative_error(heard[:, -16:], decoded[:, -16:])) < 1e-4
    assert len(np.unique(codes[0])) > 3, "the codebook is not being exercised"
    assert np.abs(decoded).mean() < 0.8, "tanh is saturated, which would hide errors"


def check_both_tools(config, audio, folder, ok):
    """Each tool's own file is read here, and the result is exported to the other tool."""
    peer = randomised(new_descript(config))
    peer.save(folder / "theirs.pth", package=False)
    model = codec.load(folder / "theirs.pth")
    assert model.config == config
    assert_parity(model, peer, audio)
    ok("convert", folder / "theirs.pth", folder / "exported", "--to", "transformers")
    assert_parity(model, from_pretrained(folder / "exported"), audio)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder / "exported")
    assert (extractor.sampling_rate, extractor.hop_length) == (config.sample_rate, config.hop)

    peer = randomised(new_transformers(config))
    peer.save_pretrained(folder / "theirs")
    model = codec.load(folder / "theirs")
    assert model.config == config
    assert_parity(model, peer, audio)
    ok("convert", folder / "theirs", folder / "exported.pth")
    assert_parity(model, DAC.load(folder / "exported.pth", strict=True).eval(), audio)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["dac_16khz", "dac_24khz", "dac_44khz"])
def test_the_released_architectures_in_and_out(name, tmp_path, ok):
    config = resolve_model(name)
    check_both_tools(config, real_audio(config, 60 * config.hop - 7)[0], tmp_path, ok)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full_size) for seed in range(2, 6))])
def test_drawn_architectures_in_and_out(seed, tmp_path, ok):
    draw = random.Random(seed)
    strides = [draw.randint(2, 7) for _ in range(draw.randint(1, 3))]
    upsampling = draw.sample(strides, len(strides))
    config = DacConfig(
        sample_rate=draw.choice([8000, 16000, 22050]), filters=draw.randint(3, 8), strides=strides,
        decoder_strides=None if upsampling == strides[::-1] else upsampling,
        decoder_width=draw.randint(24, 50) if seed else 260,  # Wide enough for the convolution by tiles.
        latent_dim=draw.randint(5, 24), codebooks=draw.randint(1, 6), codebook_size=draw.choice([16, 64, 256]),
        quantizer={"codebook_dim": draw.randint(3, 8)},
    )  # fmt: skip
    check_both_tools(config, real_audio(config, 500 * config.hop - draw.randrange(config.hop))[0], tmp_path, ok)


def test_a_model_survives_descripts_own_saving_bit_for_bit(tmp_path, ok):
    model = random_dac(SMALL)
    ok("convert", model.save(tmp_path / "ours"), tmp_path / "ours.pth")
    DAC.load(tmp_path / "ours.pth", strict=True).save_to_folder(tmp_path / "latest", package=False)
    for source in ("latest", "latest/dac", "latest/dac/weights.pth"):
        assert_identical(codec.load(tmp_path / source).variables["params"], model.variables["params"])


def test_a_decoder_with_keys_of_its_own_is_the_same_in_both_tools(tmp_path, ok):
    model = random_dac(DacConfig(**SMALL.model_dump() | {"decoder": {"decoder_width": 8, "strides": [10]}}))
    ok("convert", source := model.save(tmp_path / "ours"), tmp_path / "ours.pth")
    ok("convert", source, tmp_path / "hf", "--to", "transformers")
    for peer in (DAC.load(tmp_path / "ours.pth", strict=True).eval(), from_pretrained(tmp_path / "hf")):
        assert_parity(model, peer, real_audio(SMALL, 2000)[0])


def test_descripts_other_files_are_named(tmp_path, refused):
    Discriminator(periods=[], fft_sizes=[64]).save(tmp_path / "discriminator.pth", package=False)
    assert "a discriminator, not a codec" in refused("info", tmp_path / "discriminator.pth")
    with torch.package.PackageExporter(str(tmp_path / "package.pth")) as package:
        package.extern("**")
        package.save_pickle("DAC", "DAC.pth", torch.nn.Linear(1, 1))
    assert "torch.package archive" in refused("info", tmp_path / "package.pth")
    DAC(2, [2], None, 4, [2], 2, 16, [4, 2]).save(tmp_path / "list.pth", package=False)
    assert "codebook_dim=[4, 2]" in refused("info", tmp_path / "list.pth")


def test_the_quantizers_losses_and_gradients_under_dropout_are_descripts(monkeypatch):
    model, peer, draw = random_dac(SMALL), new_descript(SMALL), np.random.default_rng(0)
    params = model.variables["params"]
    peer.load_state_dict({k: torch.tensor(v) for k, v in tensors.to_torch(SMALL, params, "descript").items()})
    latents, cotangent = draw.standard_normal((2, 4, 30, SMALL.latent_dim), np.float32)
    peer.quantizer.quantizer_dropout = 0.5
    monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor([2, 1, 1, 1]))  # Only the first half drops.
    given = torch.tensor(latents.mT, requires_grad=True)
    values, _, _, commitment, codebook = peer.quantizer.train()(given)
    ((values * torch.tensor(cotangent.mT)).mean() + 0.25 * commitment + codebook).backward()

    def loss(own, latents):
        result = SMALL.build_quantizer().apply({"params": own}, latents, jnp.array([2, 1, 3, 3]), method="quantize")
        own_losses = 0.25 * result.losses["commitment"] + result.losses["codebook"]
        return (result.values * cotangent).mean() + own_losses, result

    (by_weight, by_latent), result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params["quantizer"], latents)
    ours = tensors.to_torch(SMALL, params | {"quantizer": by_weight}, "descript")
    pairs = [(ours[f"quantizer.{name}"], value.grad) for name, value in peer.quantizer.named_parameters()]
    pairs += [(by_latent.mT, given.grad), (result.values.mT, values)]
    pairs += [(result.losses["commitment"], commitment), (result.losses["codebook"], codebook)]
    assert max(relative_error(actual, expected.detach().numpy()) for actual, expected in pairs) < 1e-5


def test_new_weights_are_drawn_as_descripts():
    config = DacConfig(filters=32, strides=(4,), decoder_width=256, latent_dim=128, codebooks=1)
    drawn = jax.jit(initial_variables, static_argnums=0)(config, jax.random.key(0, impl="rbg"))
    ours = tensors.to_torch(config, drawn["params"], "descript")
    for name, theirs in new_descript(config).state_dict().items():
        sizes = [np.sqrt(np.mean(np.square(value))) for value in (ours[name], theirs.numpy())]
        assert sizes[0] == pytest.approx(sizes[1], rel=0.15), name


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["dac_16khz", "dac_24khz", "dac_44khz"])
def test_released_weights(name):
    try:
        model = codec.load(f"descript/{name}")
    except codec.CodecError as error:
        if "hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))
    assert model.config == resolve_model(name)
    assert_parity(model, from_pretrained(f"descript/{name}"), real_audio(model.config, 3 * model.sample_rate)[0])

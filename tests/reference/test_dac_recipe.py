"""DAC's discriminators, losses and training step against descript's own."""

import re

import jax
import numpy as np
import pytest
import torch

from codec.config import resolve
from codec.data import augmentation
from codec.discriminators.ensemble import Ensemble
from codec.families.dac import tensors as dac_tensors
from codec.losses import adversarial
from codec.losses.log_mel import LogMelLoss
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.step import Step
from codec.training.layout import meshes
from parallel.mesh import to_host
from tests.reference import dac_peers
from tests.reference.dac_peers import AudioSignal
from tests.support.cases import assert_close, real_audio, relative_error
from tests.support.layouts import take

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(dac_peers.DAC_WARNINGS)]

TOLERANCE = 1e-4


def clips(sample_rate, samples, batch=2):
    """Speech, and a damaged copy with an offset, each [batch, 1, samples] in float64."""
    original = real_audio(resolve("tiny").model.model_copy(update={"sample_rate": sample_rate}), samples, batch)
    noise = np.random.default_rng(0).standard_normal(original.shape)
    return 0.7 * original + 0.01 * noise + 0.02, original.astype(float)


def their_discriminator(settings, sample_rate):
    """Descript's networks. They have no argument for their widths, so for smaller ones the layers are rebuilt."""
    periods = [choice for choice in settings.extra if choice.kind == "period"]
    banded = [choice for choice in settings.extra if choice.kind == "banded"]
    make = dac_peers.discriminators.WNConv2d
    widths = dict(zip((32, 128, 512, 1024), periods[0].widths, strict=False))

    def narrower(inputs, outputs, kernel_size, *arguments, **options):
        sizes = widths if kernel_size[1] == 1 else {32: banded[0].filters}
        return make(sizes.get(inputs, inputs), sizes.get(outputs, outputs), kernel_size, *arguments, **options)

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dac_peers.discriminators, "WNConv2d", narrower)
        network = dac_peers.Discriminator(
            [], [choice.period for choice in periods], [choice.window for choice in banded], sample_rate
        )
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if name.endswith("weight_g"):
                parameter.mul_(2 + torch.rand_like(parameter))
    return network


def our_discriminator(settings, tensors):
    """Our parameters from descript's tensors, or our gradients from theirs."""
    params = {}
    for name, tensor in tensors.items():
        index, layer, leaf = re.fullmatch(r"discriminators\.(\d+)\.(.*?)(?:\.0)?\.(\w+)", name).groups()
        layer = re.sub(r"band_convs\.(\d)\.", r"band_\1_conv_", layer).replace("conv_post", "output")
        kind, value = settings.extra[int(index)].kind, tensor.detach().numpy().copy()
        own = params.setdefault(f"{kind}_{index}", {}).setdefault(layer.replace("convs.", "conv_"), {})
        if leaf == "weight_v":
            # Their period discriminator has time as its height, and ours as its width.
            own["kernel"] = value.transpose((3, 2, 1, 0) if kind == "period" else (2, 3, 1, 0))
        else:
            own[{"weight_g": "gain", "bias": "bias"}[leaf]] = value.ravel()
    return params


def their_mel_loss(windows):
    """With the arguments of descript's released configs."""
    bands = dict(zip((32, 64, 128, 256, 512, 1024, 2048), (5, 10, 20, 40, 80, 160, 320), strict=True))
    limits = {"mel_fmin": [0] * len(windows), "mel_fmax": [None] * len(windows)}
    n_mels = [bands[window] for window in windows]
    return dac_peers.losses.MelSpectrogramLoss(n_mels, list(windows), pow=1.0, mag_weight=0.0, **limits)


@pytest.fixture
def float64(monkeypatch):
    """Both sides in float64, where rounding carries no value across a kink. Audiotools would cast to float32."""
    get_window, get_filters, load = AudioSignal.get_window, AudioSignal.get_mel_filters, AudioSignal.load_from_array

    def load_as_it_is(self, audio, *arguments, **options):
        load(self, audio, *arguments, **options)
        self.audio_data = audio

    monkeypatch.setattr(AudioSignal, "load_from_array", load_as_it_is)
    monkeypatch.setattr(AudioSignal, "get_window", staticmethod(lambda *given: get_window(*given).double()))
    monkeypatch.setattr(AudioSignal, "get_mel_filters", staticmethod(lambda **keys: get_filters(**keys).astype(float)))
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    ("preset", "samples"), [("dac_tiny", 999), pytest.param("dac_44khz", 4410, marks=pytest.mark.full_size)]
)
def test_the_discriminators_and_their_losses_are_descripts(preset, samples):
    config = resolve(preset)
    settings, rate = config.discriminator, config.model.sample_rate
    peer = their_discriminator(settings, rate)
    params = our_discriminator(settings, dict(peer.named_parameters()))
    audio = [x.astype(np.float32) for x in clips(rate, samples)]
    score = jax.jit(Ensemble(settings).apply)
    fake, real = (score({"params": params}, x.mT) for x in audio)

    with torch.no_grad():
        expected = peer(torch.from_numpy(audio[0]))
        gan, signals = dac_peers.losses.GANLoss(peer), [AudioSignal(x, rate) for x in audio]
        losses = dict(zip(("adversarial", "feature"), gan.generator_loss(*signals), strict=True))
        losses["discriminator"] = gan.discriminator_loss(*signals)
    errors = []
    for choice, (logits, maps), theirs in zip(settings.extra, fake, expected, strict=True):
        order = (0, 3, 2, 1) if choice.kind == "period" else (0, 2, 3, 1)
        errors += [relative_error(a, b.permute(order).numpy()) for a, b in zip([*maps, logits], theirs, strict=True)]
    for name, term in adversarial.terms(config.loss).items():
        errors.append(relative_error(sum(map(term, fake, real)), losses[name].item()))
    print(f"{len(errors) - 3} maps and 3 losses, the largest error {max(errors):.1e}")
    assert max(errors) < TOLERANCE
    if preset == "dac_44khz":
        assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 42_519_760


@pytest.mark.parametrize("sample_rate", [1600, 16000, 44100])
def test_the_mel_loss_is_descripts(sample_rate):
    loss, audio = LogMelLoss(sample_rate=sample_rate), [x.astype(np.float32) for x in clips(sample_rate, 4001)]
    audio[1][0, :, 1000:] = 0  # Silence meets the floor.
    expected = their_mel_loss(loss.windows)(*(AudioSignal(x, sample_rate) for x in audio))
    assert relative_error(jax.jit(loss)(*(x.mT for x in audio)), expected.item()) < TOLERANCE


class TheirTrainer:
    """Descript's modules under the weights and optimisers of their released configs, in float64.

    Their script updates the discriminator before it computes the generator's losses. Here both come first, as in ours.
    """

    def __init__(self, config):
        model, settings = config.model, config.optimizer
        self.config, self.discriminator = config, their_discriminator(config.discriminator, model.sample_rate).double()
        self.generator = dac_peers.DAC(
            model.filters, list(model.strides), model.latent_dim, model.decoder_width, list(model.upsampling),
            model.codebooks, model.codebook_size, model.quantizer.codebook_dim, 0.5, model.sample_rate,
        ).double()  # fmt: skip
        weights = [*self.generator.parameters(), *self.discriminator.parameters()]
        self.first = {weight: weight.detach().clone() for weight in weights}
        self.optimizers = [
            torch.optim.AdamW(self.generator.parameters(), settings.learning_rate, (0.8, 0.99)),
            torch.optim.AdamW(self.discriminator.parameters(), settings.discriminator_learning_rate, (0.8, 0.99)),
        ]
        self.schedules = [torch.optim.lr_scheduler.ExponentialLR(own, settings.rate_decay) for own in self.optimizers]

    def step(self, audio, draws):
        """Returns the losses. `draws` replace the random counts, of which descript's quantizer uses the first half."""
        rate, gan = self.config.model.sample_rate, dac_peers.losses.GANLoss(self.discriminator)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randint", lambda *_: torch.tensor(draws))
            output = self.generator(torch.from_numpy(audio))
        signals = AudioSignal(output["audio"], rate), AudioSignal(torch.from_numpy(audio), rate)
        losses = {name: output[f"vq/{name}_loss"] for name in ("commitment", "codebook")}
        losses["mel"] = their_mel_loss(self.config.loss.mel_windows)(*signals)
        losses["adversarial"], losses["feature"] = gan.generator_loss(*signals)
        weights = {"mel": 15, "feature": 2, "adversarial": 1, "commitment": 0.25, "codebook": 1}
        self.optimizers[0].zero_grad()
        sum(weight * losses[name] for name, weight in weights.items()).backward()
        self.optimizers[1].zero_grad()
        losses["discriminator"] = gan.discriminator_loss(*signals)
        losses["discriminator"].backward()
        torch.nn.utils.clip_grad_norm_(self.generator.parameters(), 1000)
        torch.nn.utils.clip_grad_norm_(self.discriminator.parameters(), 10)
        for own in (*self.optimizers, *self.schedules):
            own.step()
        return {f"loss/{name}": value.item() for name, value in losses.items()}

    def as_ours(self, read):
        """What `read` takes from each parameter of the generator and of the discriminator, in our trees."""
        tensors = {name: read(value).detach().numpy().copy() for name, value in self.generator.named_parameters()}
        generator = dac_tensors.variables_from(self.config.model, tensors, "descript", "the peer")["params"]
        tensors = {name: read(value) for name, value in self.discriminator.named_parameters()}
        return generator, our_discriminator(self.config.discriminator, tensors)


def test_the_gradients_of_a_step_and_the_weights_after_three_are_descripts(float64):
    # The clips end before the samples that descript's decoder loses. The rate falls fast enough to be seen.
    keys = ["data.clip_seconds=0.09875", "train.batch_size=6", "optimizer.rate_decay=0.9", "train.precision=float64"]
    config = resolve("dac_tiny", [*keys, "mesh.data=1"])
    peer, step = TheirTrainer(config), Step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)
    first = peer.as_ours(lambda weight: weight)
    usage = np.ones((config.model.codebooks, config.model.codebook_size))
    variables = {"params": first[0], "ema": {"quantizer": {"usage": usage}}}
    current = jax.jit(state.assemble, static_argnums=0)(config, variables, first[1])
    for number, audio in enumerate(np.split(4 * clips(8000, config.clip_samples, 18)[1], 3), 1):
        counts = np.asarray(step.draw(current, number).active)
        assert counts.min() < config.model.codebooks
        expected = peer.step(audio, [*counts[:3], 1, 1, 1])
        current, metrics = to_host(take(step, current, number, audio.mT.astype(np.float32)))
        assert_close({name: metrics[name] for name in expected}, expected, TOLERANCE)
        if number == 1:
            # After one step, Adam's first moment is the clipped gradient times a constant.
            moments = current.generator_optimizer[0].mu, current.discriminator_optimizer[0].mu
            gradients = jax.tree.map(lambda mu: mu / (1 - 0.8), moments), peer.as_ours(lambda weight: weight.grad)
            assert_close(*gradients, TOLERANCE, floor=1e-9)
    our_change = jax.tree.map(np.subtract, (current.generator, current.discriminator), first)
    changes = our_change, peer.as_ours(lambda weight: weight - peer.first[weight])
    for name, pair in {"gradients": gradients, "changes": changes}.items():
        print(f"{name}: the largest error {max(jax.tree.leaves(jax.tree.map(relative_error, *pair))):.1e}")
    assert_close(*changes, TOLERANCE, floor=1e-9)


@pytest.mark.parametrize(("sample_rate", "seconds"), [(16000, 0.38), (44100, 0.38), (24000, 2.03)])
def test_a_clips_loudness_is_that_of_audiotools(sample_rate, seconds):
    for clip in clips(sample_rate, round(seconds * sample_rate), batch=3)[1].astype(np.float32):
        expected = AudioSignal(clip[None], sample_rate).loudness().item()
        assert augmentation.lufs(clip.T, sample_rate) == pytest.approx(expected, abs=0.01)

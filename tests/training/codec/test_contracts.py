"""A user's class that breaks its interface is named before the run starts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import codec
from codec import extend
from codec.config import resolve
from codec.losses.objective import objective_of
from codec.training.codec import contracts
from tests.support.cases import random_model, real_audio, relative_error
from tests.support.extensions import Levels, Shallow

SHALLOW = {"family": "shallow", "sample_rate": 8000, "latent_dim": 2, "codebooks": 2, "codebook_size": 8}


def config_with(*overrides, **model):
    return resolve("tiny", overrides, {"model": None}, {"model": SHALLOW | {"bandwidths": []} | model})


def warnings_of(config, losses=None):
    said = []
    contracts.check(config, objective_of(config, losses), said.append)
    return said


def quantizer_with(**methods):
    extend.register("trial")(type("Trial", (Levels,), methods))
    return config_with(quantizer={"kind": "trial"})


def altered(change):
    return lambda self, *arguments: change(Levels.quantize(self, *arguments))


@pytest.fixture(autouse=True)
def forget_the_trials():
    yield
    for registry in extend._REGISTRIES.values():
        registry._classes.pop("trial", None)


def test_sound_classes_pass():
    config = config_with(
        "discriminator.extra=[{kind: waves}]", "loss.extra=[{kind: slope}]", quantizer={"kind": "levels"}
    )
    assert warnings_of(config) == []


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"quantize": altered(tuple)}, "must return extend.Quantization"),
        ({"quantize": altered(lambda q: q._replace(codes=q.codes.mT))}, "codes of shape"),
        ({"quantize": altered(lambda q: q._replace(codes=2 * q.codes))}, "outside 0 to 7"),
        ({"quantize": altered(lambda q: q._replace(losses={"mel": 1.0}))}, "must not name a loss mel"),
        ({"quantize": lambda self, x, *rest: Levels.quantize(self, x - x.mean(1, keepdims=True), *rest)}, "on its own"),
        ({"quantize": altered(lambda q: q._replace(values=2 * q.values))}, "must decode codes to the values"),
        ({"update": lambda self, state, *_: extend.Update({})}, "the whole state"),
        ({"start": lambda *_: None}, "from start"),
    ],
)
def test_a_quantizers_fault_is_named(methods, message):
    with pytest.raises(codec.CodecError, match=message):
        warnings_of(quantizer_with(**methods))


def test_a_code_outside_the_codebook_is_never_written():
    model = random_model(quantizer_with(quantize=altered(lambda q: q._replace(codes=q.codes + 8))).model)
    with pytest.raises(codec.CodecError, match="outside"):
        model.compress(np.ones((1, 100), np.float32))


def test_a_loss_that_sums_is_warned_of():
    (warning,) = warnings_of(config_with(), {"total": (jnp.vdot, 1)})
    assert "total is not a mean" in warning


def family_with(reach):
    class Wide(extend.Layer):
        @property
        def reach(self):
            return reach

        @nn.compact
        def __call__(self, x, lengths=None):
            return nn.Conv(2, (3,), padding="CAUSAL")(x)

    @extend.register("trial")
    class Trial(Shallow):
        def encoder_layers(self):
            return [*super().encoder_layers(), Wide(name="wide")]

    return config_with(family="trial")


def test_a_layer_must_state_its_reach_and_keep_its_past_to_stream():
    with pytest.raises(codec.CodecError, match="wide looks further"):
        warnings_of(family_with((1, 0)))
    config = family_with((2, 0))
    assert warnings_of(config) == []
    with pytest.raises(codec.CodecError, match="wide looks back"):
        random_model(config.model).encoder_stream().push(np.zeros((1, 100), np.float32))


@pytest.mark.parametrize("stride", [1, 4], ids=["all at the frame rate", "none at the frame rate"])
def test_a_network_codes_with_its_layers_at_one_rate(stride):
    @extend.register("trial")
    class Trial(Shallow):
        def encoder_layers(self):
            return [extend.Conv(self.latent_dim, 2 * self.stride, self.stride, name="frames")]

        def decoder_layers(self):
            return [extend.Upsample(self.channels, self.stride, name="samples")]

    model = random_model(config_with(family="trial", stride=stride).model)
    audio = real_audio(model.config, 2000)
    assert (
        relative_error(model.decode(model.encode(audio)), jax.jit(model.module.apply)(model.variables, audio.mT).mT)
        < 1e-5
    )


def test_a_discriminator_must_give_feature_maps_and_a_field_must_be_hashable():
    register = extend.register("trial")
    register(type("Trial", (extend.Discriminator,), {"__call__": nn.compact(lambda self, x: nn.Dense(1)(x))}))
    with pytest.raises(codec.CodecError, match="list of feature maps"):
        warnings_of(config_with("discriminator.extra=[{kind: trial}]"))
    with pytest.raises(codec.CodecError, match=r"sizes.*tuple"):
        register(type("Trial", (Shallow,), {"__annotations__": {"sizes": list[int]}, "__module__": __name__}))

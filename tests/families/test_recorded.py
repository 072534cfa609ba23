"""Parity with outputs of the PyTorch packages, recorded by tests/reference/record.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import codec
from codec.discriminators.ensemble import Ensemble
from codec.families.encodec import tensors
from codec.losses import balancer
from codec.losses.objective import objective_of
from codec.training.codec import chain, state
from parallel import Context
from parallel.pipeline import blocks
from tests.support.cases import ARCHITECTURES, JUDGED, RECORDED, assert_close, relative_error


def under(prefix, recorded):
    return {key.removeprefix(prefix): value for key, value in recorded.items() if key.startswith(prefix)}


@pytest.mark.parametrize("length", ["", "short_"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_latents_codes_and_audio_are_the_references(name, length):
    config, recorded = ARCHITECTURES[name], load_file(RECORDED / f"{name}.safetensors")
    model = codec.Model(config, tensors.from_torch(config, under("weights/", recorded)))
    audio = recorded[f"{length}audio"]

    def parts(module, audio):
        latents = module.encoder(audio)
        quantized = module.quantizer(latents)
        return latents, quantized, module.decoder(quantized.values)

    latents, quantized, decoded = jax.jit(lambda x: model.module.apply(model.variables, x, method=parts))(audio.mT)
    assert relative_error(latents.mT, recorded[f"{length}latents"]) < 1e-4
    np.testing.assert_array_equal(quantized.codes.mT, recorded[f"{length}codes"])
    assert relative_error(decoded.mT, recorded[f"{length}decoded"]) < 1e-4
    if f"{length}commitment" in recorded:
        assert relative_error(quantized.commitment, recorded["commitment"]) < 1e-4

    encoded = model.encode(audio, model.bandwidths[-1])
    np.testing.assert_array_equal(encoded.codes, recorded[f"{length}codes"])
    assert relative_error(model.decode(encoded), recorded[f"{length}decoded"][..., : audio.shape[-1]]) < 1e-4


@pytest.fixture(scope="module")
def judges():
    recorded = load_file(RECORDED / "judges.safetensors")
    return recorded, tensors.discriminator_from_torch(state.shapes(JUDGED).discriminator, under("weights/", recorded))


def test_discriminator_is_audiocrafts(judges):
    recorded, params = judges
    discriminator = Ensemble(JUDGED.discriminator)
    for scale, (logits, maps) in enumerate(
        jax.jit(discriminator.apply)({"params": params}, recorded["decoded"][:1].mT)
    ):
        assert relative_error(np.moveaxis(logits, -1, 1), recorded[f"logits/{scale}"]) < 1e-4
        assert relative_error(np.moveaxis(maps[-1], -1, 1), recorded[f"last_map/{scale}"]) < 1e-4


def test_losses_and_balanced_gradient_are_audiocrafts(judges):
    recorded, params = judges
    weights = objective_of(JUDGED).in_use(adversarial=True)
    whole = chain.build(JUDGED, chain.Phase.ADVERSARIAL)
    tail = whole[[block.name for block in whole].index("balancer") :]

    @jax.jit
    def judge(norms):
        scales = balancer.multipliers(norms, weights, JUDGED.loss.reference_batch)
        context = Context(chain.Batch(jnp.asarray(recorded["original"].mT), None), chain.Shared(*[None] * 4, scales))
        return blocks.run(
            tail, chain.by_block({"discriminator": params}), jnp.asarray(recorded["decoded"].mT), context
        )[1](None)

    result = judge(
        balancer.update(balancer.empty(weights), judge(balancer.empty(weights)).report["balancer"]["norms"], 0.999)
    )
    assert_close(chain.total_losses(result.report), under("loss/", recorded), 1e-4, floor=0)
    assert relative_error(result.cotangent.mT, recorded["balanced"]) < 1e-4
    expected = tensors.discriminator_from_torch(params, under("gradient/", recorded))
    assert_close(chain.by_network(result.grads)["discriminator"], expected, 1e-4, floor=1e-2)

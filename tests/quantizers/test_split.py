"""The split quantizer alone."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codec.config import resolve
from codec.config.schema import QuantizerConfig
from codec.errors import CodecError
from codec.quantizers.interface import TrainingStep
from codec.quantizers.residual import ResidualQuantizer
from codec.quantizers.split import PARTS, SplitQuantizer
from tests.support.cases import assert_close, assert_identical, relative_error

QUANTIZER = SplitQuantizer(3, 8, 6, codebook_dim=4)
BATCH, KEY = 64, jax.random.key(0)
LATENTS = np.random.default_rng(0).standard_normal((BATCH, 5, 6), np.float32)
ALL, MIXED = np.full(BATCH, 3, np.int32), np.arange(BATCH, dtype=np.int32) % 3 + 1


@cache
def fitted():
    def build():
        variables = QUANTIZER.init(KEY, jnp.array(LATENTS), jnp.array(ALL), method="quantize")
        return QUANTIZER.start(variables, KEY, jnp.array(LATENTS).reshape(-1, 6), False)

    return jax.tree.map(np.asarray, jax.jit(build)())


@partial(jax.jit, static_argnames="skip_share")
def quantize(variables, latents, active, first=0, skip_share=0.0, semantic_commitment=1.0):
    positions = first + jnp.arange(len(latents))
    step = TrainingStep(jax.random.split(KEY), positions, BATCH, active.max(), skip_share, semantic_commitment)
    return QUANTIZER.apply(variables, latents, active, step, method="quantize")


@jax.jit
def update(variables, statistics):
    return QUANTIZER.update({name: variables[name] for name in ("codebook", "ema")}, statistics, QuantizerConfig())


def by_hand(part):
    """A part's projected latents, their sums after each stage as [stages, batch, frames, dim], and its way back."""
    params = fitted()["params"]
    projected, total, sums = LATENTS @ params[f"project_in_{part}"]["kernel"], 0, []
    for table in fitted()["codebook"][part]["centroids"]:
        total = total + table[np.square((projected - total)[..., None, :] - table).sum(-1).argmin(-1)]
        sums.append(total)
    return projected, np.stack(sums), params[f"project_out_{part}"]["kernel"]


def test_both_parts_code_the_same_latents_and_each_example_has_its_own_count():
    (first, semantic, first_out), (rest, acoustic, rest_out) = map(by_hand, PARTS)
    added = np.concatenate([np.zeros_like(semantic), acoustic])[MIXED - 1, np.arange(BATCH)]
    result = quantize(fitted(), LATENTS, MIXED)
    assert relative_error(result.values, semantic[0] @ first_out + added @ rest_out) < 1e-5

    errors = np.concatenate([np.square(first - semantic), np.square(rest - acoustic)]).mean((2, 3))
    commitment = np.mean([errors[:count, row].mean() for row, count in enumerate(MIXED)])
    assert result.losses["commitment"] == pytest.approx(commitment, rel=1e-5)
    weaker = quantize(fitted(), LATENTS, MIXED, semantic_commitment=0.25).losses["commitment"]
    assert weaker == pytest.approx(commitment - 0.75 * np.mean(errors[0] / MIXED), rel=1e-5)


def test_gradients_pass_straight_through_the_parts_in_use():
    params = fitted()["params"]
    first, rest = ((params[f"project_in_{p}"]["kernel"] @ params[f"project_out_{p}"]["kernel"]).sum(1) for p in PARTS)
    slope = jax.jit(jax.grad(lambda x: quantize(fitted(), x, MIXED).values.sum()))(LATENTS)
    assert relative_error(slope[:, 0], first + (MIXED > 1)[:, None] * rest) < 1e-5


def test_each_part_of_each_example_is_skipped_on_its_own_and_still_teaches_the_codebooks():
    (first, semantic, first_out), (rest, acoustic, rest_out) = map(by_hand, PARTS)
    outcomes = np.stack([a @ first_out + b @ rest_out for a in (semantic[0], first) for b in (acoustic[-1], rest)])
    skipping, plain = quantize(fitted(), LATENTS, ALL, skip_share=0.5), quantize(fitted(), LATENTS, ALL)
    matches = np.abs(outcomes - np.asarray(skipping.values)).max((2, 3)) < 1e-5
    assert (matches.sum(0) == 1).all() and (matches.sum(1) >= 8).all()
    assert_close(skipping[1:], plain[1:], 1e-6)

    second_half = quantize(fitted(), LATENTS[32:], ALL[32:], first=32, skip_share=0.5)
    assert relative_error(second_half.values, skipping.values[32:]) < 1e-6


def test_the_residual_quantizer_skips_too_and_others_refuse():
    quantizer = ResidualQuantizer(1, 8, 6)
    variables = {"codebook": {"centroids": LATENTS[None, :8, 0]}}
    step = TrainingStep(jax.random.split(KEY), jnp.arange(BATCH), BATCH, jnp.array(1), 0.25)
    values = jax.jit(lambda *given: quantizer.apply(variables, *given, step, method="quantize"))(LATENTS, ALL // 3)[0]
    assert 8 <= (values == LATENTS).all((1, 2)).sum() <= 24
    with pytest.raises(CodecError, match="fsq cannot be skipped"):
        resolve("tiny", ["model.quantizer.kind=fsq", "quantizer.skip_share=0.5"])


def test_the_kmeans_batch_again_barely_moves_the_centroids():
    updated = update(fitted(), quantize(fitted(), LATENTS, ALL).statistics)
    assert_close(updated.state["codebook"], fitted()["codebook"], 2e-3)


def test_a_batch_of_one_codebook_leaves_the_acoustic_part_alone():
    result = quantize(fitted(), 2 * LATENTS, ALL // 3)
    state = update(fitted(), result.statistics).state
    assert np.isfinite(result.losses["commitment"])
    for name in ("codebook", "ema"):
        assert_identical(state[name]["acoustic"], fitted()[name]["acoustic"])
    assert (state["codebook"]["semantic"]["centroids"] != fitted()["codebook"]["semantic"]["centroids"]).any()


@pytest.mark.parametrize("part", PARTS)
def test_a_dead_code_is_replaced_by_a_projected_frame_and_survives_the_next_update(part):
    variables = jax.tree.map(np.copy, fitted())
    variables["codebook"][part]["centroids"][0, 0] = 100
    variables["ema"][part]["usage"][0, 0], variables["ema"][part]["sums"][0, 0] = 1e-4, 1e-2
    updated = update(variables, quantize(variables, LATENTS, ALL).statistics)
    replacement = updated.state["codebook"][part]["centroids"][0, 0]
    assert updated.metrics["replaced"] == 1 and updated.restarted[part]["centroids"][0, 0]
    assert np.abs(by_hand(part)[0] - np.asarray(replacement)).max(-1).min() < 1e-5

    variables |= updated.state
    later = update(variables, quantize(variables, LATENTS, ALL).statistics).state
    assert relative_error(later["codebook"][part]["centroids"][0, 0], replacement) < 0.05

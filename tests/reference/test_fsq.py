"""Finite scalar quantization against vector-quantize-pytorch."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from codec.quantizers.fsq import FiniteScalarQuantizer
from tests.support.cases import relative_error

with warnings.catch_warnings(action="ignore"):
    from vector_quantize_pytorch import FSQ

pytestmark = pytest.mark.reference


@pytest.mark.parametrize(("levels", "groups"), [((8, 5, 5, 5), 3), ((3, 4), 1), ((7, 6, 8), 8)])
def test_codes_values_and_gradients_are_theirs(levels, groups):
    torch.manual_seed(0)
    theirs = FSQ(list(levels), dim=32, num_codebooks=groups, keep_num_codebooks_dim=True)
    ours = FiniteScalarQuantizer(groups, int(np.prod(levels)), 32, levels)
    layers = {"project_in": theirs.project_in, "project_out": theirs.project_out}
    params = {
        name: {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}
        for name, layer in layers.items()
    }
    latents = (3 * torch.randn(2, 100, 32)).requires_grad_()
    values, codes = theirs(latents)
    values.square().sum().backward()

    def quantize(latents):
        result = ours.apply({"params": params}, latents, jnp.full(2, groups), method="quantize")
        return jnp.square(result.values).sum(), result

    gradient, result = jax.grad(quantize, has_aux=True)(jnp.asarray(latents.detach().numpy()))
    assert len(np.unique(codes.numpy())) > 10
    np.testing.assert_array_equal(result.codes, codes.numpy())
    assert relative_error(result.values, values.detach().numpy()) < 1e-5
    assert relative_error(ours.apply({"params": params}, result.codes, method="decode"), values.detach().numpy()) < 1e-5
    assert relative_error(gradient, latents.grad.numpy()) < 1e-5

"""Small DACs with random weights, for the tests with and without PyTorch."""

from functools import cache

import jax
import numpy as np

import codec
from codec.families.dac.model import DacConfig
from tests.support.cases import random_model

SMALL = DacConfig(
    sample_rate=8000, filters=2, strides=(2, 5), decoder_width=12, latent_dim=6, codebooks=3, codebook_size=16,
    quantizer={"codebook_dim": 4},
)  # fmt: skip


@cache
def random_dac(config, seed=0):
    """Every tensor random. The gains keep the signal's size, and Snake's frequencies have both signs."""
    random = np.random.default_rng(seed)

    def adjusted(path, value):
        names = [key.key for key in path]
        if names[-1] == "alpha":
            return np.float32(random.uniform(0.3, 3, value.shape) * random.choice([-1, 1, 1, 1], value.shape))
        if names[-1] == "tables":
            return 10 * value
        if names[-1] == "gain":
            small = {"pointwise": 0.15, "project_out": 0.1, "output": 0.4}
            return value * np.float32(4 if names[1:3] == ["encoder", "input"] else small.get(names[-2], 0.6))
        return value

    return codec.Model(config, jax.tree.map_with_path(adjusted, random_model(config, seed).variables))

"""`make test-accelerator` loads this file and not the one above it, which would choose the CPU."""

import jax
import pytest


@pytest.fixture(autouse=True, scope="session")
def accelerator():
    if jax.default_backend() == "cpu":
        pytest.exit("JAX has no GPU or TPU here. Install it for one with EXTRA=cuda12, cuda13 or tpu.", returncode=1)
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        pytest.exit("These tests compare with the CPU, so add it to JAX_PLATFORMS.", returncode=1)

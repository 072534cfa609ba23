"""The layout never changes the result."""

import jax
import pytest

from codec.training import layout
from codec.training.chain import Phase
from codec.training.step import Step
from tests.layouts import assert_same_as_one_device, config_for, on_one_device, step_for

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("data", "microbatches", "precision"),
    [
        (4, 1, "float32"),
        (2, 2, "float64"),
        pytest.param(4, 1, "float64", marks=slow),
        pytest.param(2, 2, "float32", marks=slow),
    ],
)
def test_shards_and_microbatches_take_the_step_of_one_device(data, microbatches, precision):
    config = config_for(f"mesh.data={data}", f"mesh.microbatches={microbatches}", f"train.precision={precision}")
    assert_same_as_one_device(step_for(config))


@slow
def test_the_comparison_fails_without_the_codebooks_pmean(monkeypatch):
    on_one_device("float32")
    config, pmean = config_for("mesh.data=4"), jax.lax.pmean
    statistics = (config.model.codebooks, config.model.codebook_size)

    def all_but_the_codebook(tree, axis):
        return jax.tree.map(lambda x: x if x.shape[:2] == statistics else pmean(x, axis), tree)

    monkeypatch.setattr(jax.lax, "pmean", all_but_the_codebook)
    with pytest.raises(AssertionError, match="codebook change"):
        assert_same_as_one_device(Step(config, layout.mesh_for(config), Phase.ADVERSARIAL))

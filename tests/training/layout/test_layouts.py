"""The layout never changes the result."""

import jax
import pytest

from codec.config import resolve
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from tests.support.layouts import assert_same_as_one_device, config_for, on_one_device, step_for

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("data", "microbatches", "precision"),
    [(4, 1, "float32"), pytest.param(2, 2, "float64", marks=slow), pytest.param(4, 1, "float64", marks=slow)],
)
def test_shards_and_microbatches_take_the_step_of_one_device(data, microbatches, precision):
    config = config_for(f"mesh.data={data}", f"mesh.microbatches={microbatches}", f"train.precision={precision}")
    assert_same_as_one_device(step_for(config))


@slow
def test_sharded_moments_take_the_step_of_one_device():
    step = step_for(config_for("mesh.data=4", "mesh.shard_optimizer=true", "train.precision=float64"))
    assert_same_as_one_device(step)
    assert step.shardings.generator_optimizer[0].nu["encoder"]["lstm"]["hidden_kernel_0"].shard_shape((16, 64)) == (
        16,
        16,
    )


@pytest.mark.parametrize(
    ("data", "stages", "microbatches", "precision"),
    [
        (2, 2, 2, "float64"),
        pytest.param(2, 2, 2, "float32", marks=slow),
        *(pytest.param(*shape, "float64", marks=slow) for shape in [(1, 2, 4), (1, 4, 8), (2, 4, 2), (1, 3, 1)]),
    ],
)
def test_a_pipeline_takes_the_step_of_one_device(data, stages, microbatches, precision):
    mesh = f"mesh.data={data}", f"mesh.stages={stages}", f"mesh.microbatches={microbatches}"
    assert_same_as_one_device(step_for(config_for(*mesh, f"train.precision={precision}")))


@slow
def test_gpipe_with_cuts_around_the_quantizer_and_the_balancer_does_too():
    cuts = "mesh.cuts=[quantizer,decoder/input,balancer,reconstruction,discriminator/scale_1]"
    assert_same_as_one_device(step_for(config_for("mesh.stages=6", "mesh.microbatches=4", "mesh.schedule=gpipe", cuts)))


@slow
@pytest.mark.parametrize(("stages", "limit"), [(2, 1.1), (3, 1.1), (4, 1.35), (6, 1.12), (8, 1.45)])
def test_the_24khz_step_is_cut_evenly(stages, limit):
    """The discriminator's five scales are large blocks, which 4, 6 or 8 stages cannot share evenly."""
    config = resolve("encodec_24khz", ["mesh.data=1", f"mesh.stages={stages}", "mesh.microbatches=64"])
    assert step_for(config).pipeline.plan.imbalance <= limit


@slow
def test_the_comparison_fails_without_the_codebooks_pmean(monkeypatch):
    on_one_device("float32")
    config, pmean = config_for("mesh.data=4"), jax.lax.pmean
    statistics = (config.model.codebooks, config.model.codebook_size)

    def all_but_the_codebook(tree, axis):
        return jax.tree.map(lambda x: x if x.shape[:2] == statistics else pmean(x, axis), tree)

    monkeypatch.setattr(jax.lax, "pmean", all_but_the_codebook)
    with pytest.raises(AssertionError, match="codebook change"):
        assert_same_as_one_device(build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL))

"""The interleaved schedule, on the codec's step."""

import pytest

from codec.config import resolve
from codec.errors import CodecError
from codec.training.layout import meshes
from tests.support.layouts import assert_same_as_one_device, config_for, step_for

INTERLEAVED = "mesh.schedule=interleaved"


@pytest.mark.slow
@pytest.mark.parametrize(("data", "stages", "chunks", "microbatches"), [(2, 2, 2, 4), (1, 3, 3, 8)])
def test_an_interleaved_pipeline_takes_the_step_of_one_device(data, stages, chunks, microbatches):
    mesh = f"mesh.data={data}", f"mesh.stages={stages}", f"mesh.chunks={chunks}", f"mesh.microbatches={microbatches}"
    step = step_for(config_for(*mesh, INTERLEAVED, "train.precision=float64"))
    assert_same_as_one_device(step)
    assert len(step.pipeline.plan.chunks) == stages * chunks


@pytest.mark.slow
def test_interleaving_takes_a_fifth_off_the_idle_share_of_the_24khz_step():
    def plan(*overrides):
        config = resolve("encodec_24khz", ["mesh.data=1", "mesh.stages=4", "mesh.microbatches=8", *overrides])
        return step_for(config).pipeline.plan

    plain, interleaved = plan(), plan(INTERLEAVED)
    assert plain.idle_share < 0.41
    assert interleaved.idle_share <= 0.8 * plain.idle_share


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.chunks=2"], "mesh.chunks: .* need the schedule interleaved, not 1f1b"),
        ([INTERLEAVED, "mesh.chunks=40"], r"mesh.chunks: .* cannot give a stage 40 chunks. Use at most \d+"),
        ([INTERLEAVED, "mesh.cuts=[quantizer]"], "mesh.cuts: 4 chunks on 2 stages need 3 cuts"),
    ],
)
def test_impossible_chunks_are_refused_before_anything_is_traced(overrides, message):
    with pytest.raises(CodecError, match=message):
        meshes.mesh_for(config_for("mesh.stages=2", *overrides))

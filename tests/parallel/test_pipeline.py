"""The pipeline engine, on chains that are not a codec."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import gpt_pipeline
from parallel import Backward, Block, Context, Output, ParallelError, Pipeline, block, make_mesh
from parallel.pipeline import flops
from tests.support.cases import assert_close, assert_identical


def test_flops_match_xla_count_scans_in_full_and_skip_dead_code():
    x, kernel = np.ones((4, 32, 50), np.float32), np.ones((32, 32, 5), np.float32)
    gradient = jax.grad(lambda k, x: jnp.square(jax.lax.conv(x, k, (1,), "VALID") @ jnp.ones((46, 64))).sum())
    expected = jax.jit(gradient).lower(kernel, x).cost_analysis()["flops"]
    assert flops.count(jax.make_jaxpr(gradient)(kernel, x)) == pytest.approx(expected, rel=0.02)

    def repeated(m):
        return jax.lax.scan(lambda c, _: (jax.jit(lambda c: (c @ m, c @ c @ c))(c)[0], None), m, length=7)[0]

    assert flops.count(jax.make_jaxpr(repeated)(np.ones((8, 8), np.float32))) == 7 * 2 * 8**3


def _spread(params, batch, context):
    hidden = jnp.tanh(batch["x"] @ params["w"])
    mixed = {
        "wide": hidden,
        "ids": hidden.argmax(-1) + 2**30,
        "mask": hidden > 0,
        "key": jax.random.key(3),
        "none": hidden[:, :0],
    }
    return Output(
        mixed, jnp.mean(hidden**2), {"positive": jnp.sum(hidden > 0), "mean": context.shared + hidden.mean(0)}
    )


def _look_up(params, x, context):
    noise = jax.random.normal(x["key"], (5,))
    return (
        params["table"][x["ids"] - 2**30 + params["offset"]] * (x["wide"] * x["mask"]).sum(-1, keepdims=True) + noise,
    )


def _reverse_gradient(params, x, context):
    return x, lambda cotangent: Backward(None, (-2 * cotangent[0],), report=jnp.square(x[0]).mean())


def _score(params, x, context):
    return Output(None, jnp.mean(jnp.square(x[0] @ params - context.batch["y"])))


CHAIN = [
    block("spread", _spread),
    block("look_up", _look_up),
    Block("reverse", _reverse_gradient),
    block("score", _score),
]
_draw = np.random.default_rng(0).standard_normal
PARAMS = {
    "spread": {"w": _draw((3, 6), np.float32)},
    "look_up": {"table": _draw((7, 5), np.float32), "offset": np.int32(1)},
    "score": _draw(5, np.float32),
}
BATCH, SHARED = {"x": _draw((24, 3), np.float32), "y": _draw(24, np.float32)}, np.arange(6, dtype=np.float32)


def by_autodiff():
    context = Context(BATCH, SHARED)

    def objective(params):
        first = _spread(params["spread"], BATCH, context)
        (x,) = _look_up(params["look_up"] | {"offset": 1}, first.value, context)
        last = _score(params["score"], (3 * jax.lax.stop_gradient(x) - 2 * x,), context)
        return first.loss + last.loss, {"spread": first.report, "reverse": jnp.square(x).mean()}

    floats = PARAMS | {"look_up": {"table": PARAMS["look_up"]["table"]}}
    (loss, reports), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(floats)
    grads["look_up"]["offset"] = 0
    return loss, grads, reports


@pytest.mark.parametrize(
    ("data", "stages", "microbatches", "schedule"),
    [
        (1, 1, 1, "1f1b"),
        (2, 1, 3, "1f1b"),
        (1, 4, 12, "1f1b"),
        (2, 4, 2, "1f1b"),
        (4, 2, 1, "1f1b"),
        (2, 3, 6, "gpipe"),
        (2, 2, 3, "interleaved"),
        (1, 3, 8, "interleaved"),
    ],
)
def test_unlike_blocks_with_integers_state_and_a_custom_rule_match_autodiff(data, stages, microbatches, schedule):
    pipeline = Pipeline(
        CHAIN, make_mesh(data, stages), PARAMS, BATCH, SHARED, microbatches=microbatches, schedule=schedule
    )

    @jax.jit
    def step(params):
        loss, grads, reports = pipeline(placed := pipeline.place(params), BATCH, SHARED)
        return (loss, pipeline.gather(grads), reports), pipeline.gather(placed)

    result, params = step(PARAMS)
    assert_close(result, by_autodiff(), 1e-5)
    assert_identical(params, PARAMS)


def test_the_plan_shows_each_chunk_under_its_stage():
    plan = Pipeline(CHAIN, make_mesh(1, 3), PARAMS, BATCH, SHARED, microbatches=2, schedule="interleaved").plan
    assert [stage.blocks for stage in plan.stages] == [["spread", "score"], ["look_up"], ["reverse"]]
    assert [stage.weight_bytes for stage in plan.stages] == [4 * (18 + 5), 4 * (35 + 1), 0]
    assert all(text in str(plan) for text in ("a: spread\n", "b: score\n", "F1a", "B1b"))
    assert len({len(line) for line in plan.picture(width=30).splitlines()}) == 1


def test_the_plan_counts_the_forward_pass_that_only_the_next_block_needs():
    square = np.ones((8, 8), np.float32)
    chain = [block(name, lambda w, x, _: x @ w) for name in "abc"] + [block("last", mean_loss)]
    plan = Pipeline(chain, make_mesh(1, 2), dict.fromkeys("abc", square), square, cuts=["last"]).plan
    # Two products are recomputed; there are three weight gradients, and two input gradients.
    assert plan.work.backward[0] == pytest.approx(7 * 2 * 8**3, rel=0.01)


def test_idle_slots_compute_nothing():
    calls = []

    def counted(name):
        def function(params, x, context):
            jax.debug.callback(lambda: calls.append(name))
            return Output(x * params, x.mean())

        return block(name, function)

    params, batch = dict.fromkeys("abc", np.float32(2)), np.ones(5, np.float32)
    pipeline = Pipeline([counted(name) for name in "abc"], make_mesh(1, 3), params, batch, microbatches=5)
    jax.block_until_ready(jax.jit(lambda params: pipeline(pipeline.place(params), batch))(params))
    jax.effects_barrier()
    assert [calls.count(name) for name in "abc"] == [10, 10, 5]


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        (5, {}, "4 blocks cannot fill 5 stages"),
        (2, {"microbatches": 5}, "24 does not divide over 5 microbatches"),
        (2, {"cuts": ["scor"]}, "Did you mean score?"),
        (3, {"cuts": ["score"]}, "3 stages need 2 cuts"),
        (3, {"cuts": ["score", "reverse"]}, "leave a stage empty"),
        (2, {"schedule": "zero"}, "Choose from 1f1b, gpipe"),
        (2, {"chunks": 2}, "need the schedule interleaved, not 1f1b"),
        (2, {"schedule": "interleaved", "chunks": 3}, "cannot give a stage 3 chunks. Use at most 2"),
        (2, {"schedule": "interleaved", "chunks": 0}, "chunks must be a whole number"),
        (2, {"schedule": "interleaved", "cuts": ["score"]}, "4 chunks on 2 stages need 3 cuts"),
        (2, {"cuts": "score"}, "must be a list of block names"),
        (1, {"microbatches": 0}, "microbatches must be a whole number from 1 up, not 0"),
        (1, {"microbatches": 2.0}, "microbatches must be a whole number"),
        (0, {}, "stages must be a whole number from 1 up, not 0"),
    ],
)
def test_an_impossible_pipeline_is_refused(stages, options, message):
    with pytest.raises(ParallelError, match=message):
        Pipeline(CHAIN, make_mesh(1, stages), PARAMS, BATCH, SHARED, **options)


def test_a_mesh_never_takes_all_devices_when_asked_for_none():
    for options in ({"data": 0}, {"data": -1}, {"stages": 0}, {"devices": []}):
        with pytest.raises(ParallelError):
            make_mesh(**options)
    assert dict(make_mesh(stages=np.int64(2), devices=np.array(jax.devices()[:4])).shape) == {"data": 2, "stage": 2}


WEIGHTS, ROWS = {"scale": np.ones(3, np.float32)}, np.ones((4, 3), np.float32)


def scale_then(last):
    return [block("scale", lambda w, x, _: w * x), last if isinstance(last, Block) else block("last", last)]


def mean_loss(_, x, context):
    return Output(None, x.mean())


def trace(last, stages, planned_shared=None, shared=None):
    pipeline = Pipeline(scale_then(last), make_mesh(1, stages), WEIGHTS, ROWS, planned_shared, microbatches=2)
    return jax.eval_shape(lambda: pipeline(pipeline.place(WEIGHTS), ROWS, shared))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda _, x, context: x.mean(), "returns a value but no loss"),
        (lambda _, x, context: (x.mean(), {"largest": x.max()}), "returns a value but no loss"),
        (lambda _, x, context: Output(x.mean(), report=x.max()), "returns a value but no loss"),
        (lambda _, x, context: Output(None, x.mean(1)), r"block last is an array of shape \(2,\)"),
        (lambda _, x, context: Output(None, {"l1": x.mean()}), "block last is a dict"),
        (lambda _, x, context: Output(None, (x > 0).sum()), "block last is int32"),
        (Block("own", lambda _, x, context: (None, lambda _: Backward(None, x, x[0]))), "block own is an array"),
    ],
)
def test_a_loss_that_cannot_train_is_refused(last, message, stages):
    with pytest.raises(ParallelError, match=message):
        trace(last, stages)


def test_a_last_block_may_only_report():
    assert trace(lambda _, x, context: Output(x, report=1.0), 1).reports["last"].shape == ()


def test_shared_that_is_missing_from_the_plan_or_the_call_is_asked_for():
    def reads(_, x, context):
        return Output(None, (x * context.shared).mean())

    def tolerates(_, x, context):
        return Output(None, x.mean(), context.shared)

    assert trace(reads, 1, shared=2.0).loss.shape == ()
    for last, stages, planned, given_in_call in [
        (reads, 2, None, 2.0),
        (reads, 1, 2.0, None),
        (tolerates, 2, None, 2.0),
    ]:
        with pytest.raises(ParallelError, match="`shared`"):
            trace(last, stages, planned, given_in_call)


def test_an_empty_batch_or_chain_and_a_foreign_mesh_are_refused():
    chain, mesh = scale_then(mean_loss), make_mesh(1, 1)
    for arguments, message in [
        ((chain, mesh, WEIGHTS, ROWS[:0]), "The batch is empty"),
        (([], mesh, {}, ROWS), "one or more blocks"),
        (([mean_loss], mesh, {}, ROWS), "one or more blocks"),
        ((chain, mesh, [ROWS], ROWS), "a dictionary by block name"),
        ((chain, jax.sharding.Mesh(jax.devices(), ("model",)), WEIGHTS, ROWS), "needs the axes data and stage"),
    ]:
        with pytest.raises(ParallelError, match=message):
            Pipeline(*arguments)


def test_weights_that_are_unplaced_or_of_another_shape_are_refused():
    one, two = (Pipeline(scale_then(mean_loss), make_mesh(1, stages), WEIGHTS, ROWS) for stages in (1, 2))
    for call, message in [
        (lambda: two(WEIGHTS, ROWS), "not placed"),
        (lambda: two.gather(WEIGHTS), "not placed"),
        (lambda: two.place({"scale": np.ones(2)}), r"\['scale'\] has the shape \(2,\), not \(3,\)"),
        (lambda: one({}, ROWS), r"\['scale'\] is missing"),
    ]:
        with pytest.raises(ParallelError, match=message):
            jax.eval_shape(call)


@pytest.mark.parametrize("stages", [1, 2])
def test_half_precision_gradients_and_reports_are_summed_in_float32(stages):
    # Summed over 512 microbatches, 1.1 stops growing in bfloat16, and 200 overflows float16.
    values = {"scale": jnp.bfloat16(1.1), "last": jnp.float16(200)}

    def last(w, x, context):
        return Output(None, x.astype(np.float32).mean() + 200 * w.astype(np.float32), values)

    params, batch = jax.tree.map(jnp.ones_like, values), np.full(1024, values["scale"])
    pipeline = Pipeline(scale_then(last), make_mesh(2, stages), params, batch, microbatches=512)

    @jax.jit
    def step(params):
        _, grads, reports = pipeline(pipeline.place(params), batch)
        return pipeline.gather(grads), reports["last"]

    for result in step(params):
        assert {name: (x.dtype, x) for name, x in result.items()} == {name: (x.dtype, x) for name, x in values.items()}


def test_explicit_cuts_are_kept():
    plan = Pipeline(CHAIN, make_mesh(1, 2), PARAMS, BATCH, SHARED, cuts=["score"]).plan
    assert [stage.blocks for stage in plan.stages] == [["spread", "look_up", "reverse"], ["score"]]


def test_temporary_memory_grows_with_gpipes_microbatches_and_not_with_the_others():
    def temporary(schedule, microbatches):
        params, batch = (
            dict.fromkeys("abcd", np.ones((256, 256), np.float32)),
            np.ones((microbatches * 64, 256), np.float32),
        )
        chain = [block(name, lambda w, x, _: Output(y := jnp.tanh(x @ w), y.mean())) for name in "abcd"]
        pipeline = Pipeline(chain, make_mesh(1, 2), params, batch, microbatches=microbatches, schedule=schedule)
        return (
            jax.jit(pipeline)
            .lower(jax.eval_shape(pipeline.place, params), batch)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary("1f1b", 64) < 1.02 * temporary("1f1b", 8)
    assert temporary("interleaved", 64) < 1.02 * temporary("interleaved", 8)
    assert temporary("gpipe", 64) > 1.5 * temporary("gpipe", 8)


@pytest.mark.slow
def test_the_gpt_example_learns_with_its_state_on_its_stages():
    losses = {}
    for stages in (1, 8):
        _, state, step = gpt_pipeline.build(stages, 2)
        for number in range(6):
            state, loss = step(state, tokens := gpt_pipeline.batch_at(number, 8))
            losses.setdefault(stages, []).append(float(loss))
    assert losses[8] == pytest.approx(losses[1], rel=1e-3) and losses[8][-1] < 0.8 * losses[8][0]
    assert all(leaf.addressable_data(0).size * 8 == leaf.size for leaf in jax.tree.leaves(state) if leaf.ndim)
    gathers = [line for line in step.lower(state, tokens).compile().as_text().splitlines() if " all-gather(" in line]
    assert len(gathers) == 1 and "32[8,1]" in gathers[0], "only the loss may be gathered"

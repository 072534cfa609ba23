"""Schedules, their tables and the cuts, without running a model."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel.pipeline import partition
from parallel.pipeline.costs import Cost, Work
from parallel.pipeline.schedule import IDLE, Schedule


def play(schedule, work):
    """Follow the table as the devices do, with labels for values. Return the time that it takes."""
    table, last = schedule.table, schedule.chunks - 1
    next_stage, previous_stage = dict(schedule.links), {later: earlier for earlier, later in schedule.links}
    inputs, cotangents = [[None] * schedule.depth for _ in range(schedule.stages)], {}
    finished, time = [[] for _ in schedule.owners], 0
    for tick in range(len(table.forward.chunk)):
        outputs, returned, busy = {}, {}, [0] * schedule.stages
        for stage in range(schedule.stages):
            chunk, microbatch, slot = (column[tick, stage] for column in table.forward)
            if chunk != IDLE:
                assert schedule.owners[chunk] == stage
                assert chunk == 0 or inputs[stage][slot] == (chunk, microbatch)
                outputs[next_stage[stage]] = chunk + 1, microbatch
                busy[stage] += work.forward[chunk]
            chunk, microbatch, slot = (column[tick, stage] for column in table.backward)
            if chunk != IDLE:
                assert schedule.owners[chunk] == stage
                assert chunk == 0 or inputs[stage][slot] == (chunk, microbatch)
                assert chunk == last or cotangents[stage] == (chunk, microbatch)
                if chunk > 0:
                    returned[previous_stage[stage]] = chunk - 1, microbatch
                finished[chunk].append(microbatch)
                busy[stage] += work.backward[chunk]
        for stage, slot in enumerate(table.arriving_slot[tick]):
            if slot != IDLE:
                inputs[stage][slot] = outputs[stage]
        cotangents = returned
        time += max(busy) + work.exchange
    assert all(order == list(range(schedule.microbatches)) for order in finished)
    return time


def even(chunks, forward=1, backward=2):
    return Work([forward] * (chunks - 1) + [0], [backward] * chunks)


@st.composite
def uneven(draw):
    """A number of stages, and the work of more chunks than that."""
    stages = draw(st.integers(2, 4))
    chunks = draw(st.integers(stages + 1, 3 * stages))
    amounts = st.lists(st.sampled_from([0, 1, 20, 70, 100, 170, 180]), min_size=chunks, max_size=chunks)
    return stages, Work([*draw(amounts)[1:], 0], draw(amounts), draw(st.sampled_from([0, 0.5, 30])))


@given(st.integers(2, 12), st.integers(1, 40))
def test_1f1b_and_gpipe_hold_the_inputs_and_take_the_time_that_is_known_of_them(stages, microbatches):
    work = even(stages, forward=0)
    for gpipe, depth in [(False, min(microbatches, 2 * stages - 3)), (True, microbatches)]:
        schedule = Schedule(stages, stages, microbatches, gpipe)
        assert schedule.depth == depth
        assert play(schedule, work) == schedule.duration(work)
        assert schedule.idle_share(work) == pytest.approx((stages - 1) / (microbatches + stages - 1))


@given(st.integers(2, 6), st.integers(2, 4), st.integers(1, 4))
def test_interleaving_even_chunks_divides_the_bubble_by_their_number(stages, rounds, groups):
    schedule = Schedule(stages, rounds * stages, groups * stages)
    work = even(rounds * stages, forward=0, backward=1 / rounds)
    assert play(schedule, work) == pytest.approx(groups * stages + (stages - 1) / rounds)


@given(uneven(), st.integers(1, 20))
def test_any_interleaved_table_works_in_bounded_memory(chain, microbatches):
    stages, work = chain
    schedule = Schedule(stages, len(work.forward), microbatches)
    assert play(schedule, work) == pytest.approx(schedule.duration(work))
    assert schedule.depth <= 2 * stages * schedule.owners.count(0)


COSTS = st.builds(Cost, st.integers(0, 900), st.integers(0, 2000), st.integers(0, 5), st.integers(0, 900))


def assert_holds_each_block_once(ranges, parts, blocks):
    assert len(ranges) == parts and all(ranges) and [index for part in ranges for index in part] == list(range(blocks))


@given(st.lists(COSTS, min_size=1, max_size=9), st.data())
def test_no_partition_is_better_balanced(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    ranges = partition.balanced(costs, stages)
    assert_holds_each_block_once(ranges, stages, len(costs))

    def busiest(ranges):
        return max(partition.stage_cost(costs, part) for part in ranges)

    cuts = itertools.combinations(range(1, len(costs)), stages - 1)
    assert busiest(ranges) == min(
        busiest(itertools.starmap(range, itertools.pairwise([0, *cut, len(costs)]))) for cut in cuts
    )


def test_a_large_boundary_is_avoided():
    costs = [Cost(0, 1e4, 0), Cost(0, 1, 1e3), Cost(0, 1e4, 1)]
    assert partition.automatic(costs, 2, 2) == [range(2), range(2, 3)]


@pytest.mark.parametrize(
    ("movable_work", "weight_bytes", "cut"), [(2, 100e6, 1), (20, 100e6, 2), (2, 1e6, 2)], ids=["free", "slow", "light"]
)
def test_a_heavy_stage_gives_up_weights_if_that_costs_little(movable_work, weight_bytes, cut):
    first = [Cost(0, amount, 0, weight_bytes=weight_bytes) for amount in (100 - movable_work, movable_work)]
    assert partition.automatic([*first, Cost(0, 100, 0)], 2, 2)[1].start == cut

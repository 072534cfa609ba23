"""Fitting an interleaved schedule to chunks of unequal cost.

A tick lasts as long as its busiest stage, so the regular schedule wastes time whenever a costly pass runs beside cheap
ones. Here the stage with the most work sets the length of each tick. The others do what fits in that time, and the
rest waits.
"""

import math
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from parallel.pipeline.costs import Work
from parallel.pipeline.schedule import Schedule, one_forward_one_backward, route, step_costs


class Rule(NamedTuple):
    """One way to fill ticks."""

    lanes: int
    overrun: float
    """The share by which another stage may lengthen a tick."""
    longest_first: bool
    """Whether a stage prefers its longest pass. Otherwise it prefers the microbatch that has come least far."""
    hurry: bool
    """Whether every negligible pass gets a short tick at once. Otherwise only those that hold up the end do."""


RULES = list(starmap(Rule, product((1, 2), (0.06, 0.3), (False, True), (False, True))))
LEAST_GAIN = 0.01
"""A fitted schedule has more ticks and slots than the regular one, so it must save this share of the time."""
TRIAL_MICROBATCHES = 8
"""Rules are compared on at most this many microbatches for each stage."""
NEGLIGIBLE = 0.02
"""A pass is negligible if it costs less than this share of the longest."""


def fitted(stages: int, microbatches: int, work: Work) -> Schedule:
    """Return the fastest interleaved schedule found. At most 2 * stages microbatches are in flight in it."""
    regular = one_forward_one_backward(stages, microbatches, len(work.forward))
    trial = min(microbatches, TRIAL_MICROBATCHES * stages)
    rule = min(RULES, key=lambda rule: follow(rule, regular.owners, trial, work).duration(work))
    best = follow(rule, regular.owners, microbatches, work)
    return best if best.duration(work) < (1 - LEAST_GAIN) * regular.duration(work) else regular


def follow(rule: Rule, owners: tuple[int, ...], microbatches: int, work: Work) -> Schedule:
    """Return the schedule that a rule makes, tick by tick."""
    steps, cost, stages = route(len(owners)), step_costs(work), max(owners) + 1
    stage = [owners[step.chunk] for step in steps]
    place = [(owners[step.chunk], step.is_backward) for step in steps]
    distance = _distances(stage, cost, work.exchange)
    is_negligible = [amount < NEGLIGIBLE * max(cost) for amount in cost]
    ticks, next_step = np.zeros((microbatches, len(steps)), int), [0] * microbatches

    def preference(microbatch: int) -> float:
        return -cost[next_step[microbatch]] if rule.longest_first else next_step[microbatch]

    def slack(microbatch: int) -> float:
        step = next_step[microbatch]
        holds_up_the_end = steps[step].is_backward and microbatch >= microbatches - rule.lanes
        return -1 if is_negligible[step] and (rule.hurry or holds_up_the_end) else distance[step]

    tick = finished = 0
    while finished < microbatches:
        in_flight = sorted(range(finished, min(finished + 2 * stages, microbatches)), key=preference)
        leader = min(in_flight, key=slack)  # Its pass sets the length of the tick.
        in_flight.remove(leader)
        limit = (cost[next_step[leader]] + work.exchange) * (1 + rule.overrun)
        busy, used = [0.0] * stages, dict.fromkeys(place, 0)
        for microbatch in (leader, *in_flight):
            step = next_step[microbatch]
            # No microbatch overtakes another, so gradients are summed in the same order in every schedule.
            overtakes = microbatch > 0 and next_step[microbatch - 1] <= step
            if not overtakes and used[place[step]] < rule.lanes and busy[stage[step]] + cost[step] <= limit:
                busy[stage[step]] += cost[step]
                used[place[step]] += 1
                ticks[microbatch, step] = tick
                next_step[microbatch] += 1
        while finished < microbatches and next_step[finished] == len(steps):
            finished += 1
        tick += 1
    return Schedule(owners, ticks)


def _distances(stage: list[int], cost: list[float], exchange: float) -> list[float]:
    """Return, for each step, the time from its start until the busiest stage has real work from that microbatch."""
    busiest = np.bincount(stage, cost).argmax()
    distances, distance = [], math.inf
    for step in reversed(range(len(cost))):
        is_real_work = stage[step] == busiest and cost[step] > exchange
        distance = 0 if is_real_work else distance + cost[step] + exchange
        distances.append(distance)
    return distances[::-1]

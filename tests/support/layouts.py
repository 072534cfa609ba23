"""How layouts are compared.

Rounding grows through Adam and flips near-tied codes, so long runs drift apart whatever the layout. The comparison
is therefore one step in float32 and five in float64, with everything on: the discriminator, bandwidth dropout and a
forced replacement.
"""

from functools import cache

import jax
import numpy as np

from codec.config import resolve
from codec.data import SAMPLE, sources
from codec.data.clips import ClipSampler
from codec.training.codec import state
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from parallel.mesh import global_batch, local_examples, to_host
from tests.support.cases import assert_close

STEPS = {"float32": [1], "float64": [1, 2, 3, 101, 110]}
"""In step 101 the adversarial losses share a backward pass, and step 110 measures their norms for ten steps."""
TOLERANCE = {"float32": 1e-4, "float64": 1e-5}
FAR = 100.0
SKIPPED_BATCHES = {"float32": 1261, "float64": 0}
"""If rounding carries one of the discriminator's values across the kink of its activation, gradients differ by 1e-3.

Most batches have a value within float32's rounding of a kink. In this one, of 1,500 searched, none that depends on the
decoded audio is nearer than 4e-6 of its layer's spread. Search again if `tiny` or its first weights change.
"""


def config_for(*overrides):
    return resolve("tiny", ["mesh.data=1", *overrides])


@cache
def sampler():
    return ClipSampler(sources.index(str(SAMPLE)).recordings, config_for())


@cache
def _initial():
    return state.initial(config_for(), sampler())


def start(config):
    """The first state, with code 0 of every stage far from all data and unused."""
    first = jax.tree.map(lambda x: np.array(x, state.float_dtype(config) if x.dtype.kind == "f" else None), _initial())
    first.quantizer["codebook"]["centroids"][:, 0] = first.average.codebook["centroids"][:, 0] = FAR
    first.quantizer["ema"]["usage"][:, 0] = 1e-4
    first.quantizer["ema"]["sums"][:, 0] = 1e-4 * FAR
    return first


@cache
def step_for(config, phase=Phase.ADVERSARIAL):
    return build_step(config, meshes.mesh_for(config), phase)


def take(step, current, number, audio=None):
    """One call of the step, from a state on the host or on the devices."""
    size = step.config.train.batch_size
    rows = local_examples(step.mesh, size)
    audio = sampler().batch(number, rows) if audio is None else audio[rows]
    return step(step.place(current), global_batch(step.mesh, audio, size), number)


def primed(step):
    return take(step, start(step.config), 1)[0]


def outcome(step):
    """What is compared, and the state on the devices."""
    config = step.config
    first, history = start(config), []
    with jax.enable_x64(config.train.precision == "float64"):
        current = primed(step)
        for number in STEPS[config.train.precision]:
            audio = sampler().batch(number + SKIPPED_BATCHES[config.train.precision], range(config.train.batch_size))
            current, metrics = take(step, current, number, audio)
            history.append(to_host(metrics))
        last = to_host(step.gather(current))
    assert history[0]["codebook/replaced"] > 0
    assert history[0]["codebook/active"] < config.model.codebooks
    compared = {
        "losses": [
            {key: value for key, value in row.items() if key.startswith(("loss/", "balancer/"))} for row in history
        ],
        # After one step Adam's first moment is the gradient times a constant.
        "generator gradients": last.generator_optimizer[0].mu,
        "discriminator gradients": last.discriminator_optimizer[0].mu,
        "codebook change": jax.tree.map(lambda new, old: (new - old)[:, 1:], last.quantizer, first.quantizer),
        "replaced codes": last.quantizer["codebook"]["centroids"][:, 0],
    }
    if config.train.precision == "float64":
        compared["weight change"] = jax.tree.map(
            np.subtract, (last.generator, last.discriminator), (first.generator, first.discriminator)
        )
    return compared, current


@cache
def on_one_device(precision):
    return outcome(step_for(config_for(f"train.precision={precision}")))[0]


def assert_same_as_one_device(step):
    compared, current = outcome(step)
    precision = step.config.train.precision
    assert_close(compared, on_one_device(precision), TOLERANCE[precision], floor=1e-3)
    for leaf in jax.tree.leaves(current):
        copies = {(str(shard.index), np.asarray(shard.data).tobytes()) for shard in leaf.addressable_shards}
        assert len(copies) == len({index for index, _ in copies}), "replicas differ"

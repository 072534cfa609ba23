"""A small byte-level GPT on pipeline stages, with `parallel` and Optax alone.

Its weights, gradients and Adam moments are created on their stages and never leave them. It learns the text of
Python's own `argparse` module.

    JAX_NUM_CPU_DEVICES=8 python examples/gpt_pipeline.py --stages 8
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from parallel import Context, Output, Pipeline, block, make_mesh

LAYERS, WIDTH, HEADS, LENGTH, BYTES, MICROBATCH = 8, 64, 4, 64, 256, 4
Params = dict[str, jax.Array]


def initial(key: jax.Array) -> dict[str, Params]:
    layer = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes = {"embed": {"bytes": (BYTES, WIDTH), "places": (LENGTH, WIDTH)}, "head": {"out": (WIDTH, BYTES)}}
    shapes |= {f"layer_{index}": layer for index in range(LAYERS)}
    keys = iter(jax.random.split(key, sum(map(len, shapes.values()))))
    return {
        name: {k: 0.03 * jax.random.normal(next(keys), shape) for k, shape in own.items()}
        for name, own in shapes.items()
    }


def embed(params: Params, tokens: jax.Array, context: Context) -> jax.Array:
    return params["bytes"][tokens[:, :-1]] + params["places"]


def layer(params: Params, x: jax.Array, context: Context) -> jax.Array:
    heads = (jax.nn.standardize(x) @ params["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
    x += jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True).reshape(x.shape) @ params["mix"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ params["up"]) @ params["down"]


def head(params: Params, x: jax.Array, context: Context) -> Output:
    logits = jax.nn.standardize(x) @ params["out"]
    return Output(None, optax.softmax_cross_entropy_with_integer_labels(logits, context.batch[:, 1:]).mean())


BLOCKS = [block("embed", embed), *(block(f"layer_{index}", layer) for index in range(LAYERS)), block("head", head)]


def build(stages: int, microbatches: int, schedule: str = "1f1b") -> tuple[Pipeline, Any, Callable]:
    """The pipeline, the first state, and the training step."""
    key, optimizer = jax.random.key(0), optax.adam(3e-3)
    batch = jax.ShapeDtypeStruct((microbatches * MICROBATCH, LENGTH + 1), jnp.int32)
    shapes = jax.eval_shape(initial, key)
    pipeline = Pipeline(BLOCKS, make_mesh(1, stages), shapes, batch, microbatches=microbatches, schedule=schedule)
    weights = jax.jit(lambda key: pipeline.create(initial, key))(key)

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, grads, _ = pipeline(weights, tokens)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    return pipeline, (weights, optimizer.init(weights)), jax.jit(step, donate_argnums=0)


def batch_at(step: int, size: int) -> np.ndarray:
    text = np.frombuffer(Path(argparse.__file__).read_bytes(), np.uint8).astype(np.int32)
    return text[np.random.default_rng(step).integers(len(text) - LENGTH, size=(size, 1)) + np.arange(LENGTH + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=min(LAYERS, jax.device_count()))
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--schedule", choices=["1f1b", "gpipe", "interleaved"], default="1f1b")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    pipeline, state, step = build(options.stages, options.microbatches, options.schedule)
    print(pipeline.plan)
    for number in range(options.steps):
        state, loss = jax.block_until_ready(step(state, batch_at(number, options.microbatches * MICROBATCH)))
        if number % 10 == 0 or number == options.steps - 1:
            print(f"step {number}: loss {loss:.3f}")


if __name__ == "__main__":
    main()

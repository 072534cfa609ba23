"""Trying a user's own classes on random input before a run starts.

A class that breaks its interface would otherwise train for hours, and then fail to code or give wrong codes in
silence. The built-in ones are held to the same rules by the tests, and are not tried here.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from codec.config import Config
from codec.config.registry import is_built_in
from codec.discriminators import ensemble
from codec.discriminators.interface import Discriminator
from codec.errors import CodecError
from codec.inference.network import Network
from codec.losses.objective import RESERVED, Objective
from codec.nn.interface import Layer, Variables
from codec.nn.kernels import platforms
from codec.quantizers.interface import Quantization, Quantizer, TrainingStep, Update

_BATCH, _FRAMES = 2, 6
_Require = Callable[[Any, str], None]


def check(config: Config, objective: Objective, warn: Callable[[str], None]) -> None:
    """Refuse what cannot work, and warn of what only makes the step depend on the layout."""
    with platforms.on_the_cpu(), jax.enable_x64(False):
        if not is_built_in(type(quantizer := config.model.build_quantizer())):
            _check_quantizer(config, quantizer, objective, warn)
        for encoding in (True, False):
            _check_layers(Network(config.model, encoding))
        for network in ensemble.members(config.discriminator):
            if not is_built_in(type(network)):
                _check_discriminator(config, network)
        for name, loss in objective.reconstruction.items():
            if not is_built_in(type(loss)):
                decoded, original = _noise(2, _BATCH, config.drawn_samples, config.model.channels)
                _warn_unless_mean(f"the loss {name}", jax.jit(loss), (decoded, original), warn)


def _check_quantizer(config: Config, quantizer: Quantizer, objective: Objective, warn: Callable[[str], None]) -> None:
    require = _requiring(f"The quantizer {config.model.quantizer.kind}")
    latents, everything = _noise(_BATCH, _FRAMES, quantizer.dim), jnp.full(_BATCH, quantizer.codebooks)
    try:
        result, variables = quantizer.init_with_output(jax.random.key(0), latents, everything, method="quantize")
        _check_quantization(require, quantizer, result, latents)
        quantizer.apply(variables, result.codes, method="decode")
    except (flax.errors.AssignSubModuleError, flax.errors.ScopeParamNotFoundError) as error:
        require(False, f"must declare all its layers and variables in setup(), and not with @nn.compact: {error}")
    taken = {*objective.weights, *RESERVED} - {"commitment"}
    require(not taken & {*result.losses}, f"must not name a loss {', '.join(sorted(taken & {*result.losses}))}.")

    variables = dict(variables)
    require(_all_floats(variables), "must have only float variables, since a model is stored in float32.")
    if quantizer.starts_from_data:
        first = _noise(max(4 * quantizer.codebook_size, 64), quantizer.dim)
        started = quantizer.start(variables, jax.random.key(1), first, False)
        require(_same_shapes(started, variables), "must return from start() all the collections that it was given.")
        variables = started

    def quantize(latents: Any, count: int = quantizer.codebooks, step: TrainingStep | None = None) -> Any:
        return quantizer.apply(variables, latents, jnp.full(len(latents), count), step, method="quantize")

    _check_coding(require, quantizer, variables, quantize, latents)
    gradient = jax.grad(lambda latents: jnp.sin(quantize(latents).values).sum())(latents)
    if not gradient.any():
        warn("no gradient passes through the quantizer's values, so the encoder will not learn from the audio.")
    for name in result.losses:
        _warn_unless_mean(
            f"the quantizer's loss {name}", lambda x, name=name: quantize(x).losses[name], [latents], warn
        )

    step = TrainingStep(jax.random.split(jax.random.key(2)), jnp.arange(_BATCH), _BATCH, everything.max())
    statistics = quantize(latents, step=step).statistics
    require(_all_floats(statistics), "must give statistics that are float means over the examples.")
    state = {name: part for name, part in variables.items() if name != "params"}
    updated = quantizer.update(state, statistics, config.quantizer)
    require(isinstance(updated, Update), "must return extend.Update(state) from update().")
    require(_same_shapes(updated.state, state), f"must return from update() the whole state, {list(state)}, as shaped.")


def _check_quantization(require: _Require, quantizer: Quantizer, result: Any, latents: Any) -> None:
    require(isinstance(result, Quantization), "must return extend.Quantization(values, codes) from quantize().")
    values, codes = jnp.shape(result.values), jnp.shape(result.codes)
    require(values == latents.shape, f"gave values of shape {list(values)} for latents of {list(latents.shape)}.")
    wanted = (_BATCH, _FRAMES, quantizer.codebooks)
    require(codes == wanted, f"gave codes of shape {list(codes)}, and not [batch, frames, codebooks] = {list(wanted)}.")
    require(jnp.issubdtype(result.codes.dtype, jnp.integer), f"gave codes of {result.codes.dtype}, and not integers.")
    scalars = isinstance(result.losses, Mapping) and not any(map(jnp.shape, result.losses.values()))
    require(scalars, 'must give its losses as a dict of scalars, such as {"commitment": value}.')


def _check_coding(require: _Require, quantizer: Quantizer, variables: Variables, quantize: Any, latents: Any) -> None:
    size, finest = quantizer.codebook_size, np.asarray(quantize(latents).codes)
    for codes in (finest, np.asarray(quantize(30 * latents).codes)):
        require(
            0 <= codes.min() <= codes.max() < size,
            f"gave codes from {codes.min()} to {codes.max()}, outside 0 to {size - 1}.",
        )
    alone = quantize(latents[:1, :2]).codes
    require((alone == finest[:1, :2]).all(), "must code each frame on its own, or codes would depend on the chunking.")
    for count in {1, quantizer.codebooks}:
        codes = np.asarray(quantizer.apply(variables, latents, count, method="encode"))
        require(np.array_equal(codes, finest[..., :count]), "must give with fewer codebooks a prefix of the codes.")
        decoded: Any = quantizer.apply(variables, jnp.asarray(codes), method="decode")
        values = quantize(latents, count).values
        same = jnp.shape(decoded) == values.shape and jnp.allclose(decoded, values, 1e-3, 1e-4)
        require(same, f"must decode codes to the values that quantize() gives, and with {count} codebooks it does not.")


def _check_layers(network: Network) -> None:
    network.check()
    if all(is_built_in(type(layer)) for layer in network.layers):
        return
    width = network.config.channels if network.encoding else network.config.latent_dim
    for layer, steps in zip(network.layers, network.steps, strict=False):
        x = _noise(1, (2 * -(-sum(layer.reach) // steps) + 16) * steps, width)
        y, variables = layer.init_with_output(jax.random.key(0), x, None)
        if not is_built_in(type(layer)):
            _check_layer(layer, partial(layer.apply, variables), x, y)
        width = y.shape[-1]


def _check_layer(layer: Layer, apply: Callable[..., Any], x: Any, y: Any) -> None:
    require, steps = _requiring(f"The layer {layer.name}"), x.shape[1]
    stated = layer.output_length(steps)
    require(y.shape[1] == stated, f"gave {y.shape[1]} steps for {steps}, but its output_length says {stated}.")
    if layer.spans_input or layer.recurrent:
        return
    middle, (back, ahead), ratio = steps // 2, layer.reach, steps / y.shape[1]
    changed = np.flatnonzero((apply(x.at[:, middle].add(1), None) != apply(x, None)).any((0, 2)))
    # Output i covers the input from i * ratio up to (i + 1) * ratio.
    within = (np.floor(changed * ratio) - back <= middle) & (middle < np.ceil((changed + 1) * ratio) + ahead)
    require(within.all(), f"looks further back or ahead than its reach of {layer.reach} says.")


def _check_discriminator(config: Config, network: Discriminator) -> None:
    audio = jax.ShapeDtypeStruct((_BATCH, config.drawn_samples, config.model.channels), jnp.float32)
    output, variables = jax.eval_shape(network.init_with_output, jax.random.key(0), audio)
    require = _requiring(f"The discriminator {network.name}")
    paired = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], list | tuple)
    require(paired, "must return its logits and a list of feature maps, which may be empty.")
    require(all(leaf.shape[:1] == (_BATCH,) for leaf in jax.tree.leaves(output)), "must keep the batch as axis 0.")
    require(list(variables) == ["params"], f"must have the collection params and no other, not {list(variables)}.")


def _warn_unless_mean(what: str, loss: Callable[..., Any], batch: Any, warn: Callable[[str], None]) -> None:
    halves = [loss(*(x[index : index + 1] for x in batch)) for index in range(_BATCH)]
    if not np.isclose(loss(*batch), np.mean(halves), rtol=1e-3, equal_nan=True):
        warn(f"{what} is not a mean over the examples, so the step will depend on the devices and the microbatches.")


def _requiring(subject: str) -> _Require:
    def require(holds: Any, otherwise: str) -> None:
        if not holds:
            raise CodecError(f"{subject} {otherwise}")

    return require


def _all_floats(tree: Any) -> bool:
    return all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(tree))


def _same_shapes(first: Any, second: Any) -> bool:
    return jax.tree.map(jnp.shape, first) == jax.tree.map(jnp.shape, second)


def _noise(*shape: int) -> jax.Array:
    return jnp.asarray(0.5 * np.random.default_rng(0).standard_normal(shape, np.float32))

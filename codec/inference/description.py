"""A model in a few words, for `codec info` and model cards."""

from functools import partial

import jax
import jax.numpy as jnp

from codec.config import ModelConfig
from codec.errors import CodecError
from codec.formats.interface import Storable
from codec.inference.streaming.streams import delays
from codec.module import CodecModule, variable_shapes
from parallel.pipeline import flops

_COUNTED_SECONDS = 10
"""Long enough for attention to see its whole context, and for padding not to count."""


def facts(model: Storable) -> dict[str, str]:
    config, kind, code_dim = model.config, model.config.quantizer.kind, model.config.build_quantizer().code_dim
    weights, codes = (
        sum(leaf.size for leaf in jax.tree.leaves(model.variables.get(name))) for name in ("params", "codebook")
    )
    values = f"{weights:,} parameters" + (f" and {codes:,} codebook values" if codes else "")
    traits = [
        _networks(config),
        *(["loudness scale"] if config.loudness_scale else []),
        *([f"{config.segment_seconds:g} s segments"] if config.segment_seconds else []),
    ]
    return {
        "audio": config.describe_audio(),
        "architecture": ", ".join(traits),
        "quantizer": f"{config.codebooks} codebooks of {config.codebook_size} x {code_dim} ({kind})",
        "bandwidths": f"{config.describe_bandwidths()} kbps",
        "fingerprint": str(model.fingerprint),
        "size": f"{values} ({4 * (weights + codes) / 1e6:.1f} MB)",
        "delay": _delay(config),
    }


def _networks(config: ModelConfig) -> str:
    """A family's traits describe a whole model, of which only one half counts where the decoder is chosen apart."""
    if config.decoder is None:
        return ", ".join(config.traits())
    encoder, decoder = (f"{half.family} ({', '.join(half.traits())})" for half in (config, config.decoder))
    kept = f", the first {config.kept_layers} layers of its decoder," if config.kept_layers else ""
    return f"the encoder of {encoder}{kept} and the decoder of {decoder}"


def _delay(config: ModelConfig) -> str:
    try:
        running, first = (f"{1000 * samples / config.sample_rate:.4g} ms" for samples in delays(config))
    except CodecError:
        return "it cannot stream"
    return running if first == running else f"{running}, and {first} for a stream's first output"


def megaflops(config: ModelConfig) -> tuple[float, float]:
    """The millions of operations that encode, and that decode, a second of audio at the highest bandwidth.

    A multiplication and an addition count as two. The quantizer's search and the Fourier transforms are included.
    """
    frames, bandwidth = config.frames(_COUNTED_SECONDS * config.sample_rate), config.bandwidths[-1]
    audio = jax.ShapeDtypeStruct((1, frames * config.hop, config.channels), jnp.float32)
    codes = jax.ShapeDtypeStruct((1, frames, config.codebooks_at(bandwidth)), jnp.int32)
    module, variables = CodecModule(config), variable_shapes(config)
    encoding = jax.make_jaxpr(partial(module.apply, method="encode", bandwidth=bandwidth))(variables, audio)
    decoding = jax.make_jaxpr(partial(module.apply, method="decode"))(variables, codes)
    seconds = frames / config.frame_rate
    return flops.count(encoding) / seconds / 1e6, flops.count(decoding) / seconds / 1e6

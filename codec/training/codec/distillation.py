"""Teaching the first codebook what a frozen speech model hears, as in SpeechTokenizer.

A linear head predicts the teacher's hidden state from what the first codebook alone gives. The head is trained with
the codec, and is no part of the finished model.
"""

import math
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from codec.config import Config
from codec.errors import CodecError
from codec.nn.interface import Variables
from codec.nn.resampling import resample
from codec.wav2vec2 import loading
from codec.wav2vec2.architecture import SAMPLE_RATE
from codec.wav2vec2.network import Wav2Vec2

_HEAD_SCALE = 0.1
"""The loss ignores the head's scale, so a small start only means that its random values are soon outgrown."""


def is_active(config: Config) -> bool:
    """A frozen encoder could learn nothing from a teacher, which then is not run."""
    settings = config.distillation
    return settings.teacher is not None and settings.weight > 0 and config.train.freeze != "encoder"


@lru_cache(maxsize=1)
def _load(source: str, layer: int | None) -> Wav2Vec2:
    layers = loading.architecture(source).num_hidden_layers
    if layer is not None and layer > layers:
        raise CodecError(f"distillation.layer={layer}, but {source} has only {layers} layers.")
    return loading.load(source, -(-layers // 2) if layer is None else layer)


def teacher(config: Config) -> Wav2Vec2 | None:
    """The teacher as far as the layer that is distilled, or None if no step needs it."""
    return _load(str(config.distillation.teacher), config.distillation.layer) if is_active(config) else None


def initial_head(config: Config) -> Variables:
    """The head's parameters, by layer. There are none without a teacher."""
    if config.distillation.teacher is None:
        return {}
    inputs, outputs = config.model.latent_dim, loading.architecture(config.distillation.teacher).hidden_size
    kernel = jax.random.normal(jax.random.key(config.train.seed), (inputs, outputs), jnp.float32)
    return {"head": {"kernel": kernel * _HEAD_SCALE / math.sqrt(inputs), "bias": jnp.zeros(outputs, jnp.float32)}}


def targets(
    config: Config, model: Wav2Vec2, audio: Float[Array, "batch samples channels"]
) -> Float[Array, "batch frames width"]:
    """The teacher's hidden state, averaged around each of the codec's frames."""
    rate, settings = config.model.sample_rate, model.architecture
    speech = resample(audio.mean(-1), rate, SAMPLE_RATE)
    # This centres the teacher's frame i on samples i * hop to (i + 1) * hop.
    left = (settings.window - settings.hop) // 2
    right = settings.window - settings.hop - left + -speech.shape[1] % settings.hop
    hidden = model.hidden_state(jnp.pad(speech, ((0, 0), (left, right))))
    ratio = config.model.hop / rate * SAMPLE_RATE / settings.hop
    weights = _pooling(config.model.frames(audio.shape[1]), hidden.shape[1], ratio)
    return jnp.einsum("ft,btw->bfw", weights.astype(hidden.dtype), hidden)


def loss(head: Variables, first: Float[Array, "batch frames dim"], target: Float[Array, "batch frames width"]) -> Array:
    """The mean cosine distance between the head's prediction and the target."""
    return optax.cosine_distance(first @ head["kernel"] + head["bias"], target, epsilon=1e-8).mean()


def _pooling(frames: int, teacher_frames: int, ratio: float) -> np.ndarray:
    """[frames, teacher_frames] weights of a mean over each frame and half a frame on either side of it.

    `ratio` is a frame's length in the teacher's frames. Défossez et al. (2024) found that the mean must look ahead.
    """
    starts, edges = (np.arange(frames)[:, None] - 0.5) * ratio, np.arange(teacher_frames)
    overlaps = np.maximum(np.minimum(starts + 2 * ratio, edges + 1) - np.maximum(starts, edges), 0)
    return overlaps / overlaps.sum(1, keepdims=True)

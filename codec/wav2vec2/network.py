"""The forward pass of a wav2vec2-style model. Its weights keep the names and shapes that they have in transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from codec.wav2vec2.architecture import Architecture

Frames = Float[Array, "batch frames channels"]
Lengths = Int[Array, "batch"] | None
"""How much of each row is not padding, or None if all of it is audio."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Wav2Vec2:
    """A pytree, so that a compiled function can take it as an argument."""

    weights: Mapping[str, Any]
    architecture: Architecture = field(metadata={"static": True})
    layers: int = field(metadata={"static": True})
    """How many of the transformer's layers are loaded and run."""

    def hidden_state(self, audio: Float[Array, "batch samples"], lengths: Lengths = None) -> Frames:
        """The output of the last loaded layer, for audio at 16 kHz.

        With `lengths` in samples, a padded row begins with the frames that it would give without its padding.
        """
        settings = self.architecture
        if settings.do_normalize:
            audio = _standardize(audio[..., None], 1, 1e-7, lengths)[..., 0]
        x, lengths = self._convolutions(audio[..., None], lengths)
        if settings.feat_proj_layer_norm:
            x = self._norm("feature_projection.layer_norm", x)
        x = self._linear("feature_projection.projection", x)
        x += self._positions(x if lengths is None else jnp.where(_is_audio(x, lengths), x, 0))
        if not settings.do_stable_layer_norm:
            x = self._norm("encoder.layer_norm", x)
        for index in range(self.layers):
            x = self._layer(f"encoder.layers.{index}", x, lengths)
        if settings.do_stable_layer_norm and self.layers == settings.num_hidden_layers:
            x = self._norm("encoder.layer_norm", x)
        return x

    def logits(
        self, audio: Float[Array, "batch samples"], lengths: Lengths = None
    ) -> Float[Array, "batch frames symbols"]:
        """A speech recogniser's score for each symbol in each frame."""
        return self._linear("lm_head", self.hidden_state(audio, lengths))

    def _convolutions(self, x: Frames, lengths: Lengths) -> tuple[Frames, Lengths]:
        settings = self.architecture
        for index, stride in enumerate(settings.conv_stride):
            name = f"feature_extractor.conv_layers.{index}"
            x = self._convolve(f"{name}.conv", x, stride)
            if lengths is not None:
                lengths = (lengths - settings.conv_kernel[index]) // stride + 1
            if settings.feat_extract_norm == "layer":
                x = self._norm(f"{name}.layer_norm", x, epsilon=1e-5)
            elif index == 0:
                x = self._norm(f"{name}.layer_norm", x, axis=1, epsilon=1e-5, lengths=lengths)
            x = _gelu(x)
        return x, lengths

    def _positions(self, x: Frames) -> Frames:
        """A wide, grouped convolution, which is all that wav2vec 2.0 and HuBERT know of the frames' order."""
        taps, groups = self.architecture.num_conv_pos_embeddings, self.architecture.num_conv_pos_embedding_groups
        padded = jnp.pad(x, ((0, 0), (taps // 2, (taps - 1) // 2), (0, 0)))
        return _gelu(self._convolve("encoder.pos_conv_embed.conv", padded, groups=groups))

    def _layer(self, name: str, x: Frames, lengths: Lengths) -> Frames:
        def feed_forward(x: Frames) -> Frames:
            hidden = _gelu(self._linear(f"{name}.feed_forward.intermediate_dense", x))
            return self._linear(f"{name}.feed_forward.output_dense", hidden)

        if self.architecture.do_stable_layer_norm:
            x += self._attention(f"{name}.attention", self._norm(f"{name}.layer_norm", x), lengths)
            return x + feed_forward(self._norm(f"{name}.final_layer_norm", x))
        x = self._norm(f"{name}.layer_norm", x + self._attention(f"{name}.attention", x, lengths))
        return self._norm(f"{name}.final_layer_norm", x + feed_forward(x))

    def _attention(self, name: str, x: Frames, lengths: Lengths) -> Frames:
        by_head = (*x.shape[:2], self.architecture.num_attention_heads, -1)
        queries, keys, values = (self._linear(f"{name}.{part}_proj", x).reshape(by_head) for part in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) / queries.shape[-1] ** 0.5
        if self.architecture.model_type == "wavlm":
            scores += self._gated_distance_bias(name, x.reshape(by_head).swapaxes(1, 2))
        if lengths is not None:
            scores = jnp.where(_is_audio(x, lengths).mT[:, None], scores, -jnp.inf)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)
        return self._linear(f"{name}.out_proj", mixed.reshape(x.shape))

    def _gated_distance_bias(self, name: str, x: Float[Array, "batch heads frames head"]) -> Array:
        """WavLM adds a learned value for each distance to the scores, scaled by a gate that the query's frame sets."""
        table = jnp.asarray(self.weights["encoder.layers.0.attention.rel_attn_embed.weight"])
        bias = table[_distance_buckets(self.architecture, x.shape[2])].transpose(2, 0, 1)
        halves = jnp.split(self._linear(f"{name}.gru_rel_pos_linear", x), 2, axis=-1)
        update, reset = (jax.nn.sigmoid(half.sum(-1, keepdims=True)) for half in halves)
        return (update * (reset * self.weights[f"{name}.gru_rel_pos_const"] - 1) + 2) * bias

    def _convolve(self, name: str, x: Frames, stride: int = 1, groups: int = 1) -> Frames:
        kernel, layout = jnp.asarray(self.weights[f"{name}.weight"], x.dtype).T, ("NWC", "WIO", "NWC")
        y = jax.lax.conv_general_dilated(x, kernel, [stride], "VALID", None, None, layout, groups)
        return y + self.weights.get(f"{name}.bias", 0)

    def _linear(self, name: str, x: Array) -> Array:
        return jnp.einsum("...i,oi->...o", x, self.weights[f"{name}.weight"]) + self.weights[f"{name}.bias"]

    def _norm(
        self, name: str, x: Frames, axis: int = -1, epsilon: float | None = None, lengths: Lengths = None
    ) -> Frames:
        x = _standardize(x, axis, epsilon or self.architecture.layer_norm_eps, lengths)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def _standardize(x: Array, axis: int, epsilon: float, lengths: Lengths) -> Array:
    where = None if lengths is None else _is_audio(x, lengths)
    mean, variance = x.mean(axis, keepdims=True, where=where), x.var(axis, keepdims=True, where=where)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon)


def _is_audio(x: Frames, lengths: Array) -> Bool[Array, "batch frames 1"]:
    return jnp.arange(x.shape[1])[:, None] < lengths[:, None, None]


def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _distance_buckets(settings: Architecture, frames: int) -> np.ndarray:
    """The [queries, keys] rows of WavLM's table. Near distances have a row each, and far ones share rows."""
    offsets = np.arange(frames) - np.arange(frames)[:, None]
    each_way = settings.num_buckets // 2
    near, distances = each_way // 2, np.abs(offsets)
    # In float32, as PyTorch has it, since a distance at the edge of a bucket would otherwise round the other way.
    growth = np.log(np.maximum(distances, 1).astype(np.float32) / near) / np.float32(
        np.log(settings.max_bucket_distance / near)
    )
    far = np.minimum((near + growth * (each_way - near)).astype(int), each_way - 1)
    return np.where(distances < near, distances, far) + each_way * (offsets > 0)

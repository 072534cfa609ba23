"""What callers hand to a model, checked and made channels-last."""

import warnings
from bisect import bisect_right
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from codec.audio.decoders import check_level
from codec.bitstream.encoded import Encoded, segment_frames
from codec.config import ModelConfig
from codec.errors import CodecError, CodecWarning


def audio_rows(config: ModelConfig, audio: Any) -> np.ndarray:
    """[batch, samples, channels] from [channels, samples] with an optional batch axis."""
    audio = array(audio, "audio")
    if audio.ndim not in (2, 3) or audio.shape[-2] != config.channels:
        raise CodecError(
            f"Audio must be [channels, samples] or [batch, channels, samples] with {config.channels} channel(s), not "
            f"{list(audio.shape)}. codec.read_audio(path, model.sample_rate, model.channels) gives that."
        )
    if audio.dtype.kind in "iubcOUS":
        raise CodecError(f"Audio must be floating point, with full scale at 1, not {audio.dtype}.")
    rows = np.ascontiguousarray((audio if audio.ndim == 3 else audio[None]).swapaxes(1, 2), np.float32)
    check_level(rows, "The audio")
    return rows


def shaped_codes(config: ModelConfig, codes: Any) -> np.ndarray:
    """[codebooks, frames] with an optional batch axis. The values are neither read nor copied."""
    codes = array(codes, "codes")
    shape = list(codes.shape)
    if codes.ndim == 4 and len(codes) == 1:  # transformers' EnCodec puts an axis of segments first.
        codes = codes[0]
    has_axes = codes.ndim in (2, 3)
    if not has_axes or not 1 <= codes.shape[-2] <= config.codebooks:
        is_swapped = has_axes and 1 <= codes.shape[-1] <= config.codebooks
        raise CodecError(
            f"Codes must be [codebooks, frames] or [batch, codebooks, frames], with at least 1 and at most "
            f"{config.codebooks} codebooks, not {shape}." + " Swap the last two axes." * is_swapped
        )
    if codes.size and codes.dtype.kind not in "iu":
        raise CodecError(f"Codes must be integers, not {codes.dtype}. Convert them with .astype('int32').")
    return codes


def bare_codes(config: ModelConfig, codes: Any) -> np.ndarray:
    """As `shaped_codes`, for codes that come without a length which would show that their axes are swapped."""
    codes = shaped_codes(config, codes)
    codebooks, frames = codes.shape[-2:]
    offered = {config.codebooks, *map(config.codebooks_at, config.bandwidths)}
    # One frame is what a stream is usually given, and one codebook what a language model predicts.
    if min(codebooks, frames) > 1 and codebooks not in offered and frames in offered:
        warnings.warn(
            f"the codes are taken as {codebooks} codebooks of {frames} frames, but their axes may be swapped: this "
            f"model has a bandwidth with {frames} codebooks, and none with {codebooks}. If so, swap them.",
            CodecWarning,
            stacklevel=3,
        )
    return codes


def code_rows(config: ModelConfig, codes: Any) -> np.ndarray:
    """[batch, frames, codebooks] from what `shaped_codes` takes."""
    codes = shaped_codes(config, codes)
    outside = codes[(codes < 0) | (codes >= config.codebook_size)]
    if outside.size:
        raise CodecError(f"The code {outside[0]} is outside the codebook, which has 0 to {config.codebook_size - 1}.")
    return np.ascontiguousarray((codes if codes.ndim == 3 else codes[None]).swapaxes(1, 2), np.int32)


def latent_frames(config: ModelConfig, latents: Any) -> np.ndarray:
    """[..., frames, dim] from [dim, frames] with an optional batch axis."""
    latents = array(latents, "latents", np.float32)
    if latents.ndim not in (2, 3) or latents.shape[-2] != config.latent_dim:
        is_swapped = latents.ndim in (2, 3) and latents.shape[-1] == config.latent_dim
        raise CodecError(
            f"Latents must be [{config.latent_dim}, frames] or [batch, {config.latent_dim}, frames], not "
            f"{list(latents.shape)}." + " Swap the last two axes." * is_swapped
        )
    if not np.isfinite(latents).all():
        raise CodecError("Latents must be finite, and these hold NaN or infinity.")
    return latents.mT


def length_of_latents(config: ModelConfig, frames: int) -> int:
    """The most samples whose segments have so many frames together."""

    def frames_of(length: int) -> int:
        return sum(segment_frames(config, length))

    length = bisect_right(range(frames * config.hop + 1), frames, key=frames_of) - 1
    if frames_of(length) != frames:
        raise CodecError(f"No audio has {frames} frames in this model's segments. The nearest has {frames_of(length)}.")
    return length


def as_encoded(config: ModelConfig, given: Any) -> Encoded:
    """An `Encoded` that fits the model, also from bare codes where those say everything."""
    if not isinstance(given, Encoded):
        if config.loudness_scale or config.segment_length:
            raise CodecError("This model has segments or a loudness scale, so it needs an Encoded, not bare codes.")
        codes = bare_codes(config, given)
        given = Encoded(codes, codes.shape[-1] * config.hop)
    given = replace(given, codes=shaped_codes(config, given.codes))
    shape = given.codes.shape
    if not 0 <= given.length <= 2 * (shape[-1] + 1) * config.hop:  # Listing its segments might never end.
        raise CodecError(f"A length of {given.length} samples is far from that of the codes, which are {list(shape)}.")
    frames = list(segment_frames(config, given.length))
    if shape[-1] != sum(frames):
        raise CodecError(
            f"A length of {given.length} samples needs {sum(frames)} frames, but the codes are {list(shape)}."
        )
    wanted = (*shape[:-2], len(frames)) if config.loudness_scale else None
    if frames and wanted != (None if given.scales is None else np.shape(given.scales)):
        raise CodecError(
            f"These codes need scales of shape {list(wanted)}." if wanted else "This model has no loudness scale."
        )
    return given


def is_metas_frames(given: Any) -> bool:
    """Whether it is a list of (codes, scale) pairs, one for each segment, as Meta's `encode` returns."""

    def is_pair(item: Any) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and getattr(item[0], "ndim", 0) == 3

    return isinstance(given, list | tuple) and len(given) > 0 and all(map(is_pair, given))


def from_metas_frames(config: ModelConfig, frames: Any) -> Encoded:
    """They do not say how long the audio was, so the result is the longest that has these segments."""
    pieces = [array(codes, "codes") for codes, _ in frames]
    counts, stride = [piece.shape[-1] for piece in pieces], config.segment_stride or 0
    ends = [index * stride + count * config.hop for index, count in enumerate(counts)]
    fitting = [end for end in (*ends, len(counts) * stride) if end and list(segment_frames(config, end)) == counts]
    if not fitting or len({piece.shape[:2] for piece in pieces}) > 1:
        shapes = [list(piece.shape) for piece in pieces[:4]]
        raise CodecError(f"Codes of the shapes {shapes} are not the segments of one batch for this model.")
    scales = None
    if all(scale is not None for _, scale in frames):
        scales = np.stack([array(scale, "scales", np.float32).reshape(-1) for _, scale in frames], axis=-1)
    return Encoded(np.concatenate(pieces, axis=-1), max(fitting), scales)


def array(given: Any, what: str, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(given, dtype)
    except jax.errors.TracerArrayConversionError:
        raise CodecError(
            f"The {what} cannot be traced here, as jax.jit, grad and vmap do: a model's methods take and give NumPy "
            "arrays, and are compiled already. Transform model.module.apply(model.variables, ...), which is "
            "channels-last, or a stream's `step`."
        ) from None
    except (ValueError, TypeError) as error:
        raise CodecError(f"The {what} must be an array of numbers, with rows of one length: {error}") from None

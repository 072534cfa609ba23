"""What callers hand to a model, checked and made channels-last."""

from typing import Any

import numpy as np

from codec.bitstream.encoded import Encoded, segment_frames
from codec.config import ModelConfig
from codec.errors import CodecError


def audio_rows(config: ModelConfig, audio: Any) -> np.ndarray:
    """[batch, samples, channels] from [channels, samples] with an optional batch axis."""
    audio = _array(audio, "audio")
    if audio.ndim not in (2, 3) or audio.shape[-2] != config.channels:
        raise CodecError(
            f"Audio must be [channels, samples] or [batch, channels, samples] with {config.channels} channel(s), not "
            f"{list(audio.shape)}. codec.read_audio(path, model.sample_rate, model.channels) gives that."
        )
    if audio.dtype.kind in "iubcOUS":
        raise CodecError(f"Audio must be floating point, with full scale at 1, not {audio.dtype}.")
    rows = np.ascontiguousarray((audio if audio.ndim == 3 else audio[None]).swapaxes(1, 2), np.float32)
    if not np.isfinite(rows).all():
        raise CodecError("The audio holds samples that are NaN or infinite.")
    return rows


def code_rows(config: ModelConfig, codes: Any) -> np.ndarray:
    """[batch, frames, codebooks] from [codebooks, frames] with an optional batch axis."""
    codes = _array(codes, "codes")
    if codes.ndim not in (2, 3) or not 1 <= codes.shape[-2] <= config.codebooks or codes.dtype.kind not in "iu":
        raise CodecError(
            f"Codes must be integers, [codebooks, frames] or [batch, codebooks, frames] with at most "
            f"{config.codebooks} codebooks, not {codes.dtype} {list(codes.shape)}."
        )
    outside = codes[(codes < 0) | (codes >= config.codebook_size)]
    if outside.size:
        raise CodecError(f"The code {outside[0]} is outside the codebook, which has 0 to {config.codebook_size - 1}.")
    return np.ascontiguousarray((codes if codes.ndim == 3 else codes[None]).swapaxes(1, 2), np.int32)


def latent_frames(config: ModelConfig, latents: Any) -> np.ndarray:
    """[..., frames, dim] from [dim, frames] with an optional batch axis."""
    latents = _array(latents, "latents", np.float32)
    if latents.ndim not in (2, 3) or latents.shape[-2] != config.latent_dim or not np.isfinite(latents).all():
        raise CodecError(f"Latents must be finite and [{config.latent_dim}, frames], not {list(latents.shape)}.")
    return latents.mT


def as_encoded(config: ModelConfig, given: Any) -> Encoded:
    """An `Encoded` that fits the model, also from bare codes where those say everything."""
    if not isinstance(given, Encoded):
        if config.loudness_scale or config.segment_length:
            raise CodecError("This model has segments or a loudness scale, so it needs an Encoded, not bare codes.")
        given = Encoded(_array(given, "codes"), code_rows(config, given).shape[1] * config.hop)
    shape = _array(given.codes, "codes").shape
    frames = list(segment_frames(config, given.length)) if given.length > 0 else []
    if not frames or shape[-1:] != (sum(frames),):
        raise CodecError(
            f"A length of {given.length} samples needs {sum(frames)} frames, but the codes are {list(shape)}."
        )
    wanted = (*shape[:-2], len(frames)) if config.loudness_scale else None
    if wanted != (None if given.scales is None else np.shape(given.scales)):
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
    pieces = [_array(codes, "codes") for codes, _ in frames]
    counts, stride = [piece.shape[-1] for piece in pieces], config.segment_stride or 0
    ends = [index * stride + count * config.hop for index, count in enumerate(counts)]
    fitting = [end for end in (*ends, len(counts) * stride) if end and list(segment_frames(config, end)) == counts]
    if not fitting or len({piece.shape[:2] for piece in pieces}) > 1:
        shapes = [list(piece.shape) for piece in pieces[:4]]
        raise CodecError(f"Codes of the shapes {shapes} are not the segments of one batch for this model.")
    scales = None
    if all(scale is not None for _, scale in frames):
        scales = np.stack([_array(scale, "scales", np.float32).reshape(-1) for _, scale in frames], axis=-1)
    return Encoded(np.concatenate(pieces, axis=-1), max(fitting), scales)


def _array(given: Any, what: str, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(given, dtype)
    except (ValueError, TypeError) as error:
        raise CodecError(f"The {what} must be an array of numbers, with rows of one length: {error}") from None

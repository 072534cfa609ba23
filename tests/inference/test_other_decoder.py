"""A decoder of another family, at a higher rate, gives its own samples a frame in every way of decoding."""

from functools import cache

import jax
import numpy as np
import pytest

from tests.support.cases import ARCHITECTURES, on_platform, random_model, real_audio, relative_error, variant

NARROW = variant(ARCHITECTURES["causal"], strides=(4, 5), bandwidths=(6.4,))
SPECTRAL = variant(NARROW, decoder={"family": "spectral", "sample_rate": 16000, "stride": 40, "width": 8})
REFLECTING = variant(NARROW, decoder={"sample_rate": 12000, "strides": (5, 6)})
both = pytest.mark.parametrize("config", [SPECTRAL, REFLECTING], ids=["spectral", "reflecting"])


@cache
def in_one_pass(config, frames):
    """Random [codebooks, frames] codes, and the Flax module's [channels, samples] for them."""
    model, codes = random_model(config), np.random.default_rng(0).integers(16, size=(4, frames), dtype=np.int32)
    audio = jax.jit(lambda *given: model.module.apply(*given, method="decode"))(model.variables, codes.T[None])
    assert audio.shape == (1, frames * config.output_hop, 1)
    return codes, np.asarray(audio)[0].T


@both
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_windows_give_the_audio_of_one_pass(config, platform):
    codes, audio = in_one_pass(config, 700)
    decoder = on_platform(platform, random_model(config)).engine.decoder
    assert relative_error(np.concatenate(list(decoder.chunks(np.split(codes.T, [1, 300])))), audio.T) < 1e-5
    assert relative_error(decoder.clips([codes.T] * 5)[4], audio.T) < 1e-5


@both
@pytest.mark.parametrize("frames", [3, 700])
def test_a_stream_gives_the_audio_of_one_pass(config, frames):
    (codes, audio), stream = in_one_pass(config, frames), random_model(config).decoder_stream()
    pieces = [*map(stream.push, np.split(codes, [1, 90], axis=1)), stream.flush()]
    assert relative_error(np.concatenate(pieces, axis=1), audio) < 1e-5


def test_a_long_loss_fades_out_over_the_decoders_frames():
    codes, stream = in_one_pass(SPECTRAL, 700)[0], random_model(SPECTRAL).decoder_stream()
    stream.push(codes[:, :9])
    peaks = np.abs(stream.conceal(150)).reshape(150, SPECTRAL.output_hop).max(1)
    assert peaks[:120].all() and not peaks[120:].any()


@both
@pytest.mark.parametrize("length", [201, 219, 220])
def test_packets_give_as_long_a_recording_as_was_sent(config, length):
    model, audio = random_model(config), real_audio(config, length)[0]
    encoder, decoder, stream = model.packet_encoder(frames=3), model.packet_decoder(), model.decoder_stream()
    heard = np.concatenate([decoder.push(encoder.push(audio) + encoder.flush()), decoder.flush()], axis=1)
    assert heard.shape == (1, -(-length * config.output_rate // config.sample_rate))
    assert relative_error(heard, stream.push(model.encode(audio).codes)[:, : heard.shape[1]]) < 1e-5

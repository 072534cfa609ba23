"""Streaming equals offline."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import codec
from tests.cases import ARCHITECTURES, LIKE_24KHZ, LIKE_48KHZ, random_model, real_audio, relative_error, variant

REFLECTING = ARCHITECTURES["causal"]
ZERO_PADDED = variant(REFLECTING, padding="zero", residual_layers=2, channels=2, lstm_layers=0)


def streamed(stream, whole, cuts):
    return np.concatenate([*map(stream.push, np.split(whole, sorted(cuts), axis=-1)), stream.flush()], axis=-1)


@pytest.mark.parametrize("config", [REFLECTING, ZERO_PADDED], ids=["reflect", "zero"])
@given(length=st.integers(1, 120) | st.integers(1, 1500), cuts=st.lists(st.integers(0, 1500), max_size=8))
def test_any_chunking_gives_the_offline_result(config, length, cuts):
    model, audio = random_model(config), real_audio(config, length)[0]
    codes = model.encode(audio).codes
    np.testing.assert_array_equal(streamed(model.encoder_stream(), audio, cuts), codes)
    assert (
        relative_error(streamed(model.decoder_stream(), codes, [cut // 10 for cut in cuts]), model.decode(codes)) < 1e-5
    )


def test_two_streams_pushed_in_turn_do_not_mix():
    model, audio = random_model(REFLECTING), real_audio(REFLECTING, 400, 2)
    pairs = [(model.encoder_stream(), model.decoder_stream()) for _ in audio]
    outputs = [
        [decoder.push(encoder.push(row)) for (encoder, decoder), row in zip(pairs, frame, strict=True)]
        for frame in np.split(audio, 40, -1)
    ]
    for index, row in enumerate(audio):
        assert (
            relative_error(np.concatenate([step[index] for step in outputs], -1), model.decode(model.encode(row)))
            < 1e-5
        )


@pytest.mark.parametrize(("config", "frames"), [(REFLECTING, 7), (ZERO_PADDED, 1)], ids=["reflect", "zero"])
def test_the_stated_delays_are_the_real_ones(config, frames):
    stream, audio = random_model(config).encoder_stream(), real_audio(config, 100)[0]
    arrivals = [index + 1 for index in range(100) if stream.push(audio[:, index : index + 1]).size]
    assert arrivals[0] == stream.startup_delay == frames * config.hop
    assert set(np.diff(arrivals)) == {stream.delay}
    assert random_model(LIKE_24KHZ).decoder_stream().startup_delay == 7 * 320


def test_the_pure_step_works_under_jit_vmap_and_scan():
    model, audio = random_model(REFLECTING), real_audio(REFLECTING, 280, 3)

    def one(step, row):
        first, *rest = jax.numpy.split(row, 4, axis=-1)
        state, codes = step(None, first)
        return jax.numpy.concatenate([codes, *jax.lax.scan(step, state, jax.numpy.stack(rest))[1]], axis=-1)

    run = jax.jit(jax.vmap(one, (None, 0)))
    np.testing.assert_array_equal(codes := run(model.encoder_stream().step, audio), model.encode(audio).codes)
    assert relative_error(run(model.decoder_stream().step, codes), model.decode(codes)) < 1e-5
    with pytest.raises(codec.CodecError, match="at least 70 to start a stream, not 10"):
        model.encoder_stream().step(None, audio[0, :, :10])


def test_a_batch_streams_and_a_flushed_stream_starts_afresh():
    model, audio = random_model(REFLECTING), real_audio(REFLECTING, 95, 2)
    stream = model.encoder_stream()
    for _ in range(2):
        np.testing.assert_array_equal(streamed(stream, audio, [33]), model.encode(audio).codes)
    stream.push(audio)
    with pytest.raises(codec.CodecError, match="does not continue this stream"):
        stream.push(audio[0])


def test_a_model_that_cannot_stream_says_why():
    with pytest.raises(codec.CodecError, match=r"not causal .*, and it codes in segments, and its loudness scale"):
        random_model(LIKE_48KHZ).encoder_stream()

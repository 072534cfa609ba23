"""Streaming equals offline, also at a changing bandwidth, and lost frames are concealed."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import codec
from codec.config import resolve_model
from codec.inference.streaming import steps
from tests.support.cases import ARCHITECTURES, LIKE_24KHZ, LIKE_48KHZ, random_model, real_audio, relative_error, variant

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


@pytest.mark.parametrize("preset", ["tiny", "mimi_tiny", "speech_quick"])
def test_the_states_of_streams_of_different_ages_join_as_the_rows_of_one(preset):
    model = random_model(resolve_model(preset))
    audio, hop = 20 * real_audio(model.config, 32 * model.config.hop, 2), model.config.hop
    codes = np.random.default_rng(0).integers(model.config.codebook_size, size=(2, 2, 32))
    for step, whole, size in ((model.encoder_stream().step, audio, 8 * hop), (model.decoder_stream().step, codes, 8)):
        first, second, _, last = np.split(whole, range(size, 4 * size, size), axis=-1)
        states = [step(step(None, first[:1])[0], second[:1])[0], step(None, first[1:])[0]]
        alone = np.concatenate([step(state, row[None])[1] for state, row in zip(states, last, strict=True)])
        joined = jax.tree.map(lambda *rows: np.concatenate(rows), *states)
        assert relative_error(step(joined, last)[1], alone) < 1e-5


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


def programs():
    return [function._cache_size() for function in (steps.step_in_place, steps.dequantize)]


def decoded_latents(model, latents):
    return model.module.apply(model.variables, latents.T[None], method=lambda module, x: module.decoder(x))[0].T


@pytest.mark.slow
def test_the_bandwidth_changes_from_push_to_push_and_nothing_is_compiled_after_a_warm_up():
    model, audio = random_model(REFLECTING), real_audio(REFLECTING, 1003)[0]
    encoder, decoder, sent, heard = model.encoder_stream(12.8), model.decoder_stream(), [], []
    encoder.warm_up(), decoder.warm_up()
    before = programs()
    # The first changes come before the decoder has started.
    for index, chunk in enumerate(np.split(audio, [75, 80, 100, 200, 210, 950], axis=-1)):
        encoder.bandwidth = (6.4, 12.8)[index % 2]
        sent.append(encoder.push(chunk))
    sent = [sent[0][:1, :3], sent[0][:, 3:], *sent[1:], encoder.flush()]
    heard = np.concatenate([*map(decoder.push, sent), decoder.flush()], axis=-1)
    assert programs() == before and encoder.bandwidth == 6.4
    assert [len(codes) for codes in sent] == [1, 2, 4, 2, 4, 2, 4, 2, 2]
    offline = np.split(model.encode(audio, 12.8).codes, np.cumsum([codes.shape[1] for codes in sent])[:-1], axis=1)
    for codes, expected in zip(sent, offline, strict=True):
        np.testing.assert_array_equal(codes, expected[: len(codes)])
    tables = model.variables["codebook"]["quantizer"]["centroids"]
    latents = np.concatenate([sum(table[row] for table, row in zip(tables, codes, strict=False)) for codes in sent])
    assert relative_error(heard, jax.jit(partial(decoded_latents, model))(latents.T)) < 1e-5
    with pytest.raises(codec.CodecError, match=r"made for at most 6\.4 kbps"):
        model.encoder_stream(6.4).bandwidth = 12.8


@pytest.mark.parametrize("knows_what_follows", [False, True])
def test_lost_frames_repeat_the_last_one_or_lead_to_the_next(knows_what_follows):
    model = random_model(REFLECTING)
    codes, decoder = np.random.default_rng(0).integers(16, size=(4, 101)), model.decoder_stream()
    pieces = [decoder.push(codes[:, :20]), decoder.conceal(3, codes[:, 23:] if knows_what_follows else None)]
    heard = np.concatenate([*pieces, decoder.push(codes[:, 23:])], axis=-1)
    latents = model.dequantize(codes)
    latents[:, 19:24] = np.linspace(latents[:, 19], latents[:, 23], 5).T
    if not knows_what_follows:
        latents[:, 20:23] = latents[:, 19:20]
    assert relative_error(heard, jax.jit(partial(decoded_latents, model))(latents)) < 1e-5


@pytest.mark.slow
def test_a_long_loss_fades_out_and_any_loss_keeps_the_length():
    model = random_model(REFLECTING)
    codes, decoder = model.encode(real_audio(REFLECTING, 200, 2)).codes, model.decoder_stream()
    assert decoder.conceal(2, codes).shape == (2, 1, 20)
    pieces = [decoder.push(codes[..., :2]), decoder.conceal(100), decoder.conceal(700), decoder.push(codes)]
    heard = np.abs(np.concatenate([*pieces, decoder.flush()], axis=-1)).reshape(2, 822, 10).max(-1)
    assert (heard[:, 200] < 0.5 * heard[:, 80]).all() and heard[:, :241].all()
    assert not heard[:, 242:802].any() and heard[:, 802:].all()
    with pytest.raises(codec.CodecError, match="number of lost frames, not -1"):
        decoder.conceal(-1)

"""Each stream in a pool gets what it would get alone, whatever the others do."""

import jax
import numpy as np
import pytest

import codec
from tests.support.cases import ARCHITECTURES, random_model, real_audio, relative_error, variant
from tests.support.onnx_exports import assert_same_codes, model_named

CAUSAL = ["causal", "mimi", "source_filter", pytest.param("light", marks=pytest.mark.slow)]


def served(pool, seed, draw, pushes=60):
    """Open, push and close at random. Returns each stream's chunks and its whole output."""
    random, running, ended = np.random.default_rng(seed), {}, []

    def close(key):
        chunks, outputs = running.pop(key)
        ended.append((chunks, np.concatenate([*outputs, pool.close(key)], axis=-1)))

    for _ in range(pushes):
        # Keys return, so new streams get the places and the keys of old ones.
        keys = [key for key in random.permutation(pool.size).tolist() if random.random() < 0.7]
        chunks = {key: draw(random) for key in keys}
        results = pool.push(chunks)
        assert list(results) == keys
        for key in keys:
            given, outputs = running.setdefault(key, ([], []))
            given.append(chunks[key]), outputs.append(results[key])
        for key in [key for key in running if random.random() < 0.12]:
            close(key)
        assert pool.keys() == running.keys()
    for key in list(running):
        close(key)
    return ended


def some_frames(random):
    return random.choice([0, 1, 1, 1, 1, 2, 3, 21])


def some_codes(model, random, frames):
    return random.integers(model.config.codebook_size, size=(random.choice([1, model.config.codebooks]), frames))


def offline(model, chunks):
    latents = np.concatenate([model.dequantize(chunk) for chunk in chunks], axis=-1)
    return model.decode_latents(latents, dequantized=True)


@pytest.mark.parametrize("name", CAUSAL)
def test_decoded_streams_that_come_and_go_equal_their_offline_results(name):
    model = model_named(name)
    for seed in range(3):
        streams = served(model.decoder_pool(3), seed, lambda random: some_codes(model, random, some_frames(random)))
        assert len(streams) > 10
        for chunks, audio in streams:
            assert relative_error(audio, offline(model, chunks)) < 1e-4


@pytest.mark.parametrize("name", CAUSAL[:3])
def test_encoded_streams_that_come_and_go_equal_their_offline_results(name):
    model = model_named(name)
    speech, hop = 8 * real_audio(model.config, 16000)[0], model.config.hop

    def draw(random):
        length = some_frames(random) * hop + random.choice([0, 1, hop // 2])
        return speech[:, random.integers(8000) :][:, :length]

    for seed in range(3):
        streams = served(model.encoder_pool(3, model.bandwidths[-1]), seed, draw)
        assert len({codes.tobytes() for _, codes in streams}) > 10
        for chunks, codes in streams:
            if (audio := np.concatenate(chunks, axis=-1)).size:
                assert_same_codes(model, audio[None], codes[None])
            else:
                assert codes.shape == (model.config.codebooks, 0)


def test_a_pool_of_several_groups_gives_each_row_its_own_result():
    model, random = model_named("mimi"), np.random.default_rng(0)
    audio, codes = 8 * real_audio(model.config, 8 * model.config.hop, 11), random.integers(32, size=(11, 4, 8))

    def frame_by_frame(pool, rows):
        pushes = [pool.push(dict(enumerate(frames))) for frames in np.split(rows, 8, axis=-1)]
        return np.stack([np.concatenate([push[key] for push in pushes], axis=-1) for key in range(11)])

    assert relative_error(frame_by_frame(model.decoder_pool(11), codes), model.decode(codes)) < 1e-5
    assert_same_codes(model, audio, frame_by_frame(model.encoder_pool(11), audio))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", [True, False])
def test_nothing_is_compiled_after_a_warm_up(encoding, caplog):
    model = random_model(variant(ARCHITECTURES["causal"], latent_dim=6))  # No other test has compiled for it.
    pool, hop = model.encoder_pool(5) if encoding else model.decoder_pool(5), model.config.hop

    def draw(random):
        frames = some_frames(random)
        return np.ones((1, frames * hop + random.integers(hop))) if encoding else some_codes(model, random, frames)

    with jax.log_compiles():
        pool.warm_up()
        assert "Compiling" in caplog.text
        caplog.clear()
        served(pool, 0, draw, pushes=200)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("key", "chunk", "cause"),
    [
        ("ben", [[32]], "The code 32 is outside the codebook"),
        ("ben", [[0.5]], "Codes must be integers"),
        ("ben", [[[1]]], "no batch axis"),
        ("ben", [1, 2], r"is \[codebooks, frames\], with no batch axis, not \[2\]"),
        ("ben", None, "not NoneType"),
        ("cleo", [[1]], "The pool is full, with 2 streams"),
    ],
)
def test_a_refused_chunk_is_named_and_disturbs_no_stream(key, chunk, cause):
    model, codes = model_named("mimi"), np.random.default_rng(0).integers(32, size=(4, 3))
    pool = model.decoder_pool(2)
    first = pool.push({"anna": codes[:, :1], "ben": codes[:, :1]})
    with pytest.raises(codec.CodecError, match=f"Stream '{key}': .*{cause}") as refused:
        pool.push({"anna": codes[:, 1:], key: chunk})
    assert refused.value.key == key and list(pool.keys()) == ["anna", "ben"]
    for name, rest in pool.push({"anna": codes[:, 1:], "ben": codes[:, 1:]}).items():
        assert relative_error(np.concatenate([first[name], rest], axis=-1), model.decode(codes)) < 1e-5


def test_mistakes_with_a_pool_are_named():
    model = model_named("mimi")
    with pytest.raises(codec.CodecError, match="from 1 to 4,096, not 0"):
        model.decoder_pool(0)
    with pytest.raises(codec.CodecError, match="no open stream 'anna'"):
        model.decoder_pool(1).close("anna")
    with pytest.raises(codec.CodecError, match="takes a dict of chunks"):
        model.decoder_pool(1).push([[[1]]])
    with pytest.raises(codec.CodecError, match="cannot stream"):
        model_named("dac").decoder_pool(1)

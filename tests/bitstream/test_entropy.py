"""The integer language model, the range coder, and entropy-coded files."""

import io
import os
import subprocess
import sys
import tarfile

import constriction
import jax
import numpy as np
import pytest

import codec
from codec.bitstream import ecdc, entropy, language, payloads, predictor
from codec.config.language import LanguageRun, resolve_language
from codec.config.resolve import read_values, validate
from codec.formats import native
from codec.inference.offline import Segment
from codec.runs.checkpoints import Checkpoints
from codec.training.language import state
from codec.training.language.scores import bits_a_code
from codec.training.language.step import bits
from tests.bitstream.test_ecdc import split
from tests.support.cases import LIKE_24KHZ, LIKE_48KHZ, assert_identical, random_model, real_audio
from tests.support.paths import STORED

SMALL = ["lm.frames=3", "lm.embedding=8", "lm.width=16"]


def config_for(model):
    return resolve_language(model.config, SMALL, {"books": model.fingerprint.codebooks})


def random_params(model, seed=0, scale=0.3):
    random = np.random.default_rng(seed)
    draw = lambda leaf: scale * random.standard_normal(leaf.shape, np.float32)  # noqa: E731
    return jax.tree.map(draw, state.shapes(config_for(model)).params)


def float_bits_a_code(config, params, segments, used):
    """As `bits_a_code`, from the weights before they are rounded to integers."""
    (summariser, guesser), params = state.networks(config), jax.device_put(params)

    @jax.jit
    def cost(codes):
        summary = summariser.apply({"params": params["summariser"]}, codes, np.array([used]))
        return bits(guesser.apply({"params": params["guesser"]}, *summary), codes)[0, :, :used]

    return np.concatenate([cost(codes[None]) for codes in segments]).mean()


def language_model(model, params):
    return language.LanguageModel(config_for(model).lm, model.fingerprint.codebooks, predictor.to_integers(params))


def saved(folder, config=LIKE_24KHZ, seed=0):
    """A model whose language model is random, but for priors that fit the codes of `real_audio`."""
    model = random_model(config)
    params, codes = random_params(model, seed, 0.1), model.encode(real_audio(config, 110_000)[0], config.bandwidths[-1])
    params["guesser"]["priors"] = np.log2([np.bincount(row, minlength=1024) + 0.01 for row in codes.codes])
    native.save(model, folder)
    language.store(language_model(model, params), folder)
    return codec.load(folder)


def resealed(data, payload=None, **changes):
    """With a right outer checksum, as if the writer had been at fault."""
    header, file = split(data)[0] | changes, io.BytesIO()
    file.write(split(data)[1] if payload is None else payload)
    return ecdc._start(data[4], {key: header[key] for key in header if key != "crc"}, file) + file.getvalue()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("lm") / "model")


@pytest.fixture(scope="module")
def data(model):
    return model.compress(real_audio(LIKE_24KHZ, 24000)[0], lm=True)


def test_integers_cost_what_floats_do():
    model = random_model(LIKE_24KHZ)
    segments = [np.random.default_rng(0).integers(1024, size=(frames, 8), dtype=np.int32) for frames in (150, 2)]
    for used in (2, 8):
        given = config_for(model), random_params(model, scale=0.25), segments, used
        assert 10.1 < bits_a_code(*given) == pytest.approx(float_bits_a_code(*given), abs=0.003)


def test_no_product_can_overflow():
    weights = predictor.to_integers(random_params(random_model(LIKE_24KHZ), scale=30))
    for name in (name for name in weights if name.endswith("kernel")):
        assert 2**27 < 4096 * np.abs(weights[name].astype(int)).sum(-2).max() <= 2**30


def test_the_range_coder_uses_exactly_our_frequencies():
    """A stream's first 24 bits name a point of the table, so the ends of each code's interval can be probed."""
    odds = np.random.default_rng(0).integers(1 << 24, size=1024) >> np.arange(1024) % 26
    frequencies = predictor.frequencies(odds)
    assert frequencies.sum() == predictor.TOTAL and frequencies.min() == 1
    table = constriction.stream.model.Categorical(entropy._exactly(frequencies), perfect=False)
    for code, end in enumerate(np.cumsum(frequencies)):
        for point in (end - frequencies[code], end - 1):
            words = np.array([point << 8 | 128, 0], np.uint32)
            assert constriction.stream.queue.RangeDecoder(words).decode(table) == code


@pytest.mark.parametrize("scale", [0.3, 30])
def test_any_codes_come_back_across_blocks_however_unlikely(monkeypatch, scale):
    monkeypatch.setattr(payloads, "BLOCK_FRAMES", 136)
    model, file = random_model(LIKE_24KHZ), io.BytesIO()
    wild = language_model(model, params := random_params(model, scale=scale))
    codes = np.random.default_rng(0).integers(1024, size=(273, 2), dtype=np.int32)
    codes[::3] = 0  # The code that gets what rounding leaves over.
    payloads.write([Segment(None, np.split(codes, [1, 200]))], payloads.EntropyCoded(file, LIKE_24KHZ, 2, wild))
    ideal = codes.size * bits_a_code(config_for(model), params, [np.pad(codes, ((0, 0), (0, 6)))], 2) / 8
    assert ideal < file.tell() < ideal + 3 * 12
    file.seek(0)
    (segment,) = payloads.EntropyCoded(file, LIKE_24KHZ, 2, wild).segments(273 * 320, "it")
    np.testing.assert_array_equal(np.concatenate(list(segment.codes)), codes)


@pytest.mark.parametrize(("config", "length"), [(LIKE_24KHZ, 24000), (LIKE_48KHZ, 110_000)])
def test_a_smaller_file_gives_the_same_audio(tmp_path, config, length):
    model, audio = saved(tmp_path / "model", config), real_audio(config, length)[0]
    plain, coded = model.compress(audio), model.compress(audio, lm=True)
    assert len(coded) < 0.9 * len(plain) and coded[4] != 0 and split(coded)[0]["scheme"] == "integer-lm-1"
    assert split(coded)[0]["bytes"] == payloads.coded_size(config, model.encode(audio), model.language_models.newest)
    np.testing.assert_array_equal(model.decompress(coded), model.decompress(plain))


def test_what_would_not_shrink_is_stored_plainly(model):
    audio = real_audio(LIKE_24KHZ, 900)[0]
    assert model.compress(audio, lm=True) == model.compress(audio)


def test_any_flipped_byte_or_cut_is_an_error(model, data):
    for place in range(len(data)):
        for damaged in (data[:place] + bytes([data[place] ^ mask]) + data[place + 1 :] for mask in (1, 128, 255)):
            with pytest.raises(codec.CodecError):
                model.decompress(damaged)
        with pytest.raises(codec.CodecError):
            model.decompress(data[:place])


def test_wrong_codes_behind_a_right_checksum_leave_no_audio(model, data, tmp_path):
    payload = split(data)[1]
    assert resealed(data) == data
    for damaged, message in [
        (resealed(data, payload[:20] + b"\0\0" + payload[22:]), "other codes|cannot be decoded"),
        (resealed(data, b"\xff" * len(payload)), "damaged"),
        (resealed(data, codes=1), "checksum does not match"),
        (resealed(data, al=1 << 39, fr=-(-(1 << 39) // 320)), "damaged"),
        (resealed(data, scheme="integer-lm-2"), "Upgrade"),
        (resealed(data, model="../model"), "no valid 'model'"),
    ]:
        (tmp_path / "a.ecdc").write_bytes(damaged)
        with pytest.raises(codec.CodecError, match=message):
            codec.decompress(tmp_path / "a.ecdc", model=model)
        assert os.listdir(tmp_path) == ["a.ecdc"]


def test_the_wrong_language_model_is_named_and_a_replaced_one_is_kept(model, data, tmp_path, run):
    needed = model.language_models.newest
    for other in (random_model(LIKE_24KHZ), saved(tmp_path / "other", seed=1)):
        with pytest.raises(codec.CodecError, match=f"needs the language model {needed.fingerprint}"):
            other.decompress(data)
    saved(tmp_path / "model")
    newer = saved(tmp_path / "model", seed=1)
    assert newer.language_models.newest.fingerprint != needed.fingerprint
    assert run("convert", tmp_path / "model", tmp_path / "copy")[0] == 0
    for both in (newer, codec.load(tmp_path / "copy")):
        np.testing.assert_array_equal(both.decompress(data), model.decompress(data))
    assert "left out" in run("convert", tmp_path / "model", tmp_path / "a.safetensors")[1]


def test_a_missing_stale_or_damaged_language_model_stops_only_lm(tmp_path):
    audio, folder = real_audio(LIKE_24KHZ, 900)[0], tmp_path / "model"
    with pytest.raises(codec.CodecError, match="codec train-lm"):
        random_model(LIKE_24KHZ).compress(audio, lm=True)
    saved(folder)
    native.save(random_model(LIKE_24KHZ, seed=1), folder)
    with pytest.raises(codec.CodecError, match="codebooks have changed"):
        codec.load(folder).compress(audio, lm=True)
    whole = (folder / language.NEWEST).read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        (folder / language.NEWEST).write_bytes(damaged)
        assert codec.load(folder).compress(audio)
        with pytest.raises(codec.CodecError, match=r"lm\.safetensors is damaged"):
            codec.load(folder).compress(audio, lm=True)


@pytest.fixture
def stored(tmp_path):
    """A model, the run that trained its language model, a file and that file's codes. Never rewrite it."""
    with tarfile.open(STORED / "entropy-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_stored_run_holds_the_stored_language_model(stored):
    config, model = validate(LanguageRun, read_values(stored / "run" / "config.yaml")), codec.load(stored / "model")
    step, restored = Checkpoints(stored / "run" / "checkpoints").read_newest(state.shapes(config))
    assert step == 600
    assert_identical(predictor.to_integers(restored.params), model.language_models.newest.weights)


GOLDEN = """
import numpy as np, codec
from codec.bitstream import ecdc, entropy
model, codes, data = codec.load("model"), np.load("codes.npy").T, open("clip.ecdc", "rb")
reader = ecdc.Reader(data, "clip")
assert reader.header["lm"]
np.testing.assert_array_equal([row for _, blocks in reader.segments(model) for block in blocks for row in block], codes)
again = entropy.Coder(model.language_models.newest, codes.shape[1]).encode(codes)
assert open("clip.ecdc", "rb").read().endswith(again) and len(again) + 4 == reader.payload_bytes
"""


@pytest.mark.parametrize(
    "setting",
    [
        {},
        pytest.param({"JAX_DISABLE_JIT": "1"}, marks=pytest.mark.slow),
        {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"},
        {"JAX_ENABLE_X64": "1"},
    ],
    ids=str,
)
def test_the_stored_file_and_its_codes_give_each_other_everywhere(stored, setting):
    environment = os.environ | setting | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    subprocess.run([sys.executable, "-c", GOLDEN], cwd=stored, env=environment, check=True)


def test_a_language_model_of_a_later_version_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(language, "VERSION", language.VERSION + 1)
        saved(tmp_path / "model")
    with pytest.raises(codec.CodecError, match=r"format version 2; this release reads 1\. Upgrade"):
        codec.load(tmp_path / "model").compress(real_audio(LIKE_24KHZ, 640)[0], lm=True)

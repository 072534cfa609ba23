""".ecdc files, and the commands that make and read them."""

import io
import json
import os
import random
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import codec
from codec.bitstream import payloads
from codec.formats import native
from codec.inference.offline import Segment
from tests.support.cases import LIKE_24KHZ, LIKE_48KHZ, SPEECH, random_model, real_audio, relative_error


def split(data):
    size = struct.unpack("!I", data[5:9])[0]
    return json.loads(data[9 : 9 + size]), data[9 + size :]


def join(header, payload):
    return b"ECDC\0" + struct.pack("!I", len(text := json.dumps(header).encode())) + text + payload


def as_theirs(data, **changes):
    header, payload = split(data)
    return join({key: header[key] for key in ("m", "al", "nc", "lm")} | changes, payload)


@pytest.fixture(scope="module")
def model():
    return random_model(LIKE_24KHZ)


@pytest.fixture(scope="module")
def data(model):
    return model.compress(real_audio(LIKE_24KHZ, 53760)[0])


@pytest.fixture
def folder(tmp_path, model, monkeypatch):
    native.save(model, tmp_path / "model")
    soundfile.write(tmp_path / "Голос [1].v2.FLAC", real_audio(LIKE_48KHZ, 22050)[0].T, 44100)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def packed(segments, config):
    payloads.write(segments, payload := payloads.Plain(io.BytesIO(), config, 0))
    return payload.file.getvalue()


def test_bits_are_packed_lowest_first_across_blocks():
    segments = [Segment(np.float32(1), [np.array([[1, 1023]]), np.array([[2, 512]])]), Segment(None, [np.array([[5]])])]
    codes = (1 | 1023 << 10 | 2 << 20 | 512 << 30).to_bytes(5, "little")
    assert packed(segments, LIKE_24KHZ) == b"\x3f\x80\0\0" + codes + b"\5\0"


def test_53760_samples_take_1680_bytes(data):
    header, payload = split(data)
    assert (header["al"], header["nc"], header["fr"], header["lm"], len(payload)) == (53760, 8, 168, False, 1680)


@pytest.mark.parametrize(
    ("config", "length"), [(LIKE_24KHZ, 1), (LIKE_24KHZ, 1_400_001), (LIKE_48KHZ, 47840), (LIKE_48KHZ, 460_000)]
)
def test_a_file_decodes_as_its_codes_do(config, length):
    model, audio = random_model(config), real_audio(config, length)[0]
    data, expected = model.compress(audio, 3), model.decode(model.encode(audio, 3))
    for version in (data, as_theirs(data), as_theirs(data, m="my_encodec", fr=split(data)[0]["fr"])):
        assert relative_error(model.decompress(version), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], "checksum does not match"),
        (lambda data: data[:-1], "is cut short: it has 1679 bytes of codes, not 1680"),
        (lambda data: data[:30], "cut short, inside its header"),
        (lambda data: data + b"x", "has bytes after its end"),
        (lambda data: b"", "is empty"),
        (lambda data: b"RIFF" + data[4:], "not an .ecdc file"),
        (lambda data: data[:5] + b"\xff\xff\xff\xff" + data[9:], "claims a header of 4294967295 bytes"),
        (lambda data: as_theirs(data, al=10**30), "claims 10000"),
        (lambda data: as_theirs(data, al=10**12), "cut short, or was made with another model"),
        (lambda data: as_theirs(data, nc=0), "in 0 codebooks"),
        (lambda data: as_theirs(data, al=True), "no valid 'al'"),
        (lambda data: as_theirs(data, m="encodec_48khz"), r"another model \(encodec_48khz\)"),
        (lambda data: as_theirs(data, lm=True), "Meta's float language model"),
        (lambda data: as_theirs(data, jax=99), "format version 99"),
    ],
)
def test_an_error_says_what_is_wrong(model, data, change, message):
    with pytest.raises(codec.CodecError, match=message):
        model.decompress(change(data))


def test_other_codebooks_are_refused_and_a_fine_tuned_decoder_is_not(model, data):
    other = random_model(LIKE_24KHZ, seed=1)
    with pytest.raises(codec.CodecError, match="was made with another model"):
        other.decompress(data)
    with pytest.warns(UserWarning, match="as after fine-tuning"):
        codec.Model(LIKE_24KHZ, model.variables | {"params": other.variables["params"]}).decompress(data)


@pytest.mark.parametrize("config", [LIKE_24KHZ, LIKE_48KHZ], ids=["plain", "scaled"])
def test_a_mutated_file_gives_a_clear_error_or_the_right_audio(config):
    model, draw = random_model(config), random.Random(0)
    data = model.compress(real_audio(config, 1500)[0])
    right = model.decompress(data)
    flips = [data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8)]
    places = [sorted((start := draw.randrange(len(data)), start + draw.randrange(9))) for _ in range(1500)]
    for mutated in flips + [data[:a] + draw.randbytes(draw.randrange(4)) + data[b:] for a, b in places]:
        try:
            decoded = model.decompress(mutated)
        except codec.CodecError:
            continue
        np.testing.assert_array_equal(decoded, right)


def test_default_names_the_round_trip_and_no_overwriting(run, folder):
    note = "Note: Голос [1].v2.FLAC is mixed down from 2 channels to 1 and resampled from 44100 to 24000 Hz"
    assert run("compress", "Голос [1].v2.FLAC", "-m", "model") == (0, said := f"{note} for this model.\n")
    assert run("decompress", "Голос [1].v2.ecdc", "-m", "model", "-r") == (0, "")
    assert run("compress", "Голос [1].v2.FLAC", "trip.flac", "-m", "model", "-r") == (0, said)
    (wav, rate), (flac, _) = soundfile.read("Голос [1].v2_decompressed.wav"), soundfile.read("trip.flac")
    assert (wav.shape, rate, soundfile.info("trip.flac").format) == ((12000,), 24000, "FLAC")
    np.testing.assert_allclose(wav, flac, atol=1e-4)
    assert "Use -f" in run("compress", "Голос [1].v2.FLAC", "-m", "model", "-b", 1.5)[1]
    assert "codebooks:    8" in run("info", "Голос [1].v2.ecdc")[1]
    assert run("compress", "Голос [1].v2.FLAC", "-m", "model", "-b", 1.5, "-f")[0] == 0
    assert "codebooks:    2" in run("info", "Голос [1].v2.ecdc")[1]


def test_loud_audio_is_limited_with_a_warning_or_rescaled(run, folder):
    native.save(random_model(LIKE_48KHZ), folder / "stereo")
    audio = real_audio(LIKE_48KHZ, 4000)[0].T
    soundfile.write("loud.wav", 15 * audio / np.abs(audio).max(), 48000, "FLOAT")
    assert "Warning: the audio peaks at" in run("compress", "loud.wav", "limited.wav", "-m", "stereo")[1]
    assert run("compress", "loud.wav", "rescaled.wav", "-m", "stereo", "-r") == (0, "")
    limited, rescaled = (np.abs(soundfile.read(name)[0]) for name in ("limited.wav", "rescaled.wav"))
    assert 1 <= (limited > 0.9999).sum() < 10 and (rescaled > 0.9899).sum() == 1


def test_metas_models_are_the_defaults(run, folder, monkeypatch):
    asked = []
    named = codec.Model(LIKE_24KHZ, random_model(LIKE_24KHZ).variables, "encodec_24khz")
    monkeypatch.setattr("codec.compression.load", lambda name: asked.append(name) or named)
    for command in (
        ["compress", SPEECH, "a.ecdc"],
        ["compress", SPEECH, "b.ecdc", "--hq"],
        ["decompress", "a.ecdc", "-r"],
    ):
        assert run(*command)[0] == 0
    assert asked == ["facebook/encodec_24khz", "facebook/encodec_48khz", "facebook/encodec_24khz"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compress", "missing.wav", "-m", "model"], "missing.wav does not exist"),
        (["compress", "model", "-m", "model"], "is a folder"),
        (["compress", "model/config.json", "a.ecdc", "-m", "model"], "not audio"),
        (["compress", "nan.wav", "-m", "model"], "NaN"),
        (["compress", "cut.flac", "-m", "model"], "damaged"),
        (["compress", "good.ecdc", "b.wav", "-m", "model"], "compressed already"),
        (["compress", "nan.wav", "a.mp3", "-m", "model"], "must end in .ecdc or .wav or .flac"),
        (["compress", "nan.wav", "no/a.ecdc", "-m", "model"], "does not exist"),
        (["compress", "nan.wav", "-m", "model", "-b", "7"], "Choose from 1.5, 3, 6"),
        (["compress", "nan.wav", "-m", "model", "--hq"], "cannot go with -m"),
        (["decompress", "good.ecdc"], "Give the model with -m"),
        (["decompress", "nan.wav", "-m", "model"], "not an .ecdc file"),
    ],
)
def test_a_failed_command_leaves_no_file(run, folder, data, arguments, message):
    soundfile.write("nan.wav", np.append(np.zeros(200_000), np.nan), 24000, "FLOAT")
    (folder / "good.ecdc").write_bytes(data)
    (folder / "cut.flac").write_bytes(SPEECH.read_bytes()[:30])
    before = set(folder.iterdir())
    status, output = run(*arguments)
    assert status == 1 and message in output and output.count("\n") == 1
    assert set(folder.iterdir()) == before


def test_pipes(folder, model):
    def through(command, data):
        arguments = [sys.executable, "-m", "codec", command, "-", "-m", "model", "-r"]
        return subprocess.run(arguments, input=data, capture_output=True, check=True).stdout

    shutil.copy(SPEECH, name := os.fsdecode(b"caf\xe9.flac"))
    compressed = through("compress", SPEECH.read_bytes())
    assert compressed == codec.compress(name, model=model).read_bytes()
    assert soundfile.info(io.BytesIO(through("decompress", compressed))).frames == split(compressed)[0]["al"]

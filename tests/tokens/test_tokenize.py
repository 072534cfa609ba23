import json

import jax
import numpy as np
import soundfile

import codec
from codec.files import read_rows
from codec.formats import native
from codec.tokens import encoding as tokens
from tests.support.cases import ARCHITECTURES, random_model, real_audio, variant

CONFIG = variant(ARCHITECTURES["causal"], loudness_scale=True, lstm_layers=0, residual_layers=0)


def test_a_corpus_becomes_arrays_on_several_devices_and_resumes(run, tmp_path, monkeypatch):
    model, source, out = random_model(CONFIG), tmp_path / "audio", tmp_path / "tokens"
    native.save(model, tmp_path / "model")
    (source / "sub").mkdir(parents=True)
    lengths = {f"sub/{index}.wav": 100 + 31 * index for index in range(9)} | {"long.wav": 31 * 8000, "long.flac": 90}
    for name, length in lengths.items():
        soundfile.write(source / name, real_audio(CONFIG, length)[0, 0], 8000)
    (source / "empty.mp3").touch()
    soundfile.write(source / "nan.wav", np.full(200, np.nan), 8000, "FLOAT")
    devices, encode = set(), tokens.encode_group
    monkeypatch.setattr(tokens, "encode_group", lambda *given: devices.add(jax.device_put(0).device) or encode(*given))
    command = "tokenize", source, out, "-m", tmp_path / "model"

    status, output = run(*command)
    assert status == 0 and "11 recordings coded and 0 there" in output and len(devices) > 1
    assert [name in (out / "failed.txt").read_text() for name in ("empty.mp3", "nan.wav")] == [True, True]
    rows = read_rows(out / "index.jsonl")
    assert {row["name"]: row["length"] for row in rows} == lengths
    for row in rows:
        expected = model.encode(codec.read_audio(source / row["name"], 8000, 1))
        assert (np.load(out / row["codes"]) != expected.codes).any(0).mean() < 0.005
        np.testing.assert_allclose(row["scales"], expected.scales, rtol=1e-6)

    # As a kill leaves it, and with one recording changed since.
    (out / "index.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:9]) + '{"name": "sub/')
    soundfile.write(source / "sub/0.wav", np.zeros(55), 8000)
    assert "3 recordings coded and 8 there" in run(*command)[1]
    assert [row["length"] for row in read_rows(out / "index.jsonl")] == [
        55 if r["name"] == "sub/0.wav" else r["length"] for r in rows
    ]
    assert "differ in codebooks" in run(*command, "-b", 12.8)[1]

"""One GPU or TPU gives the CPU's results, and trains."""

import jax
import numpy as np
import pytest

import codec
from codec.cli import main
from codec.config import resolve
from codec.data import SAMPLE
from codec.files import read_rows
from codec.nn.kernels import platforms
from tests.support.cases import LIKE_48KHZ, SPEECH, random_model, real_audio, relative_error

pytestmark = pytest.mark.accelerator
FULL_SIZE = resolve("encodec_24khz").model


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    assert stopped.value.code == 0


def on_the_cpu(model, clips):
    with platforms.on_the_cpu(), platforms.forcing("cpu"):
        copy = codec.Model(model.config, model.variables)
        encoded = copy.encode(clips, 6)
        return encoded, copy.decode(encoded)


def differing_frames(actual, expected):
    return np.mean(np.concatenate([(a != b).any(0) for a, b in zip(actual, expected, strict=True)]))


def test_the_doctor_passes(tmp_path):
    command("doctor", "--out", tmp_path)


@pytest.mark.parametrize("config", [FULL_SIZE, LIKE_48KHZ], ids=["24 kHz at full size", "segments"])
def test_a_batch_gets_the_cpus_codes_and_audio(config):
    model, clips = random_model(config), [real_audio(config, length, 2)[1] for length in (100_000, 24_001, 500)]
    expected, heard = on_the_cpu(model, clips)
    assert model.engine.accelerated
    assert differing_frames(*([item.codes for item in side] for side in (model.encode(clips, 6), expected))) < 0.01
    assert max(map(relative_error, model.decode(expected), heard)) < 1e-4


def test_the_module_and_a_stream_give_the_cpus_codes():
    model, audio = random_model(FULL_SIZE), real_audio(FULL_SIZE, 96_000)
    (expected,), _ = on_the_cpu(model, [audio[0]])
    whole, _ = jax.jit(lambda *given: model.module.apply(*given, method="encode"))(model.variables, audio.mT)
    stream = model.encoder_stream(6)
    streamed = np.concatenate([*map(stream.push, np.split(audio[0], 300, axis=-1)), stream.flush()], axis=-1)
    for codes in (np.asarray(whole[0]).T, streamed):
        assert differing_frames([codes], [expected.codes]) < 0.01


def test_a_run_learns_in_bfloat16_resumes_and_codes_files(tmp_path):
    run = tmp_path / "run"
    command("train", "tiny", "mesh.data=1", "train.precision=bfloat16", "train.steps=200", "--out", run, "--profile")
    command("train", run, "train.steps=300")
    rows = read_rows(run / "metrics.jsonl")
    first, last = (np.mean([row["loss/mel"] for row in part]) for part in (rows[:2], rows[-4:]))
    assert rows[-1]["step"] == 300 and rows[-1]["train/skipped"] == 0 and last < 0.8 * first
    command("compress", SPEECH, tmp_path / "a.ecdc", "-m", run)
    command("decompress", tmp_path / "a.ecdc", "-m", run)
    command("tokenize", SAMPLE, tmp_path / "tokens", "-m", run)
    assert len(read_rows(tmp_path / "tokens" / "index.jsonl")) == 13

"""`codec train-lm`, from the command to a smaller file."""

import json
import shutil

import jax
import numpy as np
import pytest

import codec
from codec.cli import main
from codec.config.language import LanguageRun, resolve_language
from codec.config.resolve import read_values, validate
from codec.data import SAMPLE
from codec.families.encodec import meta
from codec.files import read_rows
from codec.formats import native, transformers
from codec.runs.checkpoints import Checkpoints
from codec.training.language import state
from codec.training.language.scores import bits_a_code
from codec.training.language.task import LanguageTask
from parallel.mesh import global_batch
from tests.bitstream.test_entropy import SMALL, float_bits_a_code, random_params
from tests.support.cases import LIKE_24KHZ, SPEECH, assert_close, random_model, real_audio, variant
from tests.support.processes import started
from tests.support.runs import stop_after

CODEC = variant(LIKE_24KHZ, codebook_size=32, codebooks=4, bandwidths=(0.75, 1.5))
SETTINGS = [*SMALL, "mesh.data=1", "data.clip_seconds=0.3", "data.valid_clips=2", "data.valid_clip_seconds=1"]
SETTINGS += ["optimizer.name=adam", "optimizer.learning_rate=0.01", "train.steps=60", "train.log_every=10"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    native.save(random_model(CODEC), folder := tmp_path_factory.mktemp("lm") / "a model [é]")
    with pytest.raises(SystemExit, match="0"):
        main(["train-lm", str(SAMPLE), "-m", str(folder), *SETTINGS])
    return folder


def test_it_learns_every_bandwidth(trained):
    first, last = read_rows(trained / "lm" / "validation.jsonl")
    for bandwidth in ("0.75kbps", "1.5kbps"):
        assert first[f"valid/bits/{bandwidth}"] == pytest.approx(5)
        assert last[f"valid/bits/{bandwidth}"] < 4.3
    assert read_rows(trained / "lm" / "metrics.jsonl")[-1]["loss/bits"] < 4.3


def test_rounding_the_trained_weights_to_integers_costs_next_to_nothing(trained):
    config = validate(LanguageRun, read_values(trained / "lm" / "config.yaml"))
    _, learnt = Checkpoints(trained / "lm" / "checkpoints").read_newest(state.shapes(config))
    model = codec.load(trained)
    codes = model.encode(codec.read_audio(SPEECH, model.sample_rate, 1)[:, :48000], 1.5).codes.T
    given = config, learnt.params, [codes], 4
    assert bits_a_code(*given) == pytest.approx(float_bits_a_code(*given), abs=0.01)


def test_the_commands_use_it(trained, run, tmp_path):
    for name, flags in (("plain", []), ("coded", ["--lm"])):
        assert run("compress", SPEECH, tmp_path / f"{name}.ecdc", "-m", trained, *flags)[0] == 0
        assert run("decompress", tmp_path / f"{name}.ecdc", tmp_path / f"{name}.wav", "-m", trained)[0] == 0
    assert (tmp_path / "coded.ecdc").stat().st_size < 0.9 * (tmp_path / "plain.ecdc").stat().st_size
    assert (tmp_path / "coded.wav").read_bytes() == (tmp_path / "plain.wav").read_bytes()
    name = f"language model {codec.load(trained).language_models.newest.fingerprint}"
    assert name in run("info", tmp_path / "coded.ecdc")[1] and name in run("info", trained)[1]
    assert "with --lm" in run("eval", SPEECH, "-m", trained, "--out", tmp_path)[1]
    row = json.loads((tmp_path / "scores.json").read_text())["results"][1]
    assert f"({row['coded_kbps']:.2f} kbps)" in run("info", tmp_path / "coded.ecdc")[1]


def test_another_tools_model_gets_a_native_folder_and_a_stopped_run_goes_on(trained, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.write(random_model(CODEC), tmp_path / "theirs")
    with monkeypatch.context() as patch:
        stop_after(patch, 20)
        assert run("train-lm", SAMPLE, "-m", "theirs", *SETTINGS)[0] == 130
    assert not list(tmp_path.rglob("lm*.safetensors"))
    status, output = run("train-lm", SAMPLE, "-m", "theirs", *SETTINGS)
    assert status == 0 and "Resuming" in output and "--lm -m runs/theirs-with-lm" in output
    ours, unbroken = (codec.load(folder).language_models.newest for folder in ("runs/theirs-with-lm", trained))
    assert ours.fingerprint == unbroken.fingerprint

    meta.write(random_model(CODEC, seed=1), tmp_path / "theirs.safetensors")
    assert "holds another model" in run("train-lm", SAMPLE, "-m", "theirs.safetensors", *SETTINGS)[1]


def test_mistakes_are_named(trained, run, tmp_path):
    for override, message in [("lm.width=8", "16 there"), ("lm.widht=8", "mean width"), ("model.filters=4", "lm.*")]:
        status, output = run("train-lm", SAMPLE, "-m", trained, *SETTINGS, override)
        assert status == 1 and message in output
    assert "run of a language model" in run("train", "tiny", "--out", trained / "lm")[1]
    assert "language model's run" in run("info", trained / "lm")[1]
    assert "language model of the codec" in run("info", trained / "lm.safetensors")[1]
    native.save(random_model(CODEC, seed=1), shutil.copytree(trained, tmp_path / "retrained"))
    assert "another model: books" in run("train-lm", SAMPLE, "-m", tmp_path / "retrained", *SETTINGS)[1]


@pytest.mark.parametrize(
    "more", ["mesh.shard_optimizer=true", pytest.param("mesh.schedule=interleaved", marks=pytest.mark.slow)]
)
def test_the_layout_does_not_change_the_step(more):
    model, results = random_model(CODEC), []
    audio = real_audio(CODEC, 7200, batch=8).mT
    for layout in ([], ["mesh.data=2", "mesh.stages=2", "mesh.microbatches=2", more]):
        task = LanguageTask(resolve_language(CODEC, SETTINGS + layout, {"books": ""}), model, None, "")
        first = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), task.shapes())
        step = task.step(task.mesh(), 1)
        placed = step.place(first._replace(params=random_params(model)))
        new, metrics = step(placed, global_batch(step.mesh, audio, 8), 1)
        results.append((step.gather(new).optimizer[0].mu, metrics["loss/bits"]))
    assert min(np.abs(gradient).max() for gradient in jax.tree.leaves(results[0])) > 1e-5
    assert_close(*results, 1e-4)


@pytest.mark.slow
def test_two_processes_learn_what_one_does(trained, tmp_path):
    native.save(random_model(CODEC), folder := tmp_path / "model")
    with started(tmp_path, [["train-lm", SAMPLE, "-m", folder, *SETTINGS, "mesh.data=2"]] * 2) as processes:
        assert [process.finish() for process in processes] == [0, 0], processes[0].output + processes[1].output
    two, one = (read_rows(run / "lm" / "validation.jsonl")[-1] for run in (folder, trained))
    assert two == pytest.approx(one, abs=0.01) and codec.load(folder).language_models.newest

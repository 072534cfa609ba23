"""`codec train light_decoder`: a new decoder for a model's tokens, trained on clips that pass the frozen part once."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

import codec
from codec.audio.reading import resample
from codec.data import SAMPLE, sources
from codec.files import read_rows
from codec.training.codec import finetune, state
from codec.training.codec.phases import Phase
from codec.training.codec.stored import StoredClips
from codec.training.codec.task import build_step
from codec.training.inputs import Inputs
from codec.training.layout import meshes
from codec.training.report import empty_band
from codec.training.report.display import Display
from parallel.mesh import global_batch, to_host
from tests.support.cases import SPEECH, assert_close, assert_identical, real_audio, relative_error
from tests.support.onnx_exports import model_named
from tests.support.runs import stop_after

SMALL = [
    *("model.decoder.width=16", "model.decoder.decoder_blocks=1", "model.decoder.waveform_hz=2000"),
    *("data.clip_seconds=0.128", "data.valid_clips=1", "data.valid_clip_seconds=1", "loss.mel_windows=[64]"),
    *("discriminator.extra=[{kind: magnitude, window: 64, filters: 2}]", "optimizer.warmup_steps=2"),
    *("train.batch_size=4", "train.steps=20", "mesh.data=1"),
]
TRAIN = ["train", "light_decoder", "--init", "source", "--data", SAMPLE / "speech", *SMALL]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_named("mimi").save("source")
    return codec.load("source")


def configured(*overrides):
    flags = {"data": {"sources": [str(SAMPLE / "speech")]}}
    return finetune.configure("source", None, "light_decoder", [*SMALL, *overrides], flags)


def prepared(*overrides):
    """The first state, and what makes the stored clips of some examples."""
    config, start = configured(*overrides)
    inputs = Inputs(config, Display(quiet=True))
    first = state.initial(config, inputs.sampler, start)
    model = state.averaged_model(config, first)
    return first, lambda examples: StoredClips(config, model, inputs, examples, print, lambda: None)


def test_the_result_learns_and_decodes_what_its_source_wrote(source, ok):
    said = ok(*TRAIN, "model.decoder.sample_rate=16000", "--out", "run")
    assert "keeps the first 2 layers" in said and "Running the frozen part once" in said
    assert "MFLOP at 16000 Hz, where the old one takes" in said
    card = Path("run/model/README.md").read_text()
    assert "| Frozen | the encoder and the quantizer |" in card and "the first 2 layers of its decoder" in card
    distances = [row["valid/mel_distance/1.25kbps"] for row in read_rows(Path("run/validation.jsonl"))]
    assert distances[-1] < distances[0]

    light, audio = codec.load("run"), 8 * real_audio(source.config, 2000)[0]
    old, new = source.variables["params"], light.variables["params"]
    assert_identical([new["encoder"], new["quantizer"]], [old["encoder"], old["quantizer"]])
    assert_identical(new["decoder"]["kept_transformer_0"], old["decoder"]["transformer_0"])
    expected, sender, receiver = light.decode(source.encode(audio)), source.packet_encoder(), light.packet_decoder()
    assert expected.shape == (1, 4000)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(light.decompress(source.compress(audio)), expected, atol=1e-5)
        heard = np.concatenate([receiver.push(sender.push(audio) + sender.flush()), receiver.flush()], axis=-1)
    assert relative_error(heard, expected) < 1e-4

    ok("tokenize", SPEECH, "tokens", "-m", "source")
    assert "Warning" not in ok("detokenize", "tokens", "heard", "-m", "run", "-r")
    assert [soundfile.info(path).samplerate for path in Path("heard").rglob("*.wav")] == [16000]


def test_a_stored_clip_has_the_features_that_its_target_gives_and_depends_on_its_example_alone(source):
    # A clip as long as an excerpt has all the context that its features had.
    settings = ["data.clip_seconds=10", "quantizer.bandwidth_dropout=false", "model.decoder.sample_rate=16000"]
    _, stored = prepared(*settings, "train.steps=2")
    targets, features = next(stored(range(4)).batches(range(1, 2)))
    assert_identical(next(stored([2]).batches(range(1, 2))), (targets[2:3], features[2:3]))
    assert len({row.tobytes() for row in targets}) == 4

    audio = resample(targets[0].T.astype(np.float32), 16000, 8000, 1)
    x = source.dequantize(source.encode(audio, source.bandwidths[-1]).codes).T[None]
    for layer in source.config.decoder_layers()[:2]:
        x = jax.jit(layer.apply)({"params": source.variables["params"]["decoder"][layer.name]}, x)
    assert relative_error(features[0], x[0]) < 1e-3


@pytest.mark.slow
def test_every_layout_takes_the_same_five_steps_on_stored_clips(source):
    judged = ["discriminator.start_step=1", "discriminator.warmup_steps=1"]
    first, stored = prepared(*judged)
    first = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, first)
    batches = list(stored(range(4)).batches(range(1, 6)))

    def change(*mesh):
        config = configured(*judged, "train.precision=float64", *mesh)[0]
        with jax.enable_x64(True):
            step = build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)
            current = step.place(first)
            for number, batch in enumerate(batches, 1):
                current, logged = step(current, jax.tree.map(lambda x: global_batch(step.mesh, x, 4), batch), number)
            assert logged["train/skipped"] == 0 and logged["train/update_norm"] > 0
            return jax.tree.map(np.subtract, to_host(step.gather(current)), first), to_host(logged)

    assert_close(change("mesh.data=2", "mesh.stages=2", "mesh.microbatches=2"), change(), 1e-5)


@pytest.mark.slow
def test_a_stopped_run_resumes_on_the_same_clips(source, ok, run, monkeypatch):
    ok(*TRAIN, "--out", "whole")
    with monkeypatch.context() as patch:
        stop_after(patch, 7)
        run(*TRAIN, "--out", "parted")
    assert codec.load("parted").run_link.step < 20
    ok(*TRAIN, "--out", "parted")
    assert_identical(codec.load("parted").variables, codec.load("whole").variables)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.kept_layers=99", "only 8 layers of source can be kept"),
        ("model.decoder.sample_rate=22050", "Choose a multiple of 125, such as 16000"),
        ("model.decoder.sample_rate=4000", "must be at least sample_rate=8000"),
        ("model.codebooks=2", "Leave out model.codebooks"),
        ("train.freeze=nothing", "train.stored_hours needs train.freeze=encoder"),
    ],
)
def test_a_decoder_that_cannot_be_trained_is_refused(source, refused, override, cause):
    assert cause in refused(*TRAIN, override)


def test_without_a_model_the_recipe_asks_for_one(source, refused):
    assert "--init" in refused("train", "light_decoder")


@pytest.mark.parametrize(("folder", "warned"), [("narrow", True), ("wide", False)])
def test_a_corpus_with_nothing_in_the_added_band_gets_a_warning(tmp_path, folder, warned):
    noise, messages = 0.1 * np.random.default_rng(0).standard_normal((1, 64000), np.float32), []
    (tmp_path / folder).mkdir()
    # A file at a high rate may still hold only a narrow band.
    audio = resample(noise[:, :16000], 8000, 32000, 1) if warned else noise
    soundfile.write(tmp_path / folder / "a.wav", audio.T, 32000)
    empty_band.check(model_named("light").config, sources.index(str(tmp_path / folder)).recordings, messages.append)
    assert len(messages) == warned and all("nothing above 3.9 kHz" in message for message in messages)

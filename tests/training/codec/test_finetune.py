"""`codec train --init`."""

import jax
import numpy as np
import pytest
import yaml
from flax.traverse_util import flatten_dict

import codec
from codec.config import dump, resolve
from codec.families.encodec import tensors
from codec.files import read_rows
from codec.formats import native
from codec.runs.checkpoints import Checkpoints
from codec.training.codec import finetune, state
from codec.training.codec.phases import Phase
from parallel.mesh import to_host
from tests.support import torch_files
from tests.support.cases import assert_identical, real_audio
from tests.support.layouts import config_for, primed, sampler, start, step_for, take


@pytest.fixture(scope="module")
def trained():
    step = step_for(config_for())
    current = primed(step)
    for number in range(1, 101):
        current, _ = take(step, current, number)
    return to_host(current)


@pytest.fixture(scope="module")
def model(trained):
    return state.averaged_model(config_for(), trained)


@pytest.fixture
def preset(tmp_path):
    (path := tmp_path / "preset.yaml").write_text(yaml.safe_dump({"model": config_for().model.model_dump(mode="json")}))
    return str(path)


@pytest.mark.parametrize("source_batch_frames", [3, 50_000])
def test_the_first_update_moves_an_imported_codebook_no_more_than_later_ones(
    tmp_path, model, preset, source_batch_frames
):
    weights = tensors.to_torch(model.config, model.variables)
    for name in weights:
        if name.endswith(("cluster_size", "embed_avg")):
            weights[name] = weights[name] * source_batch_frames / weights[tensors.CODEBOOK.format(0, "embed")].shape[0]
            weights[name][:3] = 0
    config, begin = finetune.configure(str(torch_files.save(tmp_path / "w.th", weights)), preset, "tiny", [], {})
    step, moves = step_for(config_for()), []
    current, _ = take(step, state.initial(config, sampler(), begin), 1)
    for number in range(1, 11):
        before = np.array(current.quantizer["codebook"]["centroids"][0])
        current, metrics = take(step, current, number)
        moves.append(np.linalg.norm(np.asarray(current.quantizer["codebook"]["centroids"][0]) - before))
        assert metrics["codebook/replaced"] == 0
    assert 0 < moves[0] <= max(moves[1:]) and moves[0] < 1.5 * np.median(moves[1:])


def test_a_frozen_encoder_keeps_its_tokens_while_the_decoder_learns(run, tmp_path, model):
    native.save(model, tmp_path / "source")
    options = [
        "mesh.data=1",
        "train.steps=4",
        "train.log_every=1",
        "train.freeze=encoder",
        "discriminator.warmup_steps=4",
    ]
    status, output = run("train", "tiny", *options, "--init", tmp_path / "source", "--out", tmp_path / "run")
    assert status == 0 and "a new discriminator that first learns alone for 4 steps" in output
    row = read_rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert row["train/discriminator_updated"] and "balancer/adversarial_norm" not in row

    tuned, audio = codec.load(tmp_path / "run"), real_audio(model.config, 2000)
    assert_identical(*((m.variables["params"]["encoder"], m.variables["codebook"]) for m in (tuned, model)))
    np.testing.assert_array_equal(tuned.encode(audio).codes, model.encode(audio).codes)
    assert not np.array_equal(tuned.decode(tuned.encode(audio)), model.decode(model.encode(audio)))
    assert "kind:         run" in (described := run("info", tmp_path / "run")[1]) and "steps 4" in described


@pytest.mark.slow
def test_a_frozen_quantizer_lets_the_encoder_learn():
    step = step_for(config_for("train.freeze=quantizer"))
    before, after = start(step.config), to_host(take(step, primed(step), 1)[0])
    assert_identical(after.quantizer, before.quantizer)
    assert not np.array_equal(*(s.generator["encoder"]["input"]["kernel"] for s in (after, before)))


def test_a_run_gives_its_data_losses_and_discriminator(tmp_path, trained, model):
    Checkpoints(tmp_path / "checkpoints").save(100, trained, 3)
    native.save(model, tmp_path / "model")
    (tmp_path / "config.yaml").write_text(dump(config_for("discriminator.start_step=50")))
    config, begin = finetune.configure(str(tmp_path), None, None, [], {})
    for section in ("data", "loss", "discriminator"):
        assert getattr(config, section) == getattr(config_for(), section)
    assert config.optimizer == resolve("finetune_encodec").optimizer and Phase.at(config, 1) is Phase.ADVERSARIAL
    assert_identical(begin.discriminator, trained.discriminator)


def test_encodec_pytorchs_discriminator_is_found_beside_its_checkpoint(tmp_path, trained, model, preset):
    values = flatten_dict(trained.discriminator)
    stored = {
        slot.name: slot.to_torch(values[slot.path]) for slot in tensors.discriminator_slots(trained.discriminator)
    }
    stored |= {f"discriminators.{scale}.spec_transform.window": np.ones(size) for scale, size in enumerate((128, 64))}
    path = torch_files.save(
        tmp_path / "bs8_epoch3_lr0.1.pt", {"model_state_dict": tensors.to_torch(model.config, model.variables)}
    )

    config, begin = finetune.configure(str(path), preset, None, [], {})
    assert config.model == model.config and begin.discriminator is None
    assert Phase.starts(config) == {Phase.RECONSTRUCTION: 1, Phase.WARMUP: 2001, Phase.ADVERSARIAL: 5001}

    torch_files.save(tmp_path / "bs8_epoch3_disc_lr0.1.pt", {"model_state_dict": stored})
    config, begin = finetune.configure(str(path), preset, None, [], {})
    settings = config.discriminator
    assert (settings.windows, settings.filters, settings.leaky_slope, settings.warmup_steps) == ((128, 64), 4, 0.2, 0)
    assert_identical(begin.discriminator, trained.discriminator)
    assert jax.tree.structure(begin.variables) == jax.tree.structure(model.variables)


def test_contradictions_are_refused(run, tmp_path, model):
    native.save(model, tmp_path / "source")
    assert (
        "Leave out model.filters"
        in run("train", "model.filters=8", "--init", tmp_path / "source", "--out", tmp_path / "a")[1]
    )
    output = run("train", "model.sample_rate=16000", "--init", tmp_path / "source", "--out", tmp_path / "a")[1]
    assert "Leave out model.sample_rate. Audio of any rate is resampled" in output and "bandwidth" not in output
    assert "with --init" in run("train", "finetune_mimi", "--out", tmp_path / "b")[1]
    assert "needs trained weights" in run("train", "tiny", "train.freeze=encoder", "--out", tmp_path / "b")[1]

"""Model cards."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import codec
from codec.config import resolve
from codec.formats import transformers
from codec.runs import models
from codec.runs.folder import Record, Run
from tests.support.cases import LIKE_24KHZ, random_model, write_corpus


def test_a_runs_folders_and_exports_tell_its_data_steps_and_scores(recipe, ok):
    source = write_corpus(Path("private/<b>|talks"), ["a.wav", "b.wav", "c.wav"])
    assert "transformers cannot express a model without a norm" in ok("train", recipe, "--data", source, "--out", "run")
    ok("convert", "run", "exported")
    codec.load("run").save("saved")
    scores = json.loads(Path("run/validation.jsonl").read_text().splitlines()[-1])
    for folder in ("run/model", "exported", "saved"):
        card = ModelCard.load(f"{folder}/README.md")
        assert (card.data.library_name, card.data.pipeline_tag) == ("encodec-jax", "audio-to-audio")
        for fact in ("| Steps | 4 |", "| Bandwidths | 8 kbps |", "| Delay | 2.5 ms |", r"| Data | \<b\>\|talks |"):
            assert fact in card.text
        assert f"| 8 | {scores['valid/si_snr/8kbps']:.3f} | {scores['valid/mel_distance/8kbps']:.3f} |" in card.text
        assert "2 for training and 1 for validation" in card.text and "private" not in card.text

    edited = Path("run/best/README.md")
    edited.write_text(mine := edited.read_text().replace("## Use", "My words.\n\n## Use"))
    shutil.copy(edited, "run/model/README.md")
    ok("train", "run", "train.steps=6")
    assert edited.read_text() == Path("run/model/README.md").read_text() == mine
    Path("run/model/README.md").unlink()
    ok("train", "run", "train.steps=8")
    assert "| Steps | 8 |" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize("kind", ["file", "link", "folder"])
def test_a_users_readme_outlives_a_restart_and_the_repair_of_a_kept_model(tmp_path, kind):
    run, model = Run(tmp_path), random_model(LIKE_24KHZ)
    run.write_record(Record(began_from="random weights", config={}))
    best, kept = run / "best", run / f"kept/3-{model.fingerprint}"
    make = {"file": Path.touch, "link": lambda path: path.symlink_to("elsewhere"), "folder": Path.mkdir}[kind]
    for folder in (best, kept):
        folder.mkdir(parents=True)
        make(folder / "README.md")
    before = [(folder / "README.md").lstat().st_ino for folder in (best, kept)]
    models.save(model, 3, best)
    models.write_cards(run, model, 3)
    models.keep_before_training(run, done=0)
    assert models.saved_in(best) is None and models.saved_in(kept).step == 3
    assert [(folder / "README.md").lstat().st_ino for folder in (best, kept)] == before


def test_a_converted_model_names_its_origin_and_its_library(ok, tmp_path):
    random_model(LIKE_24KHZ).save(tmp_path / "theirs")
    ok("convert", tmp_path / "theirs", tmp_path / "out", "--to", "transformers")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == "transformers" and "converted from theirs," in card.text
    assert "for a stream's first output" in card.text and str(tmp_path) not in card.content


@pytest.mark.parametrize(
    ("preset", "obstacle"),
    [("encodec_24khz", None), ("dac_44khz", None), ("mimi", None), ("demo", "norm"), ("speech_quick", None)],
)
def test_what_transformers_cannot_express_of_a_family_that_it_has_is_known_from_the_config(preset, obstacle):
    reason = transformers.obstacle(resolve(preset).model)
    assert reason is None if obstacle is None else obstacle in reason

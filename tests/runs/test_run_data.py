"""A recording keeps its side of the validation split, and audio that goes missing is never passed over in silence."""

import shutil
from pathlib import Path

import pytest

from codec.config import resolve
from codec.data import probing, sources, split
from codec.files import read_rows
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.support.cases import contents, write_corpus
from tests.support.runs import after_step

RUN = Path("runs/a")


def names(count):
    return [f"{number}.wav" for number in range(count)]


def inputs(**data):
    return Inputs(resolve("tiny", [], {"data": data}), Display(quiet=True))


def held_out():
    return {row["identity"] for row in read_rows(RUN / "recordings.jsonl") if row["held_out"]}


def test_validation_files_and_their_copies_are_taken_out_of_training(recipe, ok, refused):
    write_corpus(Path("a"), [*names(4), "dev/0.wav", "dev/1.wav"])
    shutil.copy("a/dev/0.wav", "a/copy.wav")
    ok("prepare", "a", "prepared")
    for source in ("a", "prepared"):
        assert [item.name for item in inputs(sources=[source], valid="a/dev").training] == names(4)
    assert "Took 3 files (1 s) out of training" in ok(
        "train", recipe, "--data", "a", "--valid", "a/dev", "--out", "a/run"
    )
    assert "Training on 4 files" in ok("train", "a/run", "train.steps=5"), "its own samples are not data"
    assert "never trained on" in refused("train", recipe, "--data", "a/dev", "--valid", "a/dev")


def test_a_file_keeps_its_side_when_a_list_grows_or_the_corpus_moves(tmp_path):
    def sides(source):
        found = inputs(sources=[str(source)], valid_share=0.3)
        return {Path(item.path).read_bytes(): item in found.held_out for item in found.training + found.held_out}

    write_corpus(tmp_path, [*(f"a/{name}" for name in names(30)), "b/new.wav"])
    (listing := tmp_path / "list.txt").write_text("".join(f"a/{name}\n" for name in names(30)))
    before = sides(listing)
    listing.write_text(listing.read_text() + "b/new.wav\n")
    assert 3 < sum(before.values()) < 15 and before.items() < sides(listing).items()
    (tmp_path / "a" / "0.wav").rename(tmp_path / "a" / "renamed.wav")
    assert sides((tmp_path / "a").rename(tmp_path / "moved")) == before


def test_a_run_remembers_the_one_file_that_a_small_corpus_had_to_hold_out(recipe, ok):
    ok("train", recipe, "--data", write_corpus(Path("a"), names(3)), "data.valid_share=0.0001")
    first = held_out()
    write_corpus(Path("a/more"), names(40), seed=1)
    assert {item.identity for item in inputs(sources=["a"], valid_share=0.0001).held_out} != first
    ok("train", RUN, "train.steps=5")
    assert held_out() == first


def test_a_version_1_run_keeps_the_split_that_its_names_gave(recipe, ok):
    ok("train", recipe, "--data", write_corpus(Path("a"), names(30)), "data.valid_share=0.3")
    by_identity = held_out()
    for name in ("run.json", "recordings.jsonl", "history.jsonl"):
        (RUN / name).unlink()
    recordings = sources.index("a").recordings
    by_name = {
        item.identity for item, held in zip(recordings, split.held_out_by_name(recordings, 0.3), strict=True) if held
    }
    ok("train", RUN, "train.steps=5")
    Path("a").rename("inner"), Path("a").mkdir(), Path("inner").rename("a/inner")
    ok("train", RUN, "train.steps=6")
    assert held_out() == by_name != by_identity


@pytest.mark.parametrize(("gone", "status", "message"), [(4, 0, "left out 4 files"), (18, 1, "have gone since")])
def test_files_that_vanish_during_a_run_are_counted(recipe, run, monkeypatch, gone, status, message):
    write_corpus(Path("a"), names(20))
    after_step(monkeypatch, 1, lambda: [Path("a", name).unlink() for name in names(gone)])
    settings = ["train.steps=30", "train.checkpoint_every=30", "train.validate_every=0", "data.valid_share=0"]
    result, output = run("train", recipe, "--data", "a", *settings)
    assert result == status and message in output and "Traceback" not in output
    assert status or read_rows(RUN / "metrics.jsonl")[-1]["train/unreadable_files"] == gone


def test_files_that_were_replaced_before_a_resume_are_counted(recipe, ok, refused):
    ok("train", recipe, "--data", write_corpus(Path("a"), names(10)))
    write_corpus(Path("a"), names(2), seed=1)
    assert "Warning: 2 recordings are new since the run's last step, and 2 are gone" in ok(
        "train", RUN, "train.steps=5"
    )
    write_corpus(Path("a"), names(10), seed=2)
    before = contents(RUN)
    assert "10 of the 10 recordings" in refused("train", RUN, "train.steps=6")
    assert {**contents(RUN), RUN / ".lock": None} == {**before, RUN / ".lock": None}
    (RUN / "recordings.jsonl").unlink()
    ok("train", RUN, "train.steps=6")


def test_an_interrupted_index_keeps_its_progress(tmp_path, monkeypatch):
    write_corpus(tmp_path, names(40))
    probed, probe, signs = [], probing._probe, []

    def interrupted(path):
        if Path(path).name == "9.wav":  # the last in order
            raise KeyboardInterrupt
        return probe(path)

    monkeypatch.setattr(probing, "_probe", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Inputs(resolve("tiny", [f"data.sources=[{tmp_path}]"]), Display(quiet=True), alive=lambda: signs.append(1))
    assert len(signs) >= 40
    monkeypatch.setattr(probing, "_probe", lambda path: probed.append(Path(path).name) or probe(path))
    assert len(sources.index(str(tmp_path)).recordings) == 40 and probed == ["9.wav"]

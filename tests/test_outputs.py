"""A command replaces only what it wrote, never its own input, and publishes only whole files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from codec import files, outputs
from codec.formats import native
from tests.support.cases import LIKE_24KHZ, SPEECH, contents, disk_full_at, random_model


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    native.save(random_model(LIKE_24KHZ), Path("model"))
    shutil.copy(SPEECH, "a.flac")


@pytest.mark.parametrize("output", ["a.flac", "model/../a.flac", "link.flac", "hard.flac"])
def test_the_input_is_never_the_output(refused, output):
    os.symlink("a.flac", "link.flac"), os.link("a.flac", "hard.flac")
    assert "is this command's input" in refused("compress", "a.flac", output, "-f", "-m", "model")
    assert "is this command's input" in refused("decompress", output, "a.flac", "-f", "-m", "model")
    assert Path("a.flac").read_bytes() == SPEECH.read_bytes()


def test_nor_is_a_file_on_standard_input(refused, monkeypatch):
    with open("a.flac") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "is this command's input" in refused("compress", "-", "a.flac", "-f", "-m", "model")


@pytest.mark.parametrize(
    "command",
    [
        ["decompress", "a.ecdc", "out.flac", "-m", "model"],
        ["decompress", "a.ecdc", "out.wav", "-m", "model"],
        ["compress", "a.flac", "out.ecdc", "-m", "model"],
        ["convert", "model", "out.safetensors"],
        ["convert", "model", "out"],
        ["prepare", "a.flac", "out"],
    ],
    ids=" ".join,
)
def test_a_disk_that_fills_in_the_last_bytes_gives_an_error_and_no_file(ok, refused, command):
    ok("compress", "a.flac", "-m", "model")
    before, output = set(os.listdir()), Path(command[2])
    ok(*command)
    size = max(path.stat().st_size for path in (output.iterdir() if output.is_dir() else [output]))
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    for short in (1, 900, size // 2):
        with disk_full_at(size - short):
            message = refused(*command)
        assert f"Could not write {output}: " in message and "File too large" in message and set(os.listdir()) == before


def test_a_token_array_that_does_not_fit_is_not_listed(ok, refused):
    ok("tokenize", "a.flac", "first", "-m", "model")
    with disk_full_at(Path("first/codes/a.flac.npy").stat().st_size - 1):
        assert "Could not write second/codes/a.flac.npy" in refused("tokenize", "a.flac", "second", "-m", "model")
    assert not os.listdir("second/codes") and not files.read_rows(Path("second/index.jsonl"))


@pytest.mark.parametrize("name", ["report.html", "scores.json"])
def test_eval_replaces_only_its_own_files(ok, refused, name):
    command = "eval", "a.flac", "-m", "model", "--out", "."
    Path(name).write_text("mine")
    assert f"{name} is not from codec eval" in refused(*command) and Path(name).read_text() == "mine"
    if name == "report.html":
        Path(name).unlink()
        ok(*command), ok(*command)


def test_the_next_command_removes_what_a_killed_one_left_but_not_a_living_ones(ok):
    script = (
        "import sys, pathlib; from codec import outputs\n"
        "with outputs.published(pathlib.Path('theirs'), folder=True) as place:\n"
        "    place.mkdir(); print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        ok("convert", "model", "first")
        assert len(list(Path().glob(files.DRAFTS))) == 1
        other.kill()
    ok("prepare", "a.flac", "second")
    assert sorted(os.listdir()) == ["a.flac", "first", "model", "second"]


def test_tokenizing_leaves_a_living_commands_draft_and_removes_a_dead_ones(ok):
    Path("out").mkdir()
    with outputs.published(Path("out/a.ecdc")) as place:
        place.write_text("half")
        dead = [shutil.copytree(place.parent, files.draft_in(Path("out"))), files.draft_in(Path("out"))]
        dead[1].write_text("half")
        ok("tokenize", "a.flac", "out", "-m", "model")
    assert Path("out/a.ecdc").read_text() == "half" and not any(map(Path.exists, dead))


def test_no_command_removes_the_drafts_of_the_job_that_holds_a_folder_however_old(ok):
    with files.locked(Path("out")), files.new_folder(Path("out/model")) as draft:
        (draft / "weights").write_text("half"), os.utime(draft, (0, 0))
        ok("convert", "model", "out/other")
    assert Path("out/model/weights").read_text() == "half"


@pytest.mark.parametrize(
    "destination", [["a.onnx"], ["a.PT"], ["a.safetensors", "--to", "native"], ["a.onnx", "--to", "encodec"]]
)
def test_a_suffix_that_promises_another_format_is_refused(refused, destination):
    before = contents(Path())
    assert ".safetensors" in refused("convert", "model", *destination) and contents(Path()) == before


def test_a_run_does_not_move_in_with_a_model(refused):
    before = contents(Path())
    assert "holds a model" in refused("train", "--init", "model", "--out", "model", "train.steps=1")
    assert contents(Path()) == before


def test_a_dotted_name_or_an_empty_folder_takes_a_model(ok):
    Path("empty").mkdir()
    for name in ("speech-v1.2", "empty"):
        ok("convert", "model", name)
        assert sorted(os.listdir(name)) == ["README.md", "config.json", "model.safetensors"]

"""The manual's links lead somewhere, and its examples work.

A page's examples run in order, in a folder that has what a reader would have. A block that follows the comment
`<!-- not run: REASON -->` is only checked: its Python must compile, and its commands must fit the flags and the schema.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import soundfile
import typer
from huggingface_hub import constants

import codec
from codec.cli import app
from codec.config import registry, resolve
from codec.config.language import resolve_language
from codec.config.resolve import preset_names
from tests.support.cases import random_model
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "models" / "speech" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n)?^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SHORT_RUN = ["train.steps=2", "train.batch_size=2", "data.clip_seconds=0.3", "data.valid_clips=1", "mesh.data=1"]


class Block(NamedTuple):
    language: str
    text: str
    runs: bool


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return BLOCK.sub("", page.read_text())


def blocks(page):
    return [Block(language, text, not comment) for comment, language, text in BLOCK.findall(page.read_text())]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder):
    name, _, anchor = link.partition("#")
    return (folder / name).exists() and (not anchor or anchor in anchors(folder / name))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert not [link for link in links if not leads_somewhere(link, page.parent)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_source_files_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/-])(?:benchmarks|codec|configs|docs|examples|parallel|tests)/[\w/]*\.\w+", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_pages_that_other_files_name_exist():
    folders = ["benchmarks", "codec", "configs", "examples", "parallel", "tests"]
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml", ".ipynb")]
    for path in [*files, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text()):
            assert leads_somewhere(link, ROOT), f"{path} names {link}"


def shell_lines(text):
    """Each command or pipeline on one line, without its comment."""
    joined = text.replace("\\\n", " ").replace("|\n", "| ")
    return [re.sub(r"\s+# .*", "", line) for line in joined.splitlines()]


def codec_commands(line):
    """The arguments of each `codec` command in a line."""
    found = re.findall(r"(?:^|\s)codec ([^|<>]*)", line.replace("python train.py", "codec train"))
    return [shlex.split(command) for command in found]


def check_command(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    given = command.make_context(command.name, list(arguments)).params
    overrides = [argument for argument in arguments if "=" in argument]
    if command.name == "train-lm":
        resolve_language(resolve("demo").model, overrides, {"books": ""})
    elif command.name == "train":
        # A run and `--init` bring a config that only running the command would show.
        brings_config = arguments[0].startswith(("runs/", "--"))
        recipe = arguments[0] if arguments[0] in preset_names() else ROOT / arguments[0]
        resolve("demo" if brings_config else recipe, overrides, {"data": {"sources": given["data"] or []}})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_are_well_formed(page, tmp_path):
    for block in blocks(page):
        if block.language == "python":
            compile(block.text, name_of(page), "exec")
        elif block.language == "yaml":
            (tmp_path / "example.yaml").write_text(block.text)
            resolve(tmp_path / "example.yaml")
        elif block.language == "sh":
            for line in shell_lines(block.text):
                for arguments in codec_commands(line):
                    check_command(arguments)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A working and home folder with the audio and the models that the examples name, and no way to the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.copytree(ROOT / "models", "models")
    shutil.copy(ROOT / "train.py", ".")
    Path("kyutai").mkdir()  # A folder named like a hub id is loaded in its place.
    random_model(resolve("mimi_tiny", ["model.transformer_layers=1"]).model).save("kyutai/mimi")

    first, second, third = sorted((ROOT / "codec" / "data" / "sample" / "speech").glob("en_*"))
    recordings = {"talk.wav": first, "talk.m4a": first}  # A format is detected from the content.
    for folder in ("speech", "birdsong", "music"):
        recordings |= {f"{folder}/a.wav": first, f"{folder}/b.wav": second}
    recordings |= {"held-out/c.wav": third, "other-codec/c.wav": third}
    for name, source in recordings.items():
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, codec.read_audio(source, 16000, 1)[0, :32000], 16000, format="WAV")


@pytest.fixture
def short_training(monkeypatch):
    train = codec.train

    def briefly(*recipe, overrides=None, **arguments):
        short = dict(item.split("=") for item in SHORT_RUN)
        return train(*recipe, overrides=(overrides or {}) | short, **arguments)

    monkeypatch.setattr(codec, "train", briefly)


@pytest.fixture
def own_registries(monkeypatch):
    """Other tests must not find the classes that the examples register."""
    for classes in (registry.QUANTIZERS, registry.DISCRIMINATORS, registry.LOSSES, registry.FAMILIES):
        monkeypatch.setattr(classes, "_classes", {name: classes.find(name) for name in classes.names()})


def run_line(line, ok):
    if re.match(r"codec train|python train\.py", line):
        line = " ".join([line, *SHORT_RUN])
    if re.fullmatch(r"codec [^|<>]*", line):  # In this process, which saves starting JAX.
        ok(*map(os.path.expanduser, shlex.split(line)[1:]))
    else:
        commands = 'python() { "$PYTHON" "$@"; }; codec() { python -m codec "$@"; }'
        environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
        subprocess.run(["bash", "-o", "pipefail", "-c", f"{commands}; {line}"], env=environment, check=True)


def pages_with_examples():
    for page in PAGES:
        text = "".join(block.text for block in blocks(page) if block.runs and block.language in ("sh", "python"))
        takes_long = re.search(r"codec[ .](train|eval|stream)", text)
        if text:
            yield pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if takes_long else [])


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_run(page, readers_folder, short_training, own_registries, ok):
    names = {"__name__": "manual"}
    for block in blocks(page):
        if block.runs and block.language == "python":
            exec(compile(block.text, name_of(page), "exec"), names)
        elif block.runs and block.language == "sh":
            for line in shell_lines(block.text):
                run_line(line, ok)

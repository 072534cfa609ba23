"""Names and headers stay text, wherever they are shown."""

import io
import json
import os
import struct
import sys
from pathlib import Path

import pytest

import codec
from codec import terminal
from codec.cli.progress import progress_bar
from codec.training.report.display import Display
from tests.support.cases import random_model, write_corpus
from tests.tokens.test_tokenize import CONFIG

NAME, SHOWN = "a\x1b[2J\x9b\r\u202e\nb", r"a\x1b[2J\x9b\r\u202e\nb"


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_text(output):
    return output.replace("\n", "").isprintable()


def test_only_what_a_terminal_would_obey_is_escaped():
    assert terminal.line(NAME + os.fsdecode(b"\x9b")) == SHOWN + r"\udc9b"
    assert terminal.line(words := "né 好 می\u200cروم 👩\u200d🔬 C:\\audio") == words


def test_a_name_cannot_begin_a_line_of_an_error_or_a_warning():
    for kind in (codec.CodecError, codec.CodecWarning):
        assert str(kind(f"{NAME} holds:\n  one\n  two")) == f"{SHOWN} holds:\n  one\n  two"


def test_an_unreadable_file_is_one_line_on_the_terminal_and_in_failed_txt(ok):
    write_corpus(Path("a"), ["good.wav"]), Path(f"a/{NAME}.wav").write_text("not audio")
    output = ok("tokenize", "a", "t", "-m", random_model(CONFIG).save("model"))
    (line,) = Path("t/failed.txt").read_text().splitlines()
    assert line.count(SHOWN) == output.count(SHOWN) == 1 and is_text(output)


def test_a_header_stays_text(ok, refused):
    header = json.dumps({"m": NAME, "al": 10, "nc": 1, "lm": False}).encode()
    Path("x.ecdc").write_bytes(struct.pack("!4sBI", b"ECDC", 0, len(header)) + header + b"\0")
    assert SHOWN in ok("info", "x.ecdc") and is_text(refused("decompress", "x.ecdc"))


def test_results_usage_errors_and_cards_stay_text(ok, run):
    random_model(CONFIG).save(NAME)
    assert is_text(ok("convert", NAME, "out")) and is_text(Path("out/README.md").read_text())
    status, output = run("info", "out", NAME)
    assert status == 2 and "a\\x1b[2J" in output and is_text(output)


def test_progress_bars_still_move_the_cursor_and_training_shows_names_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, screen := io.StringIO())
        screen.isatty = lambda: True
    with terminal.escaping():
        with progress_bar("Working") as progress:
            progress(1, 2)
        with (display := Display()).steps(0, 2):
            display.warn(NAME)
    for screen in (sys.stdout, sys.stderr):
        assert "\x1b[?25l" in screen.getvalue() and "\x1b[2J" not in screen.getvalue()
    assert SHOWN in sys.stdout.getvalue()

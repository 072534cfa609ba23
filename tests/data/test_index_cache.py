"""The cache of what each file holds, and the compact table of recordings."""

import io

import pytest

from codec import files
from codec.data import index_cache
from codec.data.corpus import Recording
from codec.data.recording_table import RecordingTable, write_table


@pytest.fixture
def look(tmp_path, monkeypatch):
    """Indexes three files, and returns the names of those that had to be opened."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = [str(tmp_path / name) for name in "abc"]
    for name in "abc":
        (tmp_path / name).write_text(name)

    def look():
        opened = []
        found = index_cache.probe_all(tmp_path, paths, lambda path: opened.append(path[-1]) or [path], lambda *_: None)
        assert list(found) == [[path] for path in paths]
        return "".join(sorted(opened))

    return look


def test_a_line_that_was_cut_short_is_made_again_and_old_lines_do_not_pile_up(look, tmp_path):
    assert (look(), look()) == ("abc", "")
    (store,) = (files.cache_folder() / "index").iterdir()
    store.write_bytes(store.read_bytes()[:-3])
    assert (look(), look()) == ("c", "")
    (tmp_path / "b").write_text("longer")
    assert (look(), look()) == ("b", "") and len(store.read_bytes().splitlines()) == 3


def test_a_cache_that_cannot_be_written_only_costs_time(look, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert (look(), look()) == ("abc", "abc")


@pytest.mark.parametrize("count", [0, 3])
def test_a_table_gives_back_its_recordings_as_a_list_does(count):
    given = [Recording(f"{number}\udce9.wav", "/a", 8000, number, "0" * number, text="é") for number in range(count)]
    write_table(file := io.BytesIO(), given)
    table = RecordingTable(file.getvalue())
    assert (len(table), list(table), table[-2:]) == (count, given, given[-2:])

"""The same audio in another format or at another rate is on the same side of the validation split."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr

from codec.config import resolve
from codec.data import sources, split
from codec.runs import used_recordings
from codec.runs.folder import Run
from codec.training.inputs import Inputs
from tests.support.corpora import write_lines

COUNT = 12


def write(root, pattern, rate=8000, numbers=range(COUNT), seed=0):
    """Clips of one length, each with its number as the last word of its name."""
    for number in numbers:
        noise = np.random.default_rng([seed, number]).normal(0, 0.1, 900)
        (path := root / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, soxr.resample(noise, 3000, rate), rate)
    return path.parent


def inputs(*sources, earlier=None, **data):
    config = resolve("tiny", [], {"data": {"sources": list(map(str, sources)), "valid_share": 0.3, **data}})
    return Inputs(config, SimpleNamespace(say=print, warn=print), earlier)


def numbers(items):
    return {re.search(r"-(\d+)[^-]*$", item.path)[1] for item in items}


@pytest.mark.parametrize(
    ("pattern", "rate"),
    [("wav/a-{}.flac", 8000), ("flac/renamed-{}.flac", 8000), ("mp3/a-{}.mp3", 16000), ("22k/a-{}.wav", 22050)],
)
def test_twins_fall_on_one_side_and_the_share_holds(tmp_path, pattern, rate):
    folders = {write(tmp_path, "wav/a-{}.wav"), write(tmp_path, pattern, rate)}
    for found in (inputs(tmp_path), inputs(*sorted(folders))):
        assert numbers(found.held_out).isdisjoint(numbers(found.training))
        assert len(found.held_out) + len(found.training) == 2 * COUNT and 2 <= len(found.held_out) <= COUNT


@pytest.mark.parametrize("pattern", ["a-{}_16k.flac", "a-{}.wav.flac"])
def test_a_twin_with_a_longer_name_is_found_among_many_of_its_length(tmp_path, pattern):
    write(tmp_path, "a-{}.wav", numbers=range(20)), write(tmp_path, pattern, numbers=range(20))
    found = inputs(tmp_path)
    assert found.held_out and numbers(found.held_out).isdisjoint(numbers(found.training))


def test_the_smallest_corpora_of_twins_keep_both_sides_if_they_can(tmp_path):
    for count, held in ((1, 0), (2, 2)):
        for suffix in ("wav", "flac"):
            write(tmp_path, "a-{}." + suffix, numbers=range(count))
        for share in (0.001, 0.5):
            found = inputs(tmp_path, valid_share=share)
            assert (len(found.training), len(found.held_out)) == (2, held)


def test_twins_of_validation_audio_are_not_trained_on_but_its_namesakes_are(tmp_path):
    train, valid = write(tmp_path, "train/a-{}.wav"), write(tmp_path, "dev/a-{}.flac", numbers=[0, 1])
    write(tmp_path, "dev/a-{}.flac", numbers=[2], seed=1)
    assert numbers(inputs(train, valid=str(valid)).training) == set(map(str, range(2, COUNT)))
    listed = write_lines(tmp_path / "a.csv", ["path,start,end", "train/a-0.wav,0,0.1", "train/a-2.wav,0,0.1"])
    assert numbers(inputs(listed, valid=str(valid)).training) == {"2"}


def resumed(tmp_path, listed):
    """The inputs of a run that began on the `listed` recordings, with each on the side that its identity gives."""
    sides = split.held_out(listed, 0.3)
    training, held_out = ([item for item, held in zip(listed, sides, strict=True) if held == side] for side in (0, 1))
    (tmp_path / "run").mkdir()
    used_recordings.write(run := Run(tmp_path / "run"), training, held_out, None)
    settings = resolve("tiny", [], {"data": {"sources": [str(tmp_path / "a")], "valid_share": 0.3}}).data
    return held_out, inputs(tmp_path / "a", earlier=used_recordings.EarlierData.of(run, settings))


def test_a_run_that_began_with_twins_apart_keeps_its_split(tmp_path):
    write(tmp_path, "a/a-{}.wav"), write(tmp_path, "a/a-{}.flac")
    before, found = resumed(tmp_path, list(sources.index(str(tmp_path / "a")).recordings))
    assert found.held_out == before and not found.changes


def test_twins_that_are_added_to_a_run_follow_what_it_has_used(tmp_path):
    listed = list(sources.index(str(write(tmp_path, "a/a-{}.wav"))).recordings)
    write(tmp_path, "a/a-{}.flac")
    before, found = resumed(tmp_path, listed)
    assert numbers(found.held_out) == numbers(before) and len(found.held_out) == 2 * len(before)

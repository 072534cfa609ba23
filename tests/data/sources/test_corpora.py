"""The layouts that speech corpora come in, as they are written, saved again and damaged."""

import errno
import gzip
import json
import os
import random
import warnings

import pytest

from codec import CodecError
from codec.data import sources
from codec.errors import CodecWarning
from tests.support import corpora
from tests.support.corpora import LAYOUTS, SEGMENTS, TEXTS, Utterance, heard, lhotse_cut, lhotse_recording, write_lines

DAMAGES = 40
every_layout = pytest.mark.parametrize("make", LAYOUTS)


def index(source):
    return sources.index(str(source))


def expected(*utterances):
    return [Utterance(*item).heard() for item in utterances]


@every_layout
def test_a_layout_gives_its_samples_and_transcripts_by_manifest_and_by_folder(tmp_path, make):
    layout = make(tmp_path)
    assert heard(layout.source) == layout.expected() and index(layout.source).left_out == []
    if make is not corpora.table:
        assert heard(tmp_path) == layout.expected()


SAVED = {
    "bom_and_crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "cr_and_no_last_newline": lambda text: text.replace("\n", "\r").rstrip("\r").encode(),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "joined_with_boms": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


@every_layout
def test_a_layout_reads_however_it_was_saved(tmp_path, make):
    layout = make(tmp_path)
    texts = {path: path.read_text("utf-8") for path in layout.lists}
    for name, save in SAVED.items():
        for path, text in texts.items():
            path.write_bytes(save(text))
        assert heard(layout.source) == layout.expected(), name
    for path in layout.lists:
        path.rename(path.with_name(path.name.upper()))
    assert heard(layout.source.with_name(layout.source.name.upper())) == layout.expected()


def damaged(content, chance):
    place = chance.randrange(len(content))
    ends = [place for place, byte in enumerate(content) if byte == ord("\n")]
    end = chance.choice(ends[:-1])
    return chance.choice(
        [
            content[:place] + bytes([chance.randrange(256)]) + content[place + 1 :],
            content[:place] + bytes([chance.choice(b'"\t|,\n{[-: ')]) + content[place:],
            content[:place] + content[place + chance.randint(1, 6) :],
            content[:end] + content[end + 1 :],
            content[: ends[-2] + chance.randint(2, 8)],
            gzip.compress(content, mtime=0)[: -chance.randint(1, 30)],
        ]
    )


@every_layout
def test_damage_never_loses_a_recording_in_silence(tmp_path, make):
    layout, chance, outcomes = make(tmp_path), random.Random(0), set()
    for _ in range(DAMAGES):
        path = chance.choice(layout.lists)
        content = path.read_bytes()
        path.write_bytes(damaged(content, chance))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", CodecWarning)
            try:
                found = index(layout.source)
                assert warned or found.left_out or len(heard(found.recordings)) == 3, path.read_bytes()
                outcomes.add("told" if warned or found.left_out else "read")
            except CodecError:
                outcomes.add("refused")
        path.write_bytes(content)
    assert outcomes == {"read", "told", "refused"}


def test_kaldi_takes_tabs_open_ends_channels_and_paths_from_the_recipe(tmp_path):
    corpora.write_audio(tmp_path / "audio/call.wav", 0, 1)
    write_lines(tmp_path / "data/dev/wav.scp", ["  call\t audio/call.wav "])
    assert [item.name for item in index(tmp_path / "data/dev").recordings] == ["call"]
    write_lines(tmp_path / "data/dev/segments", ["a\tcall  1,5\t-1 0", "../b call 1.5 4.3 1 "])
    write_lines(tmp_path / "data/dev/text", ["a", "../b\tTwo  spaces \t"])
    assert heard(tmp_path / "data/dev/segments") == expected((0, 1.5, 4, ""), (1, 1.5, 4, "Two  spaces"))
    assert [item.name for item in index(tmp_path / "data/dev").recordings] == ["a", "call.wav#1.5-4.3-ch1"]


def test_a_channel_of_an_array_is_refused_and_not_taken_from_its_downmix(tmp_path):
    corpora.write_audio(tmp_path / "array.wav", 0, 1, 2, 3)
    write_lines(tmp_path / "wav.scp", ["r array.wav"]), write_lines(tmp_path / "segments", ["u r 0 1 1"])
    with pytest.raises(CodecError, match=r"One of the 4 channels of .*array.wav cannot be read alone"):
        index(tmp_path)


def test_a_kaldi_command_is_refused_and_never_run(tmp_path):
    corpora.kaldi(tmp_path)
    command = f"touch {tmp_path}/ran |"
    write_lines(tmp_path / "wav.scp", ["r0 audio/talk 0.wav", f"r1 {command}"])
    found = index(tmp_path)
    assert len(found.recordings) == 2 and "wav.scp is a command, and commands are never run" in found.left_out[0]
    write_lines(tmp_path / "wav.scp", [f"r0 {command}", "r1 all.ark:17"])
    with pytest.raises(CodecError, match="is a command"):
        index(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_kaldi_names_the_ids_that_its_files_do_not_agree_on(tmp_path):
    corpora.kaldi(tmp_path)
    write_lines(tmp_path / "text", ["u0 one", "u1 two", "u9 three"])
    with pytest.warns(CodecWarning) as warned:
        assert [item.text for item in index(tmp_path).recordings] == ["one", "two", None]
    assert [str(item.message)[-3:] for item in warned] == ["u2.", "u9."]
    write_lines(tmp_path / "wav.scp", ["r0 audio/talk 0.wav", "r0 audio/talk 1.wav"])
    with pytest.raises(CodecError, match="uses the id r0 again"):
        index(tmp_path)


def source_of(**changes):
    return lhotse_recording(1, sources=[lhotse_recording(1)["sources"][0] | changes])


TWO_FILES = [{"type": "file", "channels": [number], "source": f"audio/talk {number}.wav"} for number in range(2)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"type": "MixedCut"}, "is a MixedCut"),
        ({"recording": lhotse_recording(1, transforms=[{"name": "Speed"}])}, "has transforms (Speed)"),
        ({"recording": source_of(type="command")}, "commands are never run"),
        ({"recording": source_of(type="url")}, "only files are read"),
        ({"recording": lhotse_recording(1, sources=TWO_FILES), "channel": [0, 1]}, "has its channels in 2 files"),
        ({"channel": 1}, "asks for the channels [1]"),
        ({"start": None}, "is damaged"),
        ({"start": 3.5}, "from 3.5 s to 4.625 s is not within"),
    ],
)
def test_a_cut_that_cannot_be_read_right_is_left_out_with_the_reason(tmp_path, changes, reason):
    corpora.lhotse_cuts(tmp_path)
    found = index(write_lines(tmp_path / "cuts.jsonl", [lhotse_cut(0), lhotse_cut(1), lhotse_cut(2, **changes)]))
    assert [item.name for item in found.recordings] == ["u0", "u1"]
    assert found.left_out[0].startswith("Entry 3 of") and reason in found.left_out[0]


def test_a_cut_has_the_texts_of_the_supervisions_that_it_holds_whole(tmp_path):
    corpora.lhotse_cuts(tmp_path)
    first, second = ({"start": start, "duration": 0.7, "text": text} for start, text in ((0, "a"), (0.7, "b")))
    cuts = [lhotse_cut(0, supervisions=[second, first]), lhotse_cut(2, supervisions=[first, second])]
    assert [item.text for item in index(write_lines(tmp_path / "cuts.jsonl", cuts)).recordings] == ["a b", None]


def test_a_folder_stands_for_its_manifest_only_if_no_audio_is_lost(tmp_path):
    layout = corpora.nemo(tmp_path)
    write_lines(tmp_path / "lists/recordings.jsonl", map(lhotse_recording, range(2)))
    assert [item.name for item in index(tmp_path / "lists").recordings] == ["r0", "r1"]
    write_lines(tmp_path / "lists/cuts_dev.jsonl", map(lhotse_cut, range(3)))
    assert heard(tmp_path / "lists") == layout.expected()
    write_lines(tmp_path / "lists/cuts_test.jsonl", [lhotse_cut(0)])
    with pytest.raises(CodecError, match=r"several manifests: cuts_dev\.jsonl, cuts_test\.jsonl"):
        index(tmp_path / "lists")
    corpora.write_audio(tmp_path / "unlisted.wav", 2)
    with pytest.warns(CodecWarning) as warned:
        assert heard(tmp_path) == expected(*((number, 0, 4, None) for number in range(3)))
    assert "read whole, and not by train.json" in str(warned[0].message)


def test_one_bad_file_does_not_turn_a_folders_segments_into_whole_files(tmp_path):
    layout = corpora.nemo(tmp_path)
    (tmp_path / "audio/talk 1.wav").write_bytes(b"")
    found = index(tmp_path)
    assert heard(found.recordings) == layout.expected()[:2] and "talk 1.wav is empty" in found.left_out[0]


def test_audio_in_a_kaldi_folder_that_it_does_not_list_is_named(tmp_path):
    layout = corpora.kaldi(tmp_path)
    corpora.write_audio(tmp_path / "unlisted.wav", 2)
    with pytest.warns(CodecWarning, match=r"passes over 1 of its audio files, such as .*unlisted\.wav"):
        assert heard(tmp_path) == layout.expected()


def test_a_folder_of_common_voice_keeps_the_clips_that_no_list_names(tmp_path):
    corpora.common_voice(tmp_path / "en"), corpora.write_audio(tmp_path / "en/clips/3.wav", 3)
    found = index(tmp_path).recordings
    assert [item.text for item in found] == [*TEXTS, None] and found[0].name == "en/clips/0.wav"
    (tmp_path / "en/train.tsv").write_bytes(b"\0")
    with pytest.warns(CodecWarning, match=r"cannot be used.*train\.tsv is not text"):
        assert len(index(tmp_path).recordings) == 4


TABLES = {
    "Path ; Start Time (s) ; Duration ; Transcript\n@ ; 0,5 ; 1,5 ; a, b": [(0, 0.5, 2, "a, b")],
    "file,begin,end,text\n@,0:00:01.25,00:02,Hello, you\n@,3,,": [(0, 1.25, 2, "Hello, you"), (0, 3, 4, "")],
    'path,offset,text\n@,1,"One,\n\n""two"""\n@,2,"stray\n@,3,quote"': [
        (0, 1, 4, 'One,\n\n"two"'),
        (0, 2, 4, '"stray'),
        (0, 3, 4, 'quote"'),
    ],
    'text,path\n"One\ntwo",@': [(0, 0, 4, "One\ntwo")],
    'path\ttext\n@\t"As said"': [(0, 0, 4, '"As said"')],
    'path\ttext\n@\t"""As said"""': [(0, 0, 4, '"As said"')],
    '"@"\t"All is quoted"': [(0, 0, 4, "All is quoted")],
    "path,duration\n@,1.5": [(0, 0, 4, None)],
    "path,start\n@,2": [(0, 0, 4, None)],
    '{"audio_filepath": "@", "duration": 1.5, "text": " a "}': [(0, 0, 4, " a ")],
    '[{"Path": "@",\n"Start": "1", "End": 2.5}]': [(0, 1, 2.5, None)],
    '{"audio_filepath": "@", "offset": 1}': [(0, 1, 4, None)],
}


@pytest.mark.parametrize("content", TABLES)
def test_an_ordinary_list_carries_the_times_and_texts_whose_meaning_is_clear(tmp_path, content):
    corpora.write_audio(tmp_path / "a.wav", 0)
    path = write_lines(tmp_path / "list.txt", [content.replace("@", "a.wav")])
    assert heard(path) == expected(*TABLES[content]) and index(path).left_out == []


@pytest.mark.parametrize("times", ["8000,40000", "30.0,34.0", "2024-05-01 10:00,2024-05-01 10:01"])
def test_times_that_are_not_seconds_within_the_files_leave_them_whole(tmp_path, times):
    corpora.write_audio(tmp_path / "a.wav", 0)
    with pytest.warns(CodecWarning, match="not seconds within their files"):
        assert heard(write_lines(tmp_path / "a.csv", ["wav,start,stop", f"a.wav,{times}"])) == expected((0, 0, 4, None))


@pytest.mark.parametrize("content", ["path,a,b\n@,0,1\n@,1,2", '{"path": "@", "t0": 0}\n{"path": "@", "t0": 1}'])
def test_times_under_unknown_headings_get_a_warning(tmp_path, content):
    corpora.write_audio(tmp_path / "a.wav", 0)
    with pytest.warns(CodecWarning, match="If these are segments, call their times"):
        assert heard(write_lines(tmp_path / "a.txt", [content.replace("@", "a.wav")])) == expected((0, 0, 4, None))


@pytest.mark.parametrize(
    "content",
    ["path,start,end\n@,0,1\n@,,2", '{"path": "@", "start": 0, "end": 1}\n{"path": "@", "start": null, "end": 2}'],
)
def test_an_end_without_its_start_is_left_out(tmp_path, content):
    corpora.write_audio(tmp_path / "a.wav", 0)
    found = index(write_lines(tmp_path / "a.txt", [content.replace("@", "a.wav")]))
    assert heard(found.recordings) == expected((0, 0, 1, None)) and "start or its end is missing" in found.left_out[0]


@pytest.mark.parametrize("line", ["{id}|{text}", "{id}.wav|amy|{text}", "{id} | {text} | x", "{id}| {text}| x| 1.5"])
def test_the_corpora_that_copy_ljspeech_give_their_transcripts(tmp_path, line):
    layout = corpora.ljspeech(tmp_path)
    write_lines(layout.source, [line.format(id=f"LJ001-{number}", text=text) for number, text in enumerate(TEXTS)])
    assert heard(layout.source) == heard(tmp_path) == layout.expected()


def test_a_damaged_first_row_is_not_taken_for_the_header(tmp_path):
    layout = corpora.common_voice(tmp_path)
    layout.source.write_bytes(layout.source.read_bytes().replace(b"c\t0.wav", b".wav"))
    found = index(layout.source)
    assert heard(found.recordings) == layout.expected()[1:] and found.left_out[0].startswith("Entry 2 of")


def test_a_transcript_that_is_not_utf8_is_dropped_with_a_warning_and_never_guessed(tmp_path):
    layout = corpora.ljspeech(tmp_path)
    layout.source.write_bytes(layout.source.read_text("utf-8").encode("cp1252", "ignore"))
    for source in (layout.source, tmp_path):
        with pytest.warns(CodecWarning, match="not UTF-8"):
            assert [item.text for item in index(source).recordings][:2] == [TEXTS[0], None]


def test_audio_that_is_listed_twice_counts_once_and_ids_stay_apart(tmp_path):
    corpora.lhotse_cuts(tmp_path)
    cuts = [lhotse_cut(0), lhotse_cut(0), lhotse_cut(1, id="u0"), lhotse_cut(1)]
    with pytest.warns(CodecWarning, match=r"Entry 4 of .* only the first counts"):
        found = index(write_lines(tmp_path / "cuts.jsonl", cuts)).recordings
    assert heard(found) == expected(*SEGMENTS[:2]) and [item.name for item in found] == ["u0", "u0~1"]


def test_most_files_missing_is_an_error_however_many_segments_are_left(tmp_path):
    corpora.write_audio(tmp_path / "0.wav", 0)
    rows = [{"audio_filepath": f"{file}.wav", "offset": start} for file in range(3) for start in range(4)]
    (tmp_path / "list.json").write_text(json.dumps(rows))
    with pytest.raises(CodecError, match="2 of the 3 files"):
        index(tmp_path / "list.json")


def test_a_subfolder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    for name in ("open/a.wav", "locked/b.wav"):
        corpora.write_audio(tmp_path / name, 0)
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert index(tmp_path).left_out == [f"The folder {tmp_path}/locked cannot be read: Permission denied."]

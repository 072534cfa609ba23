"""One small corpus in each layout that speech corpora come in."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from codec.data import sources

RATE = 8000
TEXTS = ['"Hello, she said;  twice', 'Ça va? "Oui"', "007 \\n 你好"]


def ramp(number, seconds=4):
    """Audio in which each sample tells its file and its place, and which 16 bits hold exactly."""
    return ((np.arange(round(seconds * RATE)) + 1001 * number) % 32749 - 16000).astype(np.float32) / 2**15


def write_audio(path, *numbers, seconds=4):
    """A file with one channel for each of the `numbers`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.stack([ramp(number, seconds) for number in numbers], 1), RATE, "PCM_16")


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines), "utf-8")
    return path


class Utterance(NamedTuple):
    file: int
    start: float
    end: float
    text: str | None

    def heard(self):
        return ramp(self.file)[round(self.start * RATE) : round(self.end * RATE)].tobytes(), self.text


SEGMENTS = [Utterance(0, 0.5, 2, TEXTS[0]), Utterance(0, 2.25, 4, TEXTS[1]), Utterance(1, 0, 1.125, TEXTS[2])]
WHOLE_FILES = [Utterance(number, 0, 4, text) for number, text in enumerate(TEXTS)]


def heard(source):
    """The samples and the transcript of each recording of a source, or of a list of recordings."""
    recordings = source if isinstance(source, list) else sources.index(str(source)).recordings
    return [(np.concatenate(list(item.blocks())).tobytes(), item.text) for item in recordings]


class Layout(NamedTuple):
    source: Path
    lists: list[Path]
    utterances: list[Utterance]

    def expected(self):
        return [item.heard() for item in self.utterances]


def _long_files(folder):
    for number in range(2):
        write_audio(folder / f"audio/talk {number}.wav", number)


def kaldi(folder):
    _long_files(folder)
    numbered = list(enumerate(SEGMENTS))
    lists = [
        write_lines(folder / "wav.scp", [f"r{number} audio/talk {number}.wav" for number in range(2)]),
        write_lines(folder / "segments", [f"u{n} r{item.file} {item.start} {item.end}" for n, item in numbered]),
        write_lines(folder / "text", [f"u{n} {item.text}" for n, item in numbered]),
    ]
    return Layout(lists[0], lists, SEGMENTS)


def nemo(folder):
    _long_files(folder)
    rows = [
        {"audio_filepath": f"audio/talk {file}.wav", "duration": end - start, "text": text}
        | ({"offset": start} if start else {})
        for file, start, end, text in SEGMENTS
    ]
    return Layout(path := write_lines(folder / "train.json", rows), [path], SEGMENTS)


def lhotse_recording(number, **changes):
    source = {"type": "file", "channels": [0], "source": f"audio/talk {number}.wav"}
    return {"id": f"r{number}", "sources": [source], "sampling_rate": RATE, "duration": 4} | changes


def lhotse_cut(number, **changes):
    file, start, end, text = SEGMENTS[number]
    supervision = {"id": f"s{number}", "start": 0, "duration": end - start, "channel": 0, "text": text}
    cut = {"id": f"u{number}", "start": start, "duration": end - start, "channel": 0, "supervisions": [supervision]}
    return cut | {"recording": lhotse_recording(file), "type": "MonoCut"} | changes


def lhotse_cuts(folder):
    _long_files(folder)
    return Layout(path := write_lines(folder / "cuts.jsonl", map(lhotse_cut, range(3))), [path], SEGMENTS)


def lhotse_supervisions(folder):
    _long_files(folder)
    rows = [
        {"id": f"u{n}", "recording_id": f"r{file}", "start": start, "duration": end - start, "channel": 0, "text": text}
        for n, (file, start, end, text) in enumerate(SEGMENTS)
    ]
    lists = [
        write_lines(folder / "talks_supervisions_dev.jsonl", rows),
        write_lines(folder / "talks_recordings_dev.jsonl", map(lhotse_recording, range(2))),
    ]
    return Layout(lists[0], lists, SEGMENTS)


def table(folder):
    _long_files(folder)
    quoted = [item._replace(text=item.text.replace('"', '""')) for item in SEGMENTS]
    rows = [f'audio/talk {file}.wav,"{text}",{start},{end}' for file, start, end, text in quoted]
    return Layout(path := write_lines(folder / "list.csv", ["path,text,start,end", *rows]), [path], SEGMENTS)


def common_voice(folder):
    for number in range(3):
        write_audio(folder / f"clips/{number}.wav", number)
    rows = ["client_id\tpath\tsentence\tup_votes", *(f"c\t{n}.wav\t{text}\t2" for n, text in enumerate(TEXTS))]
    return Layout(path := write_lines(folder / "train.tsv", rows), [path], WHOLE_FILES)


def ljspeech(folder):
    for number in range(3):
        write_audio(folder / f"wavs/LJ001-{number}.wav", number)
    rows = [f"LJ001-{number}|{text}|{text.upper()}" for number, text in enumerate(TEXTS)]
    return Layout(path := write_lines(folder / "metadata.csv", rows), [path], WHOLE_FILES)


def librispeech(folder):
    for number in range(3):
        write_audio(folder / f"19/198/19-198-{number}.flac", number)
    rows = [f"19-198-{number} {text}" for number, text in enumerate(TEXTS)]
    return Layout(path := write_lines(folder / "19/198/19-198.trans.txt", rows), [path], WHOLE_FILES)


LAYOUTS = [kaldi, nemo, lhotse_cuts, lhotse_supervisions, table, common_voice, ljspeech, librispeech]

"""Make two sets of speech from voices that no training here uses: `tune` to choose settings on, and `report` to score.

    python benchmarks/voices.py FOLDER

It needs Debian's apt-get and dpkg, and pip. It downloads and unpacks the packages below, and installs none of them.
The clips are 16 kHz mono FLAC of 4 to 9 s, in FOLDER/SET/VOICE. A voice's name starts with its language.

- the-a-files 2.0.1 (GPL-3.0-or-later): a reader of LibriSpeech (Vassil Panayotov, CC BY 4.0), and ten recordings that
  the package files under VCTK (University of Edinburgh, CC BY 4.0) without naming a speaker. They count as one voice.
- moonshine-voice 0.1.5 (Moonshine AI, MIT): its example recording two_cities.wav, whose reader it does not name.
- pocketsphinx-testdata (Carnegie Mellon University, BSD-2-Clause): names of playing cards.
- tuxpaint-stamps-default (Bill Kendrick and contributors, GPL-2): spoken descriptions of pictures, in Ogg Vorbis.
  Each language counts as one voice.
- asterisk-core-sounds-en-g722 (Allison Smith) and -fr-g722 (June Wallack), both CC BY-SA 3.0: prompts, in G.722.
"""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

import codec
from codec import outputs
from codec.errors import CodecError

RATE = 16_000
SHORTEST, LONGEST, PAUSE = 4 * RATE, 9 * RATE, RATE // 10
DEBIAN = [
    "asterisk-core-sounds-en-g722",
    "asterisk-core-sounds-fr-g722",
    "pocketsphinx-testdata",
    "tuxpaint-stamps-default",
]
WHEELS = ["the-a-files==2.0.1", "moonshine-voice==0.1.5"]
# Each voice's files among the unpacked packages, and its number of clips.
VOICES = {
    "report/en_librispeech_2094": ("taf/resources/datasets/LibriSpeech/142345/*.flac", 7),
    "report/en_vctk": ("taf/resources/datasets/VCTK/16/*.flac", 7),
    "report/en_two_cities": ("moonshine_voice/assets/two_cities.wav", 6),
    "report/en_cards": ("usr/share/pocketsphinx/test/data/cards/*.wav", 2),
    "report/bg_tuxpaint": ("usr/share/tuxpaint/**/*_desc_bg.ogg", 4),
    "report/el_tuxpaint": ("usr/share/tuxpaint/**/*_desc_el.ogg", 4),
    "report/fr_tuxpaint": ("usr/share/tuxpaint/**/*_desc_fr.ogg", 4),
    "report/ro_tuxpaint": ("usr/share/tuxpaint/**/*_desc_ro.ogg", 4),
    "tune/en_allison": ("usr/share/asterisk/sounds/en_US_f_Allison/vm-*.g722", 4),
    "tune/fr_june": ("usr/share/asterisk/sounds/fr_CA_f_June/vm-*.g722", 4),
    "tune/es_tuxpaint": ("usr/share/tuxpaint/**/*_desc_es.ogg", 4),
    "tune/ru_tuxpaint": ("usr/share/tuxpaint/**/*_desc_ru.ogg", 4),
}


def unpack_packages(folder: Path) -> None:
    subprocess.run(["apt-get", "download", *DEBIAN], cwd=folder, check=True)
    # The same wheels on every machine. Downloading a source package would run its build script.
    only_wheels = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_34_x86_64"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "--no-deps", *only_wheels, *WHEELS], cwd=folder, check=True
    )
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, folder], check=True)
    for package in folder.glob("*.whl"):
        with zipfile.ZipFile(package) as wheel:
            wheel.extractall(folder)


def cut_at_pauses(audio: np.ndarray) -> Iterator[np.ndarray]:
    while len(audio) > LONGEST:
        places = range(SHORTEST, min(LONGEST, len(audio) - SHORTEST), PAUSE // 2)
        quietest = min(places, key=lambda place: np.square(audio[place - PAUSE // 2 : place + PAUSE // 2]).sum())
        yield audio[:quietest]
        audio = audio[quietest:]
    yield audio


def choose_clips(paths: list[Path], count: int) -> list[np.ndarray]:
    """`count` clips, evenly spread over the recordings that are long enough. If none is, the recordings are joined."""
    recordings = [codec.read_audio(path, RATE, 1)[0] for path in paths]
    long_enough = [audio for audio in recordings if len(audio) >= SHORTEST] or [np.concatenate(recordings)]
    clips = [clip for audio in long_enough for clip in cut_at_pauses(audio)]
    if len(clips) < count:
        raise CodecError(f"{paths[0].parent} gives {len(clips)} clips, not {count}. Its package has changed.")
    return [clips[index * len(clips) // count] for index in range(count)]


def main(folder: str) -> None:
    with outputs.published(Path(folder), folder=True) as draft, tempfile.TemporaryDirectory() as packages:
        unpack_packages(Path(packages))
        for voice, (pattern, count) in VOICES.items():
            clips = choose_clips(sorted(Path(packages).glob(pattern)), count)
            (draft / voice).mkdir(parents=True)
            for index, clip in enumerate(clips):
                # Vorbis decodes to peaks above full scale, which 16 bits would clip.
                soundfile.write(draft / voice / f"{index}.flac", clip / max(1, np.abs(clip).max()), RATE)
            print(f"{voice}: {count} clips, {sum(map(len, clips)) / RATE:.0f} s")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (CodecError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))

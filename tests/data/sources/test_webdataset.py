"""The members of tars."""

import tarfile
import tracemalloc

import pytest

from codec.data import sources
from codec.errors import CodecWarning
from tests.support.shard_files import (
    RATE,
    assert_holds,
    encoded,
    heard,
    recordings,
    tar_of,
    write_tar,
)


def texts(source):
    return {item.member: item.text for item in recordings(source)}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "shard", "shard.mp3"])
def test_a_tar_of_mp3s_is_never_one_recording(name, tmp_path):
    mp3s = [(f"{seed}.mp3", encoded(seed, "MP3", 2 * RATE)) for seed in range(3)]
    found = recordings(write_tar(tmp_path / name, mp3s, "w:gz" if name.endswith("gz") else "w"))
    assert [len(heard(item)) for item in found] == [item.frames for item in found] == [2 * RATE] * 3


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_find_their_transcripts(format, tmp_path):
    audio, long = encoded(0), "ü" * 90 + "/" + "x" * 150
    shard = [
        tarfile.TarInfo("empty"),
        ("./v1.0/a.txt", b"\xef\xbb\xbf first \r\n"), ("./v1.0/a.flac", audio), ("./v1.0/._a.flac", b"metadata"),
        ("b.1.flac", audio), ("b.2.flac", audio), ("b.2.txt", b"007"),
        ("c.clean.flac", audio), ("c.noisy.FLAC", audio), ("c.json", b'{"Text": "both"}'), ("c.noisy.TXT", b"own"),
        ("d.flac", audio), ("d.json", b'{"speaker": 3}'), ("d.jpg", b"picture"),
        (f"{long}.flac", audio), (f"{long}.transcript.txt", "größe".encode("utf-16")),
        ("e.flac", audio), ("e.txt", b"one"), ("e.flac", audio), ("e.txt", b"two"),
        ("../../f.flac", audio), ("/g.flac", audio),
    ]  # fmt: skip
    assert texts(write_tar(tmp_path / "a.tar", shard, format=format)) == {
        "v1.0/a.flac": " first ",
        "b.1.flac": None,
        "b.2.flac": "007",
        "c.clean.flac": "both",
        "c.noisy.FLAC": "own",
        "d.flac": None,
        f"{long}.flac": "größe",
        "e.flac": "one",
        "e.flac~2": "two",
        "f.flac": None,
        "g.flac": None,
    }


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_hard_links_are_read_and_bad_members_are_named(mode, tmp_path):
    hard, soft = tarfile.TarInfo("hard.flac"), tarfile.TarInfo("soft.flac")
    hard.type, hard.linkname, soft.type, soft.linkname = tarfile.LNKTYPE, "0.flac", tarfile.SYMTYPE, "0.flac"
    shard = [("0.flac", encoded(0)), ("0.txt", b"\xe9"), ("1.flac", encoded(1)), hard, soft, ("bad.wav", b"no")]
    with pytest.warns(CodecWarning, match=r"a\.tar cannot be used.* 0\.txt is not UTF-8"):
        found = sources.index(str(write_tar(tmp_path / "a.tar", shard, mode)))
    assert_holds(found.recordings, [0, 1, 0])
    assert [reason.split()[0] for reason in found.left_out] == ["soft.flac", "bad.wav"]


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    parts = [tar_of(tmp_path / "part.tar", seeds).read_bytes() for seeds in ([0, 1], [2])]
    (tmp_path / "all.tar").write_bytes(b"".join(parts))
    assert_holds(recordings(tmp_path / "all.tar"), [0, 1, 2])


def test_a_long_member_is_read_in_constant_memory(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("long.wav", encoded(0, "WAV", 8_000_000))])
    tracemalloc.start()
    (item,) = recordings(shard)
    assert sum(map(len, item.blocks())) == 8_000_000 and item.checksum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000

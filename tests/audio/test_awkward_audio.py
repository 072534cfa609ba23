"""Audio files that are joined, streamed, oversized or oddly labelled read at their true length."""

import io
import struct
import tarfile
import zipfile

import av
import numpy as np
import psutil
import pytest
import soundfile

from codec import CodecError, read_audio
from codec.audio.decoders import mp3, open_content
from codec.data import sources
from codec.data.clips import read_clip
from codec.errors import CodecWarning
from tests.support.audio_files import FORMATS, RATE, by_ffmpeg, decoded, encoded, sweep
from tests.support.cases import relative_error

SWEEP = sweep(2)
ID3V1 = b"TAG" + "Café déjà vu".encode("latin-1").ljust(125, b"\0")
ID3V2 = b"ID3\x03\0\0\0\0\0\x14" + b"TIT2\0\0\0\x05\0\0\0Caf\xe9".ljust(20, b"\0")


def saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


def indexed(path):
    (recording,) = sources.index(str(path)).recordings
    return recording


def assert_parts_are_those_of_the_whole(path):
    tolerance = 0.04 if path.suffix == ".aac" else 5e-3  # An AAC decoder adds random noise to some bands.
    whole, complaints = decoded(path)
    assert not complaints and indexed(path).frames == len(whole)
    for start in (1, 700, len(whole) // 2 + 7, len(whole) - 300):
        np.testing.assert_allclose(decoded(path, start)[0], whole[start:], atol=tolerance)
    assert len(decoded(path, len(whole) + 5000)[0]) == 0
    return whole


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_part_is_aligned_with_the_whole_and_an_open_file_reads_like_a_path(tmp_path, suffix):
    data = encoded(suffix, SWEEP)
    whole = assert_parts_are_those_of_the_whole(saved(tmp_path, f"a.{suffix}", data))
    delay = 1024 if suffix == "aac" else 0  # ADTS has no place to record its encoder's delay.
    assert len(SWEEP) <= len(whole) - delay < len(SWEEP) + 1024
    assert relative_error(whole[delay:][: len(SWEEP)], SWEEP) < 0.1
    with open_content(io.BytesIO(data), f"shard.tar/a.{suffix}") as decoder:
        assert decoder.frames == len(whole)
        np.testing.assert_array_equal(np.concatenate(list(decoder.blocks()))[:, 0], whole)


@pytest.mark.parametrize(
    ("container", "encoder"), [("webm", "vorbis"), ("matroska", "aac"), ("matroska", "pcm_s16le"), ("mp2", "mp2")]
)
def test_parts_are_aligned_where_timestamps_are_rounded_or_absent(tmp_path, container, encoder):
    data = by_ffmpeg(container, encoder, SWEEP, 44100, "stereo")
    assert_parts_are_those_of_the_whole(saved(tmp_path, "a.mka", data))


@pytest.mark.parametrize(
    ("container", "encoder", "shift"), [("ogg", "libopus", 3.34), ("ogg", "vorbis", -0.3), ("webm", "libopus", 0.03)]
)
def test_a_stream_may_start_at_any_time(tmp_path, container, encoder, shift):
    source = io.BytesIO(by_ffmpeg(container, encoder, sweep(4), RATE, "stereo"))
    with av.open(source) as original, av.open(str(path := tmp_path / f"a.{container}"), "w") as copy:
        stream = copy.add_stream_from_template(original.streams[0])
        for packet in filter(lambda packet: packet.size, original.demux()):
            packet.pts = packet.dts = packet.pts + round(shift / packet.time_base)
            packet.stream = stream
            copy.mux(packet)
    assert len(assert_parts_are_those_of_the_whole(path)) > 3.6 * RATE


def test_a_vorbis_stream_can_be_entered_in_its_last_page(tmp_path):
    assert_parts_are_those_of_the_whole(saved(tmp_path, "a.ogg", encoded("ogg", sweep(3.333))))


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "opus", "aac", "flac"])
def test_joined_files_are_one_recording(tmp_path, suffix):
    first, second = encoded(suffix, SWEEP), encoded(suffix, SWEEP[:50000][::-1])
    if suffix == "mp3":
        first, second = ID3V2 + first + ID3V1, ID3V2 + second + ID3V1
    alone = [decoded(saved(tmp_path, f"{len(data)}.{suffix}", data))[0] for data in (first, second)]
    whole = assert_parts_are_those_of_the_whole(saved(tmp_path, f"a.{suffix}", first + second))
    assert relative_error(whole, np.concatenate(alone)) < 0.01


def test_a_file_that_is_joined_to_itself_is_noticed(tmp_path):
    assert indexed(saved(tmp_path, "a.ogg", 2 * encoded("ogg", SWEEP))).frames == 2 * len(SWEEP)
    assert (
        "what follows the first may be missing" in decoded(saved(tmp_path, "a.flac", 2 * encoded("flac", SWEEP)))[1][0]
    )


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_joined_files_of_two_rates_take_the_first(tmp_path, suffix):
    path = saved(tmp_path, f"a.{suffix}", encoded(suffix, SWEEP) + encoded(suffix, sweep(2, 16000), 16000))
    whole = assert_parts_are_those_of_the_whole(path)
    assert len(whole) == 4 * RATE and relative_error(np.abs(whole[2 * RATE :]).mean(), np.abs(SWEEP).mean()) < 0.05


@pytest.mark.parametrize("suffix", ["mp3", "aac", "wav", "aiff", "flac", "ogg", "opus"])
@pytest.mark.parametrize("ending", [ID3V1, bytes(2000)], ids=["latin-1 tag", "zeros"])
def test_what_follows_the_audio_changes_nothing(tmp_path, suffix, ending):
    data = encoded(suffix, SWEEP[:20000])
    audio, complaints = decoded(saved(tmp_path, f"a.{suffix}", data + ending))
    np.testing.assert_array_equal(audio, decoded(saved(tmp_path, f"plain.{suffix}", data))[0])
    assert not complaints


def test_a_tag_that_is_not_utf8_in_a_file_that_ffmpeg_opens(tmp_path):
    data = by_ffmpeg("matroska", "flac", SWEEP)
    assert b"Lavf" in data
    assert len(decoded(saved(tmp_path, "a.mka", data.replace(b"Lavf", b"Caf\xe9")))[0]) == len(SWEEP)


def test_stray_bytes_between_frames_lose_nothing(tmp_path):
    path = saved(tmp_path, "a.mp3", data := encoded("mp3", SWEEP))
    whole = decoded(path)[0]
    middle = data.index(data[:2], len(data) // 2)
    audio, complaints = decoded(saved(tmp_path, "b.mp3", data[:middle] + b"-" * 26 + data[middle:]))
    np.testing.assert_array_equal(audio, whole)
    assert complaints == [f"{tmp_path / 'b.mp3'} is cut short or damaged: some of its bytes are not whole frames."]


@pytest.mark.parametrize("suffix", ["mp3", "aac"])
def test_a_length_that_the_bitrate_misleads_about_is_counted(tmp_path, suffix):
    audio = np.concatenate([np.zeros(3 * RATE, "f4"), np.random.default_rng(0).uniform(-0.5, 0.5, RATE).astype("f4")])
    data = encoded(suffix, audio)
    if suffix == "mp3":
        assert b"Xing" in data[:50]
        data = data[data.index(data[:2], 100) :]
    path = saved(tmp_path, f"a.{suffix}", data)
    assert indexed(path).frames == len(decoded(path)[0]) == pytest.approx(len(audio), abs=2400)


def test_an_mp3_may_have_zeros_after_its_tag_or_count_its_own_header_frame(tmp_path):
    data = encoded("mp3", SWEEP)
    assert len(assert_parts_are_those_of_the_whole(saved(tmp_path, "a.mp3", ID3V2 + bytes(900) + data))) == len(SWEEP)
    place = data.index(b"Xing") + 8
    one_more = (int.from_bytes(data[place : place + 4]) + 1).to_bytes(4)
    audio, complaints = decoded(saved(tmp_path, "b.mp3", data[:place] + one_more + data[place + 4 :]))
    assert len(audio) >= len(SWEEP) and not complaints


def test_raw_aac_may_have_a_tag_before_each_segment(tmp_path):
    """As the segments of an HLS stream do."""
    assert_parts_are_those_of_the_whole(saved(tmp_path, "a.aac", 3 * (ID3V2 + encoded("aac", SWEEP[:30000]))))


def test_g722_has_no_header_and_is_known_by_its_name(tmp_path):
    data = by_ffmpeg("g722", "g722", sweep(1, 16000), 16000)
    saved(tmp_path, "a.g722", data)
    assert (indexed(tmp_path).sample_rate, indexed(tmp_path).frames) == (16000, 16000)
    assert decoded(tmp_path / "a.g722")[0].std() == pytest.approx(sweep(1).std(), rel=0.05)


def test_no_descriptor_is_left_open(tmp_path):
    paths = [saved(tmp_path, f"a.{suffix}", encoded(suffix, SWEEP[:9000])) for suffix in ("wav", "m4a")]
    before = psutil.Process().num_fds()
    for path in 10 * paths:
        decoded(path)
    assert psutil.Process().num_fds() < before + 10


def test_an_ordinary_mp3_is_indexed_from_its_header(tmp_path, monkeypatch):
    monkeypatch.delattr(mp3.Mp3Decoder, "_frames_from")
    assert indexed(saved(tmp_path, "a.mp3", ID3V2 + encoded("mp3", SWEEP) + ID3V1)).frames == len(SWEEP)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_of_mp3s_is_not_one_recording(tmp_path, kind):
    member, archive = saved(tmp_path, "member.mp3", encoded("mp3", SWEEP)), tmp_path / "archive.mp3"
    with tarfile.open(archive, "w") if kind == "tar" else zipfile.ZipFile(archive, "w") as file:
        for name in "abc":
            (file.add if kind == "tar" else file.write)(member, f"{name}.mp3")
    with pytest.raises(CodecError, match="is an archive"):
        read_audio(archive, RATE, 1)


@pytest.mark.parametrize("size_field", ["wrapped", "all ones"])
def test_a_wav_over_4_gib_has_its_whole_length(tmp_path, size_field):
    size = (1 << 32) + 32000
    field = 32000 if size_field == "wrapped" else 0xFFFFFFFF
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(encoded("wav", SWEEP[:1], 16000)[:40] + struct.pack("<I", field))
        file.seek(44 + size - 200)
        file.write(struct.pack("<h", 1 << 14) * 100)
    recording = indexed(tmp_path / "a.wav")
    assert recording.frames == size // 2
    assert read_clip(recording, recording.frames - 101, 500, 16000, 1)[:, 0].tolist() == [0] + [0.5] * 100


def test_a_wav_whose_header_was_last_updated_half_way_says_what_is_left(tmp_path):
    data = encoded("wav", SWEEP)
    audio, (complaint,) = decoded(saved(tmp_path, "a.wav", data[:40] + struct.pack("<I", 1000) + data[44:]))
    assert len(audio) == 500 and "191,000 bytes after the end that its header gives" in complaint


def test_samples_that_look_like_the_name_of_a_chunk_are_not_taken_for_one(tmp_path):
    data = encoded("wav", SWEEP[:500]) + b"loud\x50\0\x60\0" + bytes(range(200))
    assert "208 bytes after the end" in decoded(saved(tmp_path, "a.wav", data))[1][0]


@pytest.mark.parametrize(("channels", "endian"), [(3, "LITTLE"), (4, "BIG"), (6, "LITTLE"), (8, "LITTLE")])
def test_every_channel_counts_if_the_file_names_no_speakers(tmp_path, channels, endian):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.eye(channels), RATE, endian=endian)
    heard = read_audio(tmp_path / "a.wav", RATE, 1)[0]
    assert heard.sum() == pytest.approx(0.5) and heard.min() > 0.2 / channels


def test_a_six_channel_wav_that_ends_in_part_of_a_frame(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.full((1000, 6), 0.5), RATE)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.warns(CodecWarning, match="cut short"):
        np.testing.assert_allclose(read_audio(path, RATE, 1), np.full((1, 999), 0.5), atol=1e-6)


@pytest.mark.parametrize("sizes", ["true", "unknown"])
def test_joined_wavs_give_all_their_samples_and_none_of_their_headers(tmp_path, sizes):
    one = bytearray(encoded("wav", SWEEP[:3000]))
    if sizes == "unknown":
        one[4:8] = one[40:44] = b"\xff" * 4
    alone = read_audio(saved(tmp_path, "one.wav", one), RATE, 1)
    np.testing.assert_array_equal(read_audio(saved(tmp_path, "three.wav", 3 * one), RATE, 1), np.tile(alone, 3))

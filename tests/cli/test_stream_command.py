"""`codec stream`, and the PCM that it reads."""

import io
import os
import pty
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import codec
from codec.audio import pcm
from codec.audio.limiter import Limiter
from codec.errors import CodecWarning
from codec.inference.streaming.packet_streams import PacketDecoder
from tests.bitstream.test_packets import HOP, SMALL, heard
from tests.support.cases import LIKE_48KHZ, random_model, real_audio

AUDIO = real_audio(SMALL, 6 * HOP + 3)[0]
RAW = pcm.to_bytes(AUDIO)


def wav(samples, rate=2000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV", "subtype": "PCM_16"} | options)
    return file.getvalue()


def parsed(data, size=1, channels=1):
    parser = pcm.Parser(2000, channels)
    pieces = [parser.push(data[start : start + size]) for start in range(0, len(data), size)]
    return pcm.to_bytes(np.concatenate([*pieces, parser.flush()], axis=-1))


@pytest.mark.parametrize("size", [1, 7, 10000])
@pytest.mark.parametrize("channels", [1, 2])
def test_only_the_samples_are_read_whatever_surrounds_them(size, channels):
    samples = np.random.default_rng(0).integers(-32768, 32768, (50, channels), np.int16)
    raw = samples.tobytes()
    forms = [
        raw,
        pcm.wav_header(2000, channels) + raw,
        wav(samples) + b"LIST\4\0\0\0INFO",
        wav(samples, format="WAVEX"),
        wav(samples, format="RF64"),
        wav(samples[:0]) + raw,
        wav(samples[:10]) + samples[10:].tobytes(),
    ]
    assert [parsed(form, size, channels) for form in forms] == [raw] * len(forms)
    assert parsed(raw[:4], size, channels) == raw[:4]


def test_an_odd_last_byte_is_left_out_with_a_warning():
    with pytest.warns(CodecWarning, match="last 1 byte"):
        assert parsed(RAW + b"\1") == RAW


@pytest.mark.parametrize("length", [20, len(RAW)])
def test_samples_that_start_like_an_mp3_are_kept(length):
    raw = b"\xff\xfb\x10\x00" + RAW[:length]
    assert parsed(raw) == raw


def sized(data, file_size, samples_size):
    return b"".join([data[:4], struct.pack("<I", file_size), data[8:40], struct.pack("<I", samples_size), data[44:]])


@pytest.mark.parametrize("size", [1, 7, 10000])
@pytest.mark.parametrize("channels", [1, 2])
def test_wavs_in_a_row_give_all_their_samples_and_nothing_else(size, channels):
    # Loud samples whose bytes are letters, as the name of a chunk is.
    raw = b"abcd\2\0\0\0RIFFRF64" + RAW[:40]
    one = wav(np.frombuffer(raw, "<i2").reshape(-1, channels))
    forms = [
        one,
        sized(one, 0xFFFF_FFFF, 0xFFFF_FFFF),
        sized(one, 0, 0),
        sized(one, 5036, 5000),
        one + b"LIST\3\0\0\0odd\0",
        sized(one, len(one) + 4, len(raw)) + b"cue \4\0\0\0\0\0\0\0",
        one + b"ID3\3\0\0\0\0\0\3abc" + b"TAG".ljust(128),
    ]
    assert [parsed(3 * form, size, channels) for form in forms] == [3 * raw] * len(forms)
    assert parsed(one + 2 * raw, size, channels) == parsed(raw + one + raw, size, channels) == 3 * raw


def test_a_wavs_samples_are_passed_on_before_the_next_one_comes():
    parser, one = pcm.Parser(2000, 1), wav(AUDIO.T)
    assert [parser.push(data).size for data in (one, sized(one, 0, 0), one)] == [AUDIO.size] * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (wav(AUDIO.T, 8000, subtype="PCM_U8"), "8-bit PCM at 8000 Hz.*arecord -f S16_LE -r 2000 -c 1"),
        (wav(AUDIO.T, subtype="FLOAT"), "32-bit floating point"),
        (wav(AUDIO.T, 8000, format="FLAC"), "FLAC format.*ffmpeg"),
        (wav(np.tile(AUDIO, 20).T, 8000, format="MP3", subtype=None), "MP3 or AAC format.*ffmpeg"),
        (wav(AUDIO.T)[:30], "ends inside its WAV header"),
        (wav(AUDIO.T) + wav(AUDIO.T, 8000), "16-bit PCM at 8000 Hz"),
        (wav(AUDIO.T) + wav(AUDIO.T, 8000, format="FLAC"), "FLAC format"),
    ],
    ids=["arecord", "float", "flac", "mp3 without a tag", "cut", "a later wav", "a later flac"],
)
def test_other_audio_is_refused_with_the_way_out(data, message):
    with pytest.raises(codec.CodecError, match=message):
        parsed(data)


@pytest.fixture
def folder(tmp_path):
    return random_model(SMALL).save(tmp_path / "model")


@pytest.fixture
def stream(run, tmp_path, folder, monkeypatch):
    """Run the command from file to file. Returns its status, its messages and its output."""

    def call(direction, data, *arguments):
        (tmp_path / "in").write_bytes(data)
        with (tmp_path / "in").open() as source, (tmp_path / "out").open("w") as target, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", source)
            patch.setattr(sys, "stdout", target)
            return *run("stream", direction, "-m", folder, *arguments), (tmp_path / "out").read_bytes()

    return call


def test_a_file_comes_back_at_its_length(stream):
    status, said, data = stream("encode", pcm.wav_header(2000, 1) + RAW, "-b", 1.5, "--live")
    assert status == 0 and "arecord -f S16_LE -r 2000 -c 1" in said and "1.5 kbps of codes in 2.96 kbps" in said
    status, said, output = stream("decode", data, "--wav")
    assert status == 0 and "Warning" not in said
    assert output == pcm.wav_header(2000, 1) + pcm.to_bytes(heard(random_model(SMALL), [data])[0][None])
    assert len(output) == 44 + len(RAW)
    status, said, output = stream("decode", data[:81] + data[88:-1])
    assert status == 0 and "1 lost and concealed" in said and "its end may be missing" in said
    assert "the input was empty" in stream("decode", b"")[1]


def test_a_loud_stream_is_limited_with_a_warning(stream, monkeypatch):
    data, output = stream("encode", RAW)[2], PacketDecoder._output
    audio = heard(random_model(SMALL), [data])[0][:, None]
    gain = 1.86 / np.abs(audio).max()
    monkeypatch.setattr(PacketDecoder, "push", lambda self, data: self._read(data, False) or gain * output(self))
    status, said, played = stream("decode", data)
    assert status == 0 and "Warning: the audio peaks at 1.86" in said
    assert played == pcm.to_bytes(Limiter(2000).apply(gain * audio).T) != pcm.to_bytes(gain * audio.T)


def test_what_cannot_work_gets_one_message(stream, tmp_path):
    other, whole_files = random_model(SMALL, 1).save(tmp_path / "other"), random_model(LIKE_48KHZ).save(tmp_path / "48")
    for arguments, message in [
        (("decode", stream("encode", RAW)[2], "-m", other), "made with another model"),
        (("decode", RAW), "hold no stream"),
        (("encode", stream("encode", RAW)[2]), "holds packets, not audio"),
        (("encode", RAW, "-m", whole_files), "not causal"),
        (("encode", RAW, "--frames", 0), "holds 1 to 255 frames, not 0"),
    ]:
        status, said, output = stream(*arguments)
        assert status == 1 and said.count("Error: ") == 1 and message in said and not output
    mixed = stream("encode", RAW)[2] + stream("encode", RAW, "-m", other)[2]
    status, _, output = stream("decode", mixed)
    assert status == 1 and len(output) == len(RAW)


@pytest.mark.parametrize("side", ["stdin", "stdout"])
def test_a_terminal_is_refused(side, refused, monkeypatch):
    controller, terminal = pty.openpty()
    with open(controller), open(terminal, "w") as file, open(os.devnull) as nothing, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", nothing)
        patch.setattr(sys, side, file)
        assert f"{side[3:]}put is a terminal" in refused("stream", "encode", "-m", "unread")


def started(direction, folder, *arguments):
    command = [sys.executable, "-m", "codec", "stream", direction, "-m", folder, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_frames_flow_through_open_pipes_and_ctrl_c_ends_the_stream(folder, live):
    with started("encode", folder, *["--live"] * live) as encoder:
        os.write(encoder.stdin.fileno(), pcm.wav_header(2000, 1) + RAW + RAW[:1])
        while not (line := encoder.stderr.readline()).startswith(b"Encoding"):
            assert b"Dropped the 0.1 s" in line
        os.write(encoder.stdin.fileno(), RAW[1:])
        length = AUDIO.size * (1 if live else 2)
        # All frames but the one that the model holds back, of which three have a description.
        early = encoder.stdout.read(8 * (length // HOP - 1) + 3 * 20)
        encoder.send_signal(signal.SIGINT)
        rest = encoder.stdout.read()
        assert encoder.wait() == 130 and not encoder.stderr.read()
    audio, counts = heard(random_model(SMALL), [early, rest])
    assert len(audio) == length and not counts.unfinished_streams


@pytest.mark.slow
def test_a_live_decoder_skips_its_backlog_and_ends_quietly_at_a_closed_pipe(folder):
    encoder = random_model(SMALL).packet_encoder()
    whole = encoder.push(real_audio(SMALL, 12 * HOP)[0])
    with started("decode", folder, "--live") as decoder:
        os.write(decoder.stdin.fileno(), b"".join(whole[:8]))
        assert b"aplay -f S16_LE -r 2000 -c 1" in decoder.stderr.readline()
        os.write(decoder.stdin.fileno(), whole[8])
        frame = np.frombuffer(decoder.stdout.read(2 * HOP), "<i2") / 32768
        np.testing.assert_allclose(frame, heard(random_model(SMALL), whole)[0][8 * HOP : 9 * HOP], atol=1e-4)
        decoder.stdout.close()
        os.write(decoder.stdin.fileno(), whole[9])
        assert decoder.wait() == 141 and not decoder.stderr.read()

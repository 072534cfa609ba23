"""Audio that is too loud, on its way in or out, and channels that cancel."""

import io

import numpy as np
import pytest
import soundfile

import codec
from codec import files
from codec.audio import writing
from codec.audio.decoders import open_content
from codec.audio.limiter import Limiter, limited
from codec.audio.reading import resample
from codec.data import sources
from codec.data.sources import arrays
from codec.errors import CodecWarning
from tests.support.audio_files import FORMATS, RATE, by_ffmpeg, encoded, sweep
from tests.support.cases import LIKE_24KHZ, random_model, real_audio

LOW_RATE = 8000
TONE = np.sin(2 * np.pi * 200 * np.arange(3 * LOW_RATE) / LOW_RATE).astype(np.float32)[:, None]
BURST = TONE * np.interp(np.arange(len(TONE)), [8000, 8400, 12000, 12400], [0.5, 1.86, 1.86, 0.5]).astype("f4")[:, None]


def offline(blocks):
    return np.concatenate(list(limited(blocks, LOW_RATE)))


def live(blocks):
    return np.concatenate(list(map(Limiter(LOW_RATE).apply, blocks)))


def overtones_db(audio):
    power = np.abs(np.fft.rfft(audio[:, 0])) ** 2
    return 10 * np.log10(power[np.fft.rfftfreq(len(audio), 1 / LOW_RATE) > 400].sum() / power.sum())


@pytest.mark.parametrize(("limit", "most_db"), [(offline, -60), (live, -35)])
def test_a_loud_tone_is_turned_down_without_the_overtones_of_clipping(limit, most_db):
    result = limit([BURST])
    assert np.abs(result).max() <= 1 and overtones_db(result) < most_db < -20 < overtones_db(BURST.clip(-1, 1))
    np.testing.assert_array_equal(result[:4000], BURST[:4000])
    np.testing.assert_array_equal(result[16400:], BURST[16400:])


@pytest.mark.parametrize("limit", [offline, live])
@pytest.mark.parametrize("size", [7, 3999, 4001])
def test_limiting_does_not_depend_on_the_blocks_and_treats_channels_alike(limit, size):
    audio = np.concatenate([BURST, BURST / 4], axis=1)[:11000]
    result = limit([audio[:0], *np.split(audio, range(size, len(audio), size))])
    np.testing.assert_array_equal(result, limit([audio]), strict=True)
    np.testing.assert_array_equal(result[:, 0] / 4, result[:, 1])
    assert result.shape == audio.shape and np.abs(result).max() <= 1


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_a_file_holds_all_of_full_scale_exactly_and_what_is_louder_limited(tmp_path, kind):
    def written(audio):
        with files.new_file(tmp_path / "a") as draft:
            writing.write_audio([audio], draft, kind, LOW_RATE, audio.shape, rescale=False)
        assert soundfile.info(tmp_path / "a").subtype == "PCM_16"
        return soundfile.read(tmp_path / "a", dtype="float32", always_2d=True)[0]

    every_value = np.arange(-32768, 32768, dtype=np.float32)[:, None] / 32768
    np.testing.assert_array_equal(written(every_value), every_value)
    for nudge in (-0.25 / 32768, 0.25 / 32768):
        np.testing.assert_array_equal(written(every_value[1:] + np.float32(nudge)), every_value[1:])
    np.testing.assert_allclose(written(BURST), offline([BURST]), atol=1.01 / 32768)


def test_arrays_at_16_bit_scale_are_refused_with_their_peak_and_headroom_is_not():
    model, audio = random_model(LIKE_24KHZ), real_audio(LIKE_24KHZ, 2000)[0]
    audio = audio / np.abs(audio).max()
    for call in (
        model.encode,
        model.latents,
        model.compress,
        model.encoder_stream().push,
        lambda audio: arrays.index([(audio, 24000)], "data", lambda *_: None),
    ):
        with pytest.raises(codec.CodecError, match=r"peaks at 12,345, .* divide them by 32,768"):
            call(12345 * audio)
        call(8 * audio)


@pytest.mark.parametrize("by", ["libsndfile", "FFmpeg"])
def test_a_float_file_at_another_scale_is_refused_with_its_highest_peak(tmp_path, by):
    def saved(audio):
        if by == "FFmpeg":
            (tmp_path / "a").write_bytes(by_ffmpeg("matroska", "pcm_f32le", audio))
        else:
            soundfile.write(tmp_path / "a", audio, RATE, "FLOAT", format="WAV")
        return tmp_path / "a"

    rising = np.linspace(0, -1, 5 * RATE, dtype=np.float32)
    with pytest.raises(codec.CodecError, match="peaks at 90, "):
        codec.read_audio(saved(90 * rising), RATE, 1)
    assert codec.read_audio(saved(4 * rising), RATE, 1).min() == -4


def test_a_float_wav_at_another_scale_is_left_out_of_a_corpus(tmp_path):
    for name, peak in (("a.wav", 90), ("b.wav", 4)):
        soundfile.write(tmp_path / name, np.linspace(0, peak, 3 * RATE), RATE, "FLOAT")
    found = sources.index(str(tmp_path))
    assert [item.name for item in found.recordings] == ["b.wav"] and "a.wav peaks at 90, " in found.left_out[0]


def test_a_poor_models_output_is_resampled_at_any_level():
    assert resample(np.stack([90 * sweep(0.1), -90 * sweep(0.1)]), RATE, 16000, 1).shape == (1, 1600)


def test_only_channels_that_cancel_in_the_mix_give_a_warning(tmp_path):
    def read(left, right, channels=1):
        soundfile.write(tmp_path / "a.wav", np.stack([left, right], axis=1), RATE)
        return codec.read_audio(tmp_path / "a.wav", 16000, channels)

    sound = sweep(0.2)
    with pytest.warns(CodecWarning, match=r"the channels of .*a\.wav cancel"):
        read(sound, -0.9 * sound)
    assert read(sound, -sound, channels=2).any() and read(sound, 0 * sound).any() and read(sound, sound[::-1]).any()
    read(sound / 5000, -sound / 5000)  # Dither, in silence.


def test_compress_says_when_it_mixes_down_or_resamples(tmp_path, ok):
    model = random_model(LIKE_24KHZ)
    soundfile.write(tmp_path / "a.wav", np.tile(sweep(0.1)[:, None], 6), RATE)
    said = ok("compress", tmp_path / "a.wav", "-m", model.save(tmp_path / "model"))
    assert "a.wav is mixed down from 6 channels to 1 and resampled from 48000 to 24000 Hz" in said
    soundfile.write(tmp_path / "b.wav", sweep(0.1), 24000)
    codec.compress(tmp_path / "b.wav", model=model, note=pytest.fail)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_decoder_knows_its_files_channels(suffix):
    data = encoded(suffix, sweep(0.2))
    with open_content(io.BytesIO(data), "a") as decoder:
        assert decoder.channels == 1

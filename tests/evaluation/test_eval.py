import json
import shutil

import numpy as np
import pytest
import soundfile
from scipy import stats

import codec
from codec.audio.reading import resample
from codec.evaluation import intervals, metrics, opus, perceptual, pieces, tables
from codec.evaluation.pieces import ClipScorer
from codec.formats import native
from tests.support.cases import LIKE_24KHZ, SPEECH, random_model, variant

SPOKEN = codec.read_audio(SPEECH, 16000, 1)


def test_metrics_on_known_signals():
    noise = np.random.default_rng(0).standard_normal((2, 1, 100_000))
    assert metrics.si_snr(noise[0], 3 * (noise[0] + 0.1 * noise[1]) + 5) == pytest.approx(20, abs=0.1)
    assert metrics.mel_distance(noise[0], 10 * noise[0], 16000) == pytest.approx(2)
    assert metrics.stft_distance(noise[0], 10 * noise[0]) == pytest.approx(1, abs=1e-3)
    assert metrics.entropy_bits(np.array([[5, 5, 5, 5], [9, 0, 0, 0]])).tolist() == [2, 0]


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (22050, 2), (48000, 1)])
def test_opus_comes_back_aligned_and_near_its_rate(rate, channels):
    audio = codec.read_audio(SPEECH, rate, channels)
    decoded, size = opus.round_trip(audio, rate, 48)
    assert 8 * size / (audio.shape[1] / rate) == pytest.approx(48000, rel=0.25)
    shifts = {shift: metrics.si_snr(audio, np.roll(decoded, shift, -1)) for shift in range(-8, 9)}
    assert abs(max(shifts, key=shifts.get)) <= rate // 8000 and shifts[0] > 0


@pytest.mark.parametrize("kbps", [6, 9, 24])
def test_the_request_of_opus_is_adjusted_until_it_spends_the_wanted_rate(kbps):
    audio = np.pad(SPOKEN[:, :32000], ((0, 0), (0, 16000)))  # Opus spends little on the silence.

    def actual(request):
        return 8 * opus.encode(audio, 16000, request)[1] / 3000

    assert actual(kbps) < 0.95 * kbps and actual(opus.request_for(kbps, 1, actual)) == pytest.approx(kbps, rel=0.01)


def test_a_rate_just_above_the_floor_of_opus_is_found():
    def actual(request):
        return 3 + max(0, request - 4.5)

    assert actual(opus.request_for(3.06, 1, actual)) == pytest.approx(3.06, rel=0.01)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 192000])
@pytest.mark.parametrize("length", [1, 5])
def test_opus_takes_a_few_samples(rate, length):
    decoded, size = opus.round_trip(np.full((1, length), 0.1, np.float32), rate, 6)
    assert decoded.shape == (1, length) and size > 0


def test_silence_and_faint_noise_do_not_get_a_flattering_si_snr():
    signal, noise = np.random.default_rng(0).standard_normal((2, 1, 16000))
    assert metrics.si_snr(signal, 1e-9 * noise) == pytest.approx(metrics.si_snr(signal, noise))
    assert metrics.si_snr(signal, 0 * noise) < metrics.si_snr(signal, noise) < -30


@pytest.mark.parametrize("name", ["stoi", "pesq"])
def test_a_perceptual_score_survives_channels_that_cancel(name):
    if (metric := perceptual.available(visqol=False).get(name)) is None:
        pytest.skip("The metrics extra is not installed.")
    speech = codec.read_audio(SPEECH, 16000, 1)[:, :24000]
    both, cancelling = np.concatenate([speech, speech]), np.concatenate([speech, -speech])
    assert metric(cancelling, both, 16000) is None
    assert metric(both, cancelling, 16000) == metric(both, 0 * both, 16000)


def test_opus_at_its_floor_is_still_speech():
    decoded, _ = opus.round_trip(SPOKEN, 16000, 0.5)
    assert decoded.std() > 0.3 * SPOKEN.std()


def test_intervals_are_seeded_weighted_and_as_wide_as_students():
    values, even = np.random.default_rng(0).standard_normal(12), np.ones(12)
    low, high = intervals.bootstrap(values, even)
    assert (low, high) == intervals.bootstrap(values, even)
    assert high - low == pytest.approx(2 * stats.t.ppf(0.975, 11) * stats.sem(values), rel=0.06)
    assert intervals.bootstrap(np.tile([0.0, 1.0], 30), np.tile([9, 1], 30))[1] < 0.2
    assert intervals.bootstrap(values[:1], even[:1]) is None


def test_long_audio_reaches_pesq_in_pieces_and_without_its_silence():
    lengths, audio = [], np.concatenate([np.ones((1, 3000)), np.zeros((1, 1500))], axis=1)
    scorer = ClipScorer({"pesq": lambda a, b, rate: lengths.append(a.shape[1]) or len(lengths)}, audio, 100)
    assert lengths == [1500, 1500] and scorer.of_original("pesq") == 1.5


@pytest.mark.parametrize("name", ["stoi", "pesq", pytest.param("visqol", marks=pytest.mark.slow)])
def test_a_system_that_goes_silent_gets_the_floor_for_that_piece(name, monkeypatch):
    pytest.importorskip({"stoi": "pystoi"}.get(name, name))
    monkeypatch.setitem(pieces._FEWER_SECONDS, name, 1.5)
    original = SPOKEN[:, 8000:80000]
    scorer = ClipScorer({name: perceptual.available(name == "visqol")[name]}, original, 16000)
    best, floor = scorer.of_original(name), pieces.FLOORS[name]
    muted = scorer.of_version(name, original, original * (np.arange(72000) < 24000))
    assert muted == pytest.approx((best + 2 * floor) / 3, abs=0.05) and best > floor + 0.9


def test_only_the_original_decides_whether_a_piece_counts():
    def fussy(reference, estimate, rate):
        return {(1, 1): 4.0, (1, 2): np.nan, (3, 3): None, (3, 2): 5.0}[reference[0, 0], estimate[0, 0]]

    original = np.repeat([[1, 3]], 20, axis=1)
    assert ClipScorer({"pesq": fussy}, original, 1).of_version("pesq", original, np.full((1, 40), 2)) == 1


def test_a_table_of_every_column_fits_the_terminal():
    row = dict.fromkeys(tables.LABELS, -10.5) | {"codec": "x" * 100, "kind": "model", "bandwidths": [1.5, 3]}
    text = tables.as_text(tables.scores([row | {"intervals": dict.fromkeys(tables.LABELS, (-30, 10))}], 16000))
    assert max(map(len, text.splitlines())) <= 120 and text.count("±") == len(tables.LABELS)


@pytest.mark.parametrize("name", ["stoi", "pesq", pytest.param("visqol", marks=pytest.mark.slow)])
def test_a_perceptual_score_prefers_the_cleaner_and_declines_a_blip(name):
    pytest.importorskip({"stoi": "pystoi"}.get(name, name))
    metric, noise = perceptual.available(name == "visqol")[name], np.random.default_rng(0).standard_normal(SPOKEN.shape)
    assert metric(SPOKEN, SPOKEN + 0.001 * noise, 16000) > 1.1 * metric(SPOKEN, SPOKEN + 0.1 * noise, 16000)
    assert metric(SPOKEN[:, 9000:10000], SPOKEN[:, 9000:10000], 16000) is None


def test_two_models_beside_opus(run, tmp_path):
    (audio := tmp_path / "audio").mkdir()
    shutil.copy(SPEECH, audio / '<img src=x onerror="alert(1)">.flac')
    soundfile.write(audio / "silent.wav", np.zeros(9000), 8000)
    soundfile.write(audio / "short.wav", SPOKEN[0, 9000:10000], 16000)
    native.save(model := random_model(LIKE_24KHZ), tmp_path / "<b>")
    native.save(random_model(variant(LIKE_24KHZ, sample_rate=48000, bandwidths=[3], lstm_layers=0)), tmp_path / "other")
    status, output = run("eval", audio, "-m", tmp_path / "<b>", tmp_path / "other", "--out", tmp_path / "out")
    assert status == 0 and "Means over 2 clips at 16000 Hz" in output and "silent.wav is silent" in output

    scores = json.loads((tmp_path / "out" / "scores.json").read_text())
    rows = scores["results"]
    systems = [(row["codec"].rpartition("/")[2], row["bandwidth"]) for row in rows]
    assert systems == [("<b>", 1.5), ("<b>", 3), ("<b>", 6), ("other", 3), ("Opus", 3), ("Opus", 6)]
    assert rows[-2]["bandwidths"] == [1.5, 3] and "Opus cannot match 1.5 or 3 kbps" in output
    assert rows[-1]["kbps"] == pytest.approx(rows[2]["kbps"], rel=0.02)
    clips = [[codec.read_audio(path, rate, 1) for rate in (16000, 24000)] for path in (SPEECH, audio / "short.wav")]
    heard = [(clip, resample(model.decode(model.encode(given, 3)), 24000, 16000, 1)) for clip, given in clips]
    expected = np.mean([metrics.mel_distance(clip, decoded[:, : clip.shape[1]], 16000) for clip, decoded in heard])
    assert rows[1]["mel_distance"] == pytest.approx(expected, rel=1e-3) and rows[1]["kbps"] == pytest.approx(
        3, rel=0.01
    )
    assert rows[-1]["stoi"] == rows[-1]["clips"][0]["stoi"] > 0.8 and rows[-1]["clips"][1]["stoi"] is None
    assert 0 < rows[0]["entropy_bits"] < 10

    pairs = [(row["bandwidth"], row["minus"]["codec"].rpartition("/")[2]) for row in scores["differences"]]
    assert pairs == [(1.5, "Opus"), (3, "other"), (3, "Opus"), (6, "Opus"), (3, "Opus")]
    assert not any("token_agreement" in row for row in scores["differences"])
    by_clip = sorted(a["si_snr"] - b["si_snr"] for a, b in zip(rows[2]["clips"], rows[-1]["clips"], strict=True))
    difference = scores["differences"][3]
    assert difference["si_snr"] == pytest.approx(np.mean(by_clip))
    assert difference["intervals"]["si_snr"] == pytest.approx(by_clip) and difference["intervals"]["stoi"] is None

    page = (tmp_path / "out" / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and "<b>" not in page
    assert page.count("<audio") == 14 and page.count('src="') == page.count('src="data:') == 28

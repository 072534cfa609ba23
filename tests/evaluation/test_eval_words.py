"""The recogniser, and `codec eval --wer`."""

import json

import jax
import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file, save_file

import codec
from codec.evaluation import perceptual, words
from codec.wav2vec2 import loading, recogniser
from tests.support.cases import SPEECH, relative_error
from tests.support.teachers import write_teacher

SPOKEN = codec.read_audio(SPEECH, 16000, 1)


@pytest.fixture
def folder(tmp_path):
    """A recogniser with random weights, and frames that are few enough to be quick."""
    folder, symbols = write_teacher(tmp_path / "ctc", conv_stride=[20, 16]), ["<pad>", "|", "A", "B"]
    head = {"lm_head.weight": np.eye(4, 12, dtype=np.float32), "lm_head.bias": np.zeros(4, np.float32)}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    return folder


def test_text_is_normalised():
    text = "“Well—it\N{RIGHT SINGLE QUOTATION MARK}s [noise] MR. Müller's <unk> 'ill-fated' नमस्ते!”"
    assert words.normalised(text) == ["well", "it's", "mr", "müller's", "ill", "fated", "नमस्ते"]


def test_invisible_marks_do_not_part_a_word_but_an_invisible_space_does():
    text = "\ufeffco\xadoperate auf\u200clage e\u200d\u0301te\u2060\u0301 one\u200btwo\u200f"
    assert words.normalised(text) == ["cooperate", "auflage", "été", "one", "two"]


@pytest.mark.parametrize(
    ("said", "heard", "errors"),
    [("kitten", "sitting", 3), ("abc", "", 3), ("", "ab", 2), ("abcd", "bcde", 2), ("ab", "xaxxbx", 4)],
)
def test_errors_are_the_edit_distance(said, heard, errors):
    assert words.errors(list(said), list(heard)) == errors


@pytest.mark.slow
def test_padding_does_not_change_the_logits(folder):
    network, audio = loading.load(str(folder)), SPOKEN[:, :9000] + 0.1
    logits = jax.jit(type(network).logits)
    alone, padded = logits(network, audio), logits(network, np.pad(audio, ((0, 0), (0, 7000))), np.array([9000]))
    assert relative_error(padded[:, : alone.shape[1]], alone) < 1e-5


def test_clips_of_many_lengths_share_a_program_and_long_ones_are_cut_at_pauses(folder, monkeypatch):
    shapes, likeliest = set(), recogniser._likeliest
    monkeypatch.setattr(recogniser, "_likeliest", lambda *given: shapes.add(given[1].shape) or likeliest(*given))
    listener = recogniser.Recogniser(str(folder))
    texts = [listener.transcribe(SPOKEN[:, :length], 16000) for length in (50, 9000, 20000, 33333)]
    assert len(shapes) == 1 and texts[0] == "" and 0 < len(texts[1]) < len(texts[3]) and {*texts[3]} <= {*"AB "}
    audio = np.ones(16000 * 60)
    audio[16000 * 24 : 16000 * 24 + 3200] = 0
    assert [len(piece) / 16000 for piece in recogniser._cut_at_pauses(audio)] == [24.1, 35.9]


def test_a_model_that_is_no_recogniser_is_refused(refused, tmp_path):
    command = "eval", SPEECH, "--decoded", SPEECH.parent, "--out", tmp_path, "--recogniser", tmp_path / "teacher"
    write_teacher(tmp_path / "teacher")
    assert "has no vocab.json" in refused(*command)
    (tmp_path / "teacher" / "vocab.json").write_text('{"a": 0}')
    assert "has no lm_head" in refused(*command)


def test_wer_is_pooled_over_words_and_takes_transcripts_of_whole_clips_only(ok, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(perceptual, "available", lambda visqol: {})
    monkeypatch.setattr("codec.evaluation.clips.SECONDS", 1)
    (audio := tmp_path / "audio").mkdir()
    for name, part in {"short": slice(8000, 20000), "long": slice(20000, 52000)}.items():
        soundfile.write(audio / f"{name}.wav", SPOKEN[0, part], 16000)
    (audio / "metadata.csv").write_text("file_name,text\nshort.wav,One two.\nlong.wav,Three four five\n")
    command = "eval", audio, "--decoded", audio, "--wer", "--recogniser", folder, "--out", tmp_path

    output = " ".join(ok(*command).split())
    assert "transcripts for 1 of the clips" in output and "2 recordings, 2 have a transcript. To use" in output
    scores = json.loads((tmp_path / "scores.json").read_text())
    said, row = scores["wer"]["clips"], scores["results"][0]
    assert [clip["against"] for clip in said] == ["original", "original", "transcript"]
    errors = max(2, len(row["clips"][2]["heard"].split()))
    assert [clip["wer"] for clip in row["clips"]] == [0, 0, errors / 2] and scores["wer"]["original"] == errors / 2
    assert row["wer"] == pytest.approx(errors / sum(len(clip["text"].split()) for clip in said))
    assert row["intervals"]["wer"][0] < row["wer"] < row["intervals"]["wer"][1]

    assert "against the source's transcripts. " in " ".join(ok(*command, "--whole").split())

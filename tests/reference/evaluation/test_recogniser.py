"""The recogniser of `codec eval --wer` against transformers, on the real weights."""

import pytest
import torch
import transformers

import codec
from codec.wav2vec2.recogniser import Recogniser
from tests.support.cases import SPEECH

pytestmark = [pytest.mark.reference, pytest.mark.full_size]

RELEASED = "facebook/wav2vec2-base-960h"


@torch.no_grad()
def test_padded_clips_get_the_transcripts_that_transformers_gives_the_unpadded_ones():
    try:
        ours = Recogniser(RELEASED)
    except codec.CodecError as error:
        if "did not give" not in str(error):
            raise
        pytest.skip(str(error))
    processor = transformers.Wav2Vec2Processor.from_pretrained(RELEASED)
    theirs = transformers.Wav2Vec2ForCTC.from_pretrained(RELEASED).eval()
    paths = sorted(SPEECH.parent.glob("*.flac"))
    assert len(paths) == 9
    for path in paths:
        audio = codec.read_audio(path, 16000, 1)
        given = processor(audio[0], sampling_rate=16000, return_tensors="pt").input_values
        (expected,) = processor.batch_decode(theirs(given).logits.argmax(-1))
        print(path.name, expected)
        assert ours.transcribe(audio, 16000) == " ".join(expected.split()) != ""

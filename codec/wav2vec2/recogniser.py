"""Speech to text, by the likeliest symbol in each frame of a model that was trained with CTC."""

import re
from collections.abc import Iterator
from itertools import groupby

import jax
import numpy as np

from codec.audio.reading import fit, resample
from codec.errors import CodecError
from codec.wav2vec2 import loading
from codec.wav2vec2.architecture import SAMPLE_RATE
from codec.wav2vec2.network import Wav2Vec2

_PADDED_SAMPLES = [round(seconds * SAMPLE_RATE) for seconds in (2.5, 5, 7.5, 10, 15, 20, 30, 40)]
"""Audio is padded to one of these lengths, so that few programs are compiled. Longer audio is cut."""
_CUT_BETWEEN = 20 * SAMPLE_RATE, 30 * SAMPLE_RATE
_PAUSE_SAMPLES = SAMPLE_RATE // 5
_SPECIAL = re.compile(r"<.+>|\[.+\]")


class Recogniser:
    def __init__(self, source: str) -> None:
        """`source` is a hub id or a folder, as transformers saves a model with its tokenizer."""
        folder = loading.folder_of(source)
        advice = "Name a model that was fine-tuned for speech recognition with CTC."
        loading.architecture(source)
        vocabulary = folder.json("vocab.json")
        if not vocabulary or not all(isinstance(number, int) for number in vocabulary.values()):
            raise CodecError(f"{folder} has no vocab.json that numbers its symbols. {advice}")
        network = loading.load(source)
        if "lm_head.bias" not in network.weights:
            raise CodecError(f"{folder} has no lm_head, so it gives no symbols. {advice}")
        self.name, self._network = source, jax.device_put(network)
        self._texts = {number: "" if _SPECIAL.fullmatch(symbol) else symbol for symbol, number in vocabulary.items()}
        space = (folder.json("tokenizer_config.json") or {}).get("word_delimiter_token")
        if (space := space if isinstance(space, str) else "|") in vocabulary:
            self._texts[vocabulary[space]] = " "
        blank = (folder.json("config.json") or {}).get("pad_token_id")
        self._texts[blank if isinstance(blank, int) else 0] = ""

    def transcribe(self, audio: np.ndarray, sample_rate: int) -> str:
        """The text of [channels, samples] audio of any length."""
        pieces = _cut_at_pauses(resample(audio, sample_rate, SAMPLE_RATE, 1)[0])
        return " ".join(word for piece in pieces for word in self._text(piece).split())

    def _text(self, audio: np.ndarray) -> str:
        settings = self._network.architecture
        if len(audio) < settings.window:
            return ""
        padded = fit(audio, next(size for size in _PADDED_SAMPLES if size >= len(audio)))
        symbols = np.asarray(_likeliest(self._network, padded[None], np.array([len(audio)], np.int32)))[0]
        frames = (len(audio) - settings.window) // settings.hop + 1
        return "".join(self._texts.get(symbol, "") for symbol, _ in groupby(symbols[:frames].tolist()))


@jax.jit
def _likeliest(network: Wav2Vec2, audio: jax.Array, lengths: jax.Array) -> jax.Array:
    # An accelerator's default rounding would change some transcripts.
    with jax.default_matmul_precision("highest"):
        return network.logits(audio, lengths).argmax(-1)


def _cut_at_pauses(audio: np.ndarray) -> Iterator[np.ndarray]:
    first, last = _CUT_BETWEEN
    while len(audio) > _PADDED_SAMPLES[-1]:
        quietest = int(np.square(audio[first:last]).reshape(-1, _PAUSE_SAMPLES).sum(1).argmin())
        end = first + quietest * _PAUSE_SAMPLES + _PAUSE_SAMPLES // 2
        yield audio[:end]
        audio = audio[end:]
    yield audio

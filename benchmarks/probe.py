"""How much of what is said the first codebook holds: a linear probe from its vectors to a recogniser's letters.

    python benchmarks/probe.py SOURCE MODEL...

SOURCE is English speech that no model was trained on. Up to 12 minutes of it are cut into pieces of 10 s. The probe is
fitted on the even pieces and scored on the odd ones, at the frames in which wav2vec2-base-960h hears a letter. The
intervals come from resampling the pieces, and each model's gain over the first is paired.
"""

import sys
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import optax

import codec
from codec.audio.reading import conform, cut, resample
from codec.data import sources
from codec.wav2vec2 import loading
from codec.wav2vec2.architecture import SAMPLE_RATE
from codec.wav2vec2.network import Wav2Vec2

RECOGNISER, FIRST_LETTER, SYMBOLS = "facebook/wav2vec2-base-960h", 5, 32
"""The symbols before the first letter are the blank, the space and markers."""
SECONDS, PIECES, RESAMPLINGS = 10, 72, 2000


def pieces_of(source: str) -> np.ndarray:
    """[pieces, samples] at the recogniser's rate."""
    blocks = (
        block
        for item in sources.index(source).recordings
        for block in conform(item.blocks(), item.sample_rate, SAMPLE_RATE, 1, item.name)
    )
    size = SECONDS * SAMPLE_RATE
    return np.stack([piece[:, 0] for piece in islice(cut(blocks, size, size), PIECES) if len(piece) == size])


def letters_in(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The recogniser's [pieces, frames] symbols, and the time of each frame's middle in seconds."""
    recogniser, logits = jax.device_put(loading.load(RECOGNISER)), jax.jit(Wav2Vec2.logits)
    symbols = np.concatenate([logits(recogniser, piece[None]).argmax(-1) for piece in pieces])
    settings = recogniser.architecture
    return symbols, (np.arange(symbols.shape[1]) * settings.hop + settings.window / 2) / SAMPLE_RATE


def first_vectors(model: codec.Model, pieces: np.ndarray, times: np.ndarray) -> np.ndarray:
    """What the first codebook alone gives at `times`, as [pieces, times, latent_dim]."""
    frames, vectors = (times * model.config.frame_rate).astype(int), []
    for piece in pieces:
        codes = model.encode(resample(piece[None], SAMPLE_RATE, model.sample_rate, model.channels)).codes
        vectors.append(model.dequantize(codes[:1]).T[frames])
    return np.stack(vectors)


def predictions(inputs: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Fit a logistic regression to `inputs` and `labels`, and apply it to `asked`."""
    mean, spread = inputs.mean(0), inputs.std(0) + 1e-6
    optimizer = optax.adam(0.02)

    def logits(probe: tuple[jax.Array, jax.Array], x: np.ndarray) -> jax.Array:
        return (x - mean) / spread @ probe[0] + probe[1]

    def loss(probe: tuple[jax.Array, jax.Array]) -> jax.Array:
        misfit = optax.softmax_cross_entropy_with_integer_labels(logits(probe, inputs), labels).mean()
        return misfit + 1e-3 * jnp.square(probe[0]).sum()

    def step(_: int, state: tuple) -> tuple:
        change, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], change), moments

    probe = jnp.zeros((inputs.shape[1], SYMBOLS)), jnp.zeros(SYMBOLS)
    probe, _ = jax.lax.fori_loop(0, 1000, step, (probe, optimizer.init(probe)))
    return np.asarray(logits(probe, asked).argmax(-1))


def main(source: str, *names: str) -> None:
    pieces = pieces_of(source)
    symbols, times = letters_in(pieces)
    fitted, scored = symbols[::2], symbols[1::2]
    known, counted = fitted >= FIRST_LETTER, scored >= FIRST_LETTER
    totals = counted.sum(1)
    draws = np.random.default_rng(0).integers(len(totals), size=(RESAMPLINGS, len(totals)))

    def share(hits: np.ndarray) -> str:
        low, high = np.quantile(hits[draws].sum(1) / totals[draws].sum(1), [0.025, 0.975])
        return f"{hits.sum() / totals.sum():.1%} ({low:.1%} to {high:.1%})"

    commonest = np.bincount(fitted[known]).argmax()
    print(f"{totals.sum():,} frames of letters. Always the commonest letter: {share((scored == commonest).sum(1))}")
    first = None
    for name in names:
        vectors = first_vectors(codec.load(name), pieces, times)
        hits = (counted & (predictions(vectors[::2][known], fitted[known], vectors[1::2]) == scored)).sum(1)
        print(f"{name}: {share(hits)}" + ("" if first is None else f", a gain of {share(hits - first)}"))
        first = hits if first is None else first


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A quick look at one model beside Opus."""

from collections.abc import Sequence

from codec.data import sources
from codec.data.clips import spread
from codec.data.corpus import Recording
from codec.evaluation import perceptual, scoring, tables
from codec.inference.model import Model

_CLIP_SECONDS = 3


def beside_opus(model: Model, source: str | Sequence[Recording], name: str = "This model", clips: int = 5) -> str:
    """A small table of the model and Opus on a few short clips. It has STOI and PESQ if they are installed."""
    recordings = sources.index(source).recordings if isinstance(source, str) else source
    scores = {key: scoring.SPECTRAL[key] for key in ("si_snr", "mel_distance")} | perceptual.available(visqol=False)
    result = scoring.evaluate({name: model}, spread(recordings, _CLIP_SECONDS, clips), scores)
    # A few clips say little about the use of the codebooks.
    rows = [{k: v for k, v in row.items() if k not in ("codebook_usage", "entropy_bits")} for row in result.rows()]
    table = tables.as_text(tables.scores(rows, result.sample_rate))
    return "\n".join([table, *map(tables.wrapped, tables.notes(result))])

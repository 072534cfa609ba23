"""An evaluation as one HTML page that needs no other file. `templates/page.html` is its template."""

import base64
import io
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import soundfile
from PIL import Image

from codec.audio.limiter import limited
from codec.evaluation import opus, tables
from codec.evaluation.pictures import spectrogram_image
from codec.evaluation.results import Evaluation
from codec.evaluation.tables import Row

TITLE = "<title>Codec scores</title>"
_PLOTTED = ("si_snr", "mel_distance", "stoi", "pesq", "visqol", "distill_mos", "dnsmos", "wer")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class Player(NamedTuple):
    label: str
    place: int
    """Its place among a clip's players in blind mode."""
    picture: str
    sound: str


class Point(NamedTuple):
    """A score and the ends of its interval, in a plot's coordinates."""

    x: float
    y: float
    low: float
    high: float


class Plot(NamedTuple):
    title: str
    rate_ticks: list[tuple[float, str]]
    score_ticks: list[tuple[float, str]]
    curves: dict[str, list[Point]]


def render(evaluation: Evaluation, rows: Sequence[Row], differences: Sequence[Row], source: str) -> str:
    rated = [row for row in rows if row["kbps"]]  # A system of unknown bitrate has no place in the plots.
    names = dict.fromkeys(row["codec"] for row in rated)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html").render(
        title=TITLE,
        source=source,
        notes=tables.notes(evaluation),
        scores=tables.scores(rows, evaluation.sample_rate),
        differences=tables.differences(differences) if differences else None,
        colours={name: "#666" if name == opus.NAME else _COLOURS[i % len(_COLOURS)] for i, name in enumerate(names)},
        plots=[_plot(rated, key) for key in _PLOTTED if rated and rated[0].get(key) is not None],
        left_out=evaluation.left_out,
        clips=[
            (evaluation.names[number], _players(versions, evaluation.sample_rate))
            for number, versions in evaluation.examples.items()
        ],
    )


def _players(versions: Mapping[str, np.ndarray], sample_rate: int) -> Iterator[Player]:
    # The audio seeds the blind order, so that a listener cannot learn it from another evaluation's page.
    random = np.random.default_rng([zlib.crc32(audio.tobytes()) for audio in versions.values()])
    for (label, audio), place in zip(versions.items(), random.permutation(len(versions)) + 1, strict=True):
        picture, sound = io.BytesIO(), io.BytesIO()
        Image.fromarray(spectrogram_image(audio)).resize((560, 256)).save(picture, "JPEG", quality=85)
        soundfile.write(sound, np.concatenate(list(limited([audio.T], sample_rate))), sample_rate, format="FLAC")
        yield Player(label, int(place), *(base64.b64encode(file.getvalue()).decode() for file in (picture, sound)))


def _plot(rows: Sequence[Row], key: str) -> Plot:
    """One score and its intervals against the actual bitrate, on a logarithmic axis."""
    rates = [math.log(row["kbps"]) for row in rows]
    bounds = [row["intervals"][key] or (row[key], row[key]) for row in rows]
    rate_range, score_range = ((np.min(values) - 0.02, np.max(values) + 0.02) for values in (rates, bounds))

    def x(rate: float) -> float:
        return round(float(np.interp(rate, rate_range, (48, 245))), 1)

    def y(score: float) -> float:
        return round(float(np.interp(score, score_range, (160, 12))), 1)

    curves: dict[str, list[Point]] = {}
    for row, rate, (low, high) in zip(rows, rates, bounds, strict=True):
        curves.setdefault(row["codec"], []).append(Point(x(rate), y(row[key]), y(low), y(high)))
    rate_ticks = [(x(rate), f"{math.exp(rate):.1f}") for rate in np.linspace(*rate_range, 4)]
    score_ticks = [(y(score), f"{score:.2f}") for score in np.linspace(*score_range, 4)]
    return Plot(tables.LABELS[key], rate_ticks, score_ticks, curves)

"""An evaluation as one HTML page that needs no other file."""

import base64
import io
import math
import zlib
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

import numpy as np
import soundfile
from PIL import Image

from codec.audio.limiter import limited
from codec.evaluation import opus, tables
from codec.evaluation.pictures import spectrogram_image
from codec.evaluation.results import Evaluation
from codec.evaluation.tables import Cell, Row, Table

TITLE = "<title>Codec scores</title>"
_PLOTTED = ("si_snr", "mel_distance", "stoi", "pesq", "visqol", "distill_mos", "dnsmos", "wer")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LEFT_OUT_SHOWN = 100


def render(evaluation: Evaluation, rows: Sequence[Row], differences: Sequence[Row], source: str) -> str:
    scores = _table(tables.scores(rows, evaluation.sample_rate))
    if differences:
        scores += "<h2>Paired differences</h2><p>A difference is bold if its interval excludes zero.</p>"
        scores += _table(tables.differences(differences))
    return Template(_resource("page.html")).substitute(
        title=TITLE,
        style=_resource("page.css"),
        script=_resource("page.js"),
        source=escape(source),
        notes=escape(" ".join(tables.notes(evaluation))),
        scores=scores + _plots(rows),
        left_out=_left_out(evaluation.left_out),
        clips="".join(_clip(evaluation, number) for number in evaluation.examples),
    )


def _resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _left_out(reasons: Sequence[str]) -> str:
    if not reasons:
        return ""
    items = "".join(f"<li>{escape(reason)}</li>" for reason in reasons[:_LEFT_OUT_SHOWN])
    rest = "<p>The JSON lists the rest.</p>" if len(reasons) > _LEFT_OUT_SHOWN else ""
    return f"<h2>Left out: {len(reasons):,}</h2><ul>{items}</ul>{rest}"


def _clip(evaluation: Evaluation, number: int) -> str:
    versions = evaluation.examples[number]
    # The audio seeds the blind order, so that a listener cannot learn it from another evaluation's page.
    random = np.random.default_rng([zlib.crc32(audio.tobytes()) for audio in versions.values()])
    places = (random.permutation(len(versions)) + 1).tolist()
    players = "".join(
        _player(label, place, audio, evaluation.sample_rate)
        for (label, audio), place in zip(versions.items(), places, strict=True)
    )
    heading = f"<h3>{escape(evaluation.names[number])} <button>Reveal</button></h3>"
    return f'<section class="clip">{heading}<div class="grid">{players}</div></section>'


def _table(table: Table) -> str:
    def cell_of(cell: Cell) -> str:
        value = f"<strong>{cell.value}</strong>" if cell.is_clear else cell.value
        return f"<td>{value}<small>{cell.bounds}</small></td>"

    lines = ["".join(f"<th>{label}</th>" for label in table.heading)]
    for name, group in table.groups.items():
        lines.append(f'<th colspan="{len(table.heading)}"><span>{escape(name)}</span></th>')
        lines += ["".join(map(cell_of, line)) for line in group]
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _plots(rows: Sequence[Row]) -> str:
    """A system of unknown bitrate has no place in these."""
    if not (rows := [row for row in rows if row["kbps"]]):
        return ""
    names = dict.fromkeys(row["codec"] for row in rows)
    colours = {name: "#666" if name == opus.NAME else _COLOURS[i % len(_COLOURS)] for i, name in enumerate(names)}
    legend = " &nbsp; ".join(f'<span style="color: {colours[name]}">● {escape(name)}</span>' for name in names)
    plots = "".join(_plot(rows, key, colours) for key in _PLOTTED if rows[0].get(key) is not None)
    return f'<h2>Rate and quality</h2><p>{legend}</p><div class="grid">{plots}</div>'


def _player(label: str, place: int, audio: np.ndarray, sample_rate: int) -> str:
    sound, picture = io.BytesIO(), io.BytesIO()
    soundfile.write(sound, np.concatenate(list(limited([audio.T], sample_rate))), sample_rate, format="FLAC")
    Image.fromarray(spectrogram_image(audio)).resize((560, 256)).save(picture, "JPEG", quality=85)
    sound_data, picture_data = (base64.b64encode(file.getvalue()).decode() for file in (sound, picture))
    return (
        f'<figure data-place="{place}">'
        f'<figcaption><strong class="letter"></strong> <span class="label">{escape(label)}</span></figcaption>'
        f'<img alt="spectrogram" src="data:image/jpeg;base64,{picture_data}">'
        f'<audio controls src="data:audio/flac;base64,{sound_data}"></audio></figure>'
    )


def _plot(rows: Sequence[Row], key: str, colours: Mapping[str, str]) -> str:
    """One score and its intervals against the actual bitrate, on a logarithmic axis."""
    rates, scores = [math.log(row["kbps"]) for row in rows], [row[key] for row in rows]
    bounds = [row["intervals"][key] or (row[key], row[key]) for row in rows]
    rate_range, score_range = ((np.min(values) - 0.02, np.max(values) + 0.02) for values in (rates, bounds))

    def x(rate: float) -> float:
        return round(float(np.interp(rate, rate_range, (48, 245))), 1)

    def y(score: float) -> float:
        return round(float(np.interp(score, score_range, (160, 12))), 1)

    marks = []
    for score in np.linspace(*score_range, 4):
        marks.append(
            f'<path d="M42 {y(score)}H255" stroke="#ddd"/>'
            f'<text x="38" y="{y(score) + 4}" text-anchor="end">{score:.2f}</text>'
        )
    for rate in np.linspace(*rate_range, 4):
        marks.append(f'<text x="{x(rate)}" y="178" text-anchor="middle">{math.exp(rate):.1f}</text>')
    for row, rate, (low, high) in zip(rows, rates, bounds, strict=True):
        marks.append(f'<path d="M{x(rate)} {y(low)}V{y(high)}" stroke="{colours[row["codec"]]}" opacity=".5"/>')
    for name, colour in colours.items():
        points = [
            (x(rate), y(score)) for row, rate, score in zip(rows, rates, scores, strict=True) if row["codec"] == name
        ]
        line = " ".join(f"{a},{b}" for a, b in points)
        marks.append(f'<polyline fill="none" stroke="{colour}" points="{line}"/>')
        marks += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points]
    marks.append('<text x="148" y="194" text-anchor="middle">actual kbps</text>')
    picture = f'<svg viewBox="0 0 260 200" role="img">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{tables.LABELS[key]}</figcaption>{picture}</figure>"

"""An evaluation as one HTML page that needs no other file."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
import soundfile
from PIL import Image

from codec.evaluation import opus, tables
from codec.evaluation.pictures import spectrogram_image
from codec.evaluation.results import Evaluation
from codec.evaluation.tables import Cell, Row, Table

TITLE = "<title>Codec scores</title>"
_PLOTTED = ("si_snr", "mel_distance", "stoi", "pesq", "visqol", "wer")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1, h3, figcaption, p { overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
th[colspan] { text-align: left; background: #f4f4f4; overflow-wrap: anywhere } td { white-space: nowrap }
td small { display: block; color: #666 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)); gap: 1rem; align-items: end }
figure { margin: 0 } img { width: 100%; height: 8rem; display: block } audio { width: 100% }
svg text { font-size: 11px; fill: #444 }
.blind .telling, .blind .clip:not(.revealed) :is(img, .label), .letter, .clip button { display: none }
.blind .letter, .blind .clip:not(.revealed) button { display: inline }
"""
_BLIND_MODE = """
const box = document.getElementById("blind");
const clips = [...document.querySelectorAll(".clip")].map(clip => [clip, [...clip.querySelectorAll("figure")]]);
function arrange() {
  document.body.classList.toggle("blind", box.checked);
  for (const [clip, figures] of clips) {
    const order = figures.map((figure, index) => [box.checked ? Math.random() : index, figure]);
    order.sort((a, b) => a[0] - b[0]).forEach(([, figure], index) => {
      figure.querySelector(".letter").textContent = `Version ${index + 1}`;
      figure.querySelector("audio").load();  // A player that is part of the way through would be recognised.
      clip.querySelector(".grid").append(figure);
    });
    clip.classList.remove("revealed");
    clip.querySelector("button").onclick = () => clip.classList.add("revealed");
  }
}
box.checked = location.hash === "#blind";
box.onchange = arrange;
arrange();
"""
_HIDE_AT_ONCE = 'document.body.classList.toggle("blind", location.hash === "#blind")'
"""A large page is shown while it loads, before the script at its end has run."""


def render(evaluation: Evaluation, rows: Sequence[Row], differences: Sequence[Row], source: str) -> str:
    notes = " ".join(map(escape, tables.notes(evaluation)))
    paired = ""
    if differences:
        paired = "<h2>Paired differences</h2><p>A difference is bold if its interval excludes zero.</p>"
        paired += _table(tables.differences(differences))
    examples = ""
    for number, versions in evaluation.examples.items():
        players = "".join(_player(label, audio, evaluation.sample_rate) for label, audio in versions.items())
        heading = f"<h3>{escape(evaluation.names[number])} <button>Reveal</button></h3>"
        examples += f'<section class="clip">{heading}<div class="grid">{players}</div></section>'
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
{TITLE}<style>{_STYLE}</style>
<body><script>{_HIDE_AT_ONCE}</script>
<h1>Scores on {escape(source)}</h1>
<p><label><input type="checkbox" id="blind" autocomplete="off"> Blind mode: hide the names, scores and spectrograms,
and shuffle the players. One of each clip's players is the original.</label></p>
<div class="telling"><p>{notes} Arrows point to better. SI-SNR alone misleads, so listen too.</p>
{_table(tables.scores(rows, evaluation.sample_rate))}{paired}{_plots(rows)}</div>
<h2>Listen</h2>{examples}
<script>{_BLIND_MODE}</script></body></html>
"""


def _table(table: Table) -> str:
    def cell_of(cell: Cell) -> str:
        value = f"<strong>{cell.value}</strong>" if cell.is_clear else cell.value
        return f"<td>{value}<small>{cell.bounds}</small></td>"

    lines = ["".join(f"<th>{label}</th>" for label in table.heading)]
    for name, group in table.groups.items():
        lines.append(f'<th colspan="{len(table.heading)}">{escape(name)}</th>')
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


def _player(label: str, audio: np.ndarray, sample_rate: int) -> str:
    sound, picture = io.BytesIO(), io.BytesIO()
    soundfile.write(sound, np.clip(np.nan_to_num(audio.T), -1, 1), sample_rate, format="FLAC")
    Image.fromarray(spectrogram_image(np.nan_to_num(audio))).resize((560, 256)).save(picture, "JPEG", quality=85)
    sound_data, picture_data = (base64.b64encode(file.getvalue()).decode() for file in (sound, picture))
    return (
        f'<figure><figcaption><strong class="letter"></strong> <span class="label">{escape(label)}</span></figcaption>'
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

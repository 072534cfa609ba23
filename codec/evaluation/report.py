"""An evaluation as JSON, and as one HTML page that needs no other file."""

import base64
import io
import json
import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from codec import files, outputs
from codec.evaluation.pictures import spectrogram_image
from codec.evaluation.scoring import LABELS, OPUS, Evaluation, table

FORMAT, VERSION = "encodec-jax scores", 1
SCORES, PAGE = "scores.json", "report.html"
_TITLE = "<title>Codec scores</title>"
_PLOTTED = ("si_snr", "mel_distance", "stoi", "pesq", "visqol")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1, h3, figcaption, p, td:first-child { overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; min-width: 7rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)); gap: 1rem; align-items: end }
figure { margin: 0 } img { width: 100%; height: 8rem; display: block } audio { width: 100% }
svg text { font-size: 11px; fill: #444 }
"""


def check_folder(folder: Path) -> None:
    """Only an earlier evaluation's files may be replaced."""
    page = b""
    if (folder / PAGE).is_file():
        with (folder / PAGE).open("rb") as file:
            page = file.read(200)
    ours = {SCORES: files.read_object(folder / SCORES).get("format") == FORMAT, PAGE: _TITLE.encode() in page}
    outputs.check_folder(folder, "codec eval", ours)


def write(evaluation: Evaluation, source: str, folder: Path) -> None:
    rows = evaluation.rows()
    facts = {"source": source, "sample_rate": evaluation.sample_rate, "channels": evaluation.channels}
    content = {
        "format": FORMAT,
        "version": VERSION,
        **facts,
        "clips": evaluation.names,
        "left_out": evaluation.left_out,
    }
    texts = {SCORES: json.dumps(content | {"results": rows}, indent=1) + "\n", PAGE: _page(evaluation, source, rows)}
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with outputs.published(folder / name, force=True) as place:
            files.write_text(place, text)


def _page(evaluation: Evaluation, source: str, rows: Sequence[Mapping[str, Any]]) -> str:
    heading, *lines = table(rows)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in line) + "</tr>" for line in lines)
    names = dict.fromkeys(row["codec"] for row in rows)
    colours = {name: "#666" if name == OPUS else _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}
    legend = " &nbsp; ".join(
        f'<span style="color: {colour}">● {escape(name)}</span>' for name, colour in colours.items()
    )
    plots = "".join(_plot(rows, key, colours) for key in _PLOTTED if rows[0].get(key) is not None)
    examples = ""
    for name, versions in evaluation.examples.items():
        players = "".join(_player(label, audio, evaluation.sample_rate) for label, audio in versions.items())
        examples += f'<h3>{escape(name)}</h3><div class="grid">{players}</div>'
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
{_TITLE}<style>{_STYLE}</style>
<h1>Scores on {escape(source)}</h1>
<p>Means over {len(evaluation.names)} clips ({evaluation.seconds:.0f} s), compared at {evaluation.sample_rate} Hz.
Arrows point to better. SI-SNR alone misleads, so listen too.</p>
<div class="scroll"><table><tr>{"".join(f"<th>{cell}</th>" for cell in heading)}</tr>{body}</table></div>
<h2>Rate and quality</h2><p>{legend}</p><div class="grid">{plots}</div>
<h2>Listen</h2>{examples}
</html>
"""


def _player(label: str, audio: np.ndarray, sample_rate: int) -> str:
    sound, picture = io.BytesIO(), io.BytesIO()
    soundfile.write(sound, np.clip(np.nan_to_num(audio.T), -1, 1), sample_rate, format="FLAC")
    Image.fromarray(spectrogram_image(np.nan_to_num(audio))).resize((560, 256)).save(picture, "JPEG", quality=85)
    sound_data, picture_data = (base64.b64encode(file.getvalue()).decode() for file in (sound, picture))
    return (
        f"<figure><figcaption>{escape(label)}</figcaption>"
        f'<img alt="spectrogram" src="data:image/jpeg;base64,{picture_data}">'
        f'<audio controls src="data:audio/flac;base64,{sound_data}"></audio></figure>'
    )


def _plot(rows: Sequence[Mapping[str, Any]], key: str, colours: Mapping[str, str]) -> str:
    """One score against the actual bitrate, on a logarithmic axis."""
    rates, scores = [math.log(row["kbps"]) for row in rows], [row[key] for row in rows]
    rate_range, score_range = ((min(values) - 0.02, max(values) + 0.02) for values in (rates, scores))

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
    for name, colour in colours.items():
        points = [
            (x(rate), y(score)) for row, rate, score in zip(rows, rates, scores, strict=True) if row["codec"] == name
        ]
        line = " ".join(f"{a},{b}" for a, b in points)
        marks.append(f'<polyline fill="none" stroke="{colour}" points="{line}"/>')
        marks += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points]
    marks.append('<text x="148" y="194" text-anchor="middle">actual kbps</text>')
    picture = f'<svg viewBox="0 0 260 200" role="img">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{LABELS[key]}</figcaption>{picture}</figure>"

"""An evaluation's tables and notes, which the terminal and the page share, and their layout as plain text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from codec import terminal
from codec.evaluation import intervals, opinion, opus, perceptual
from codec.evaluation.results import AGREEMENT, WER, Evaluation

WIDTH = 120
LABELS = {
    "kbps": "actual kbps", "coded_kbps": "with --lm",
    "si_snr": "SI-SNR ↑", "mel_distance": "mel ↓", "stft_distance": "STFT ↓", "stoi": "STOI ↑",
    "pesq": "PESQ ↑", "visqol": "ViSQOL ↑", "distill_mos": "Distill-MOS ↑", "dnsmos": "DNSMOS ↑", WER: "WER ↓",
    "codebook_usage": "codes used", "entropy_bits": "bits a code", AGREEMENT: "same tokens",
}  # fmt: skip
_FORMATS = {
    "codebook_usage": ".0%", "stoi": ".3f", "mel_distance": ".3f", "stft_distance": ".3f", WER: ".1%", AGREEMENT: ".1%",
}  # fmt: skip
_GAP = "  "

Row = Mapping[str, Any]


class Cell(NamedTuple):
    value: str
    half_width: str = ""
    bounds: str = ""
    is_clear: bool = False
    """Whether it is a difference whose interval excludes zero."""


class Table(NamedTuple):
    heading: list[str]
    groups: dict[str, list[list[Cell]]]
    """Lines under the name of their codec, or pair of codecs. Each begins with its nominal bitrate."""


def scores(rows: Sequence[Row], sample_rate: int) -> Table:
    keys = [key for key in LABELS if any(key in row for row in rows)]
    groups: dict[str, list[list[Cell]]] = {}
    for row in rows:
        name = f"{row['codec']} ({opus.describe(sample_rate)})" if row["kind"] == "opus" else row["codec"]
        groups.setdefault(name, []).append([_rates(row), *(_cell(row, key) for key in keys)])
    return Table(["kbps", *(LABELS[key] for key in keys)], groups)


def differences(rows: Sequence[Row]) -> Table:
    keys = [key for key in LABELS if any(key in row for row in rows)]
    groups: dict[str, list[list[Cell]]] = {}
    for row in rows:
        line = [_rates(row if row["bandwidths"] else row["minus"]), *(_cell(row, key) for key in keys)]
        groups.setdefault(f"{row['codec']} minus {row['minus']['codec']}", []).append(line)
    return Table(["kbps", *(LABELS[key] for key in keys)], groups)


def _rates(row: Row) -> Cell:
    rates = [f"{rate:.4g}" for rate in row["bandwidths"]]
    return Cell(f"{rates[0]}-{rates[-1]}" if len(rates) > 2 else ", ".join(rates) or "-")


def _cell(row: Row, key: str) -> Cell:
    if row.get(key) is None:
        return Cell("-")
    form, sign = _FORMATS.get(key, ".2f"), "+" if "minus" in row and key != AGREEMENT else ""
    value = format(row[key], sign + form)
    if (interval := row["intervals"].get(key)) is None:
        return Cell(value)
    low, high = interval
    bounds = f"{low:{sign}{form}} to {high:{sign}{form}}"
    return Cell(value, format((high - low) / 2, form), bounds, bool(sign) and not low <= 0 <= high)


def notes(evaluation: Evaluation) -> list[str]:
    """Sentences that a reader needs to take the tables rightly."""
    count = len(evaluation.names)
    sentences = [
        f"Means over {count} clip{'s' if count > 1 else ''} at {evaluation.sample_rate} Hz "
        f"({evaluation.seconds:.0f} s), "
        + ("with 95% intervals from a bootstrap over clips." if count > 1 else "which is too few for intervals.")
    ]
    if 1 < count < intervals.FEWEST_CLIPS:
        sentences.append("With so few clips the intervals are too narrow.")
    for key in evaluation.keys:
        if (kept := len(evaluation.scorable(key))) < count:
            sentences.append(f"{LABELS[key].split()[0]} could score {kept} of them.")
    if "visqol" in evaluation.keys:
        sentences.append(f"ViSQOL is in its {perceptual.visqol_mode(evaluation.sample_rate)[0]} mode.")
    if any(key in evaluation.keys for key in opinion.KEYS):
        sentences.append("Distill-MOS and DNSMOS predict listeners' opinion of speech, and say nothing of other sound.")
    for system in evaluation.systems:
        if unmatched := system.facts.get("unmatched"):
            rates = ", ".join(f"{rate:.4g}" for rate in unmatched)
            rates = " or ".join(rates.rsplit(", ", 1))
            sentences.append(
                f"Opus cannot match {rates} kbps here, and is scored at {evaluation.kbps(system):.2f} kbps."
            )
        if system.kind == "decoded" and system.bandwidths:
            sentences.append(f"The bitrate of {system.name} is as stated, and was not measured.")
        if system.kind == "decoded" and any(delays := [1000 * clip["delay_seconds"] for clip in system.clips]):
            sentences.append(
                f"{system.name} was aligned for a delay of {np.median(delays):.1f} ms "
                f"(the median; {min(delays):.1f} to {max(delays):.1f})."
            )
    if evaluation.recogniser:
        sentences.append(f"WER is that of {evaluation.recogniser}, {_wer_basis(evaluation)}")
    return sentences


def _wer_basis(evaluation: Evaluation) -> str:
    given = sum(spoken.is_transcript for spoken in evaluation.spoken)
    if not given:
        return "against its transcription of the originals, since no clip is a whole recording with a transcript."
    basis = "against the source's transcripts"
    if rest := len(evaluation.spoken) - given:
        basis += f" for {given} of the clips, and against its transcription of the originals for the other {rest}"
    return f"{basis}. On the originals that have transcripts it is {evaluation.original_wer():.1%}."


def as_text(table: Table) -> str:
    """Columns that would pass the width of a terminal go into a further block."""
    has_marks = any(cell.is_clear for lines in table.groups.values() for line in lines for cell in line)

    def text(cell: Cell) -> str:
        mark = ("*" if cell.is_clear else " ") if has_marks else ""
        return cell.value + (f" ±{cell.half_width}{mark}" if cell.half_width else "")

    groups = {name: [[text(cell) for cell in line] for line in lines] for name, lines in table.groups.items()}
    every_line = [table.heading, *(line for lines in groups.values() for line in lines)]
    widths = [len(_GAP) + max(map(len, column)) for column in zip(*every_line, strict=True)]
    blocks = [[0]]
    for column, width in enumerate(widths[1:], 1):
        if sum(widths[taken] for taken in blocks[-1]) + width > WIDTH:
            blocks.append([0])
        blocks[-1].append(column)

    def laid_out(line: Sequence[str], columns: Sequence[int]) -> str:
        return "".join(line[column].rjust(widths[column]) for column in columns).rstrip()

    texts = []
    for columns in blocks:
        output = [laid_out(table.heading, columns)]
        for name, lines in groups.items():
            if any(line[column] != "-" for line in lines for column in columns[1:]):
                output += [wrapped(name), *(laid_out(line, columns) for line in lines)]
        texts.append("\n".join(output))
    return "\n\n".join(texts)


def wrapped(text: str) -> str:
    """Lines of the terminal's width. A path stays whole, so that it can be copied."""
    return textwrap.fill(terminal.line(text), WIDTH, break_long_words=False, break_on_hyphens=False)

"""What a run tells the cards of its models: its data, its steps and their scores."""

from typing import Any

from codec import files
from codec.config import ModelConfig
from codec.data.sources import arrays
from codec.formats.card import shortened
from codec.runs.folder import HISTORY, VALIDATION, Init, Run

_FROZEN = {"quantizer": "the quantizer", "encoder": "the encoder and the quantizer"}


def training(run: Run, step: int | None) -> dict[str, str]:
    record = run.record()
    data, train = record.config.get("data", {}), record.config.get("train", {})
    began = record.began_from
    if step == 0 and isinstance(began, Init):
        return {"began from": shortened(began.source), "steps": "0, so this is that model unchanged"}
    sources = [
        "arrays from a program" if source.startswith(arrays.PREFIX) else shortened(source)
        for source in data.get("sources") or ()
    ]
    facts = {"data": ", ".join(sources) or "the speech and music that come with encodec-jax"}
    rows = [row for row in files.read_rows(run / HISTORY, ["step"]) if step is None or row["step"] < max(step, 1)]
    if counts := [row["data"] for row in rows if "training" in row.get("data", {})]:
        facts["recordings"] = f"{counts[-1]['training']:,} for training and {counts[-1]['validation']:,} for validation"
    facts["began from"] = shortened(began.source) if isinstance(began, Init) else began
    if frozen := _FROZEN.get(train.get("freeze")):
        facts["frozen"] = frozen
    facts["steps"] = "not recorded" if step is None else f"{step:,}"
    facts["batch"] = f"{train.get('batch_size')} clips of {data.get('clip_seconds')} s"
    if any("config" in row for row in files.read_rows(run / HISTORY, ["step"])):
        facts["settings"] = "they changed during the run; those above are its latest"
    return facts


def scores(run: Run, step: int | None, config: ModelConfig) -> list[list[str]]:
    """A table of this step's validation scores under their headings, or nothing if it was not validated."""
    rows = [row for row in files.read_rows(run / VALIDATION, ["step"]) if row["step"] == step]
    if not rows:
        return []
    table = [["kbps", "SI-SNR in dB (higher is better)", "mel distance (lower is better)"]]
    for bandwidth in config.bandwidths:
        keys = [f"valid/{score}/{bandwidth:g}kbps" for score in ("si_snr", "mel_distance")]
        if keys[0] in rows[-1]:
            table.append([config.describe_bandwidth(bandwidth), *(_number(rows[-1].get(key)) for key in keys)])
    return table


def _number(value: Any) -> str:
    return "NaN" if value is None else f"{value:.3f}"

"""`codec info`."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from codec import terminal
from codec.cli.options import Preset
from codec.errors import CodecError

if TYPE_CHECKING:
    from codec.runs.folder import Run


def info(
    path: Annotated[str, typer.Argument(help="A run, a model, a checkpoint, a hub id, tokens or an .ecdc file.")],
    preset: Preset = None,
) -> None:
    """Say what a checkpoint, a run, a model, a token folder or an .ecdc file is."""
    for key, value in _facts(path, preset).items():
        lines = [value] if isinstance(value, str) else value
        print(f"{key + ':':14}" + f"\n{'':14}".join(map(terminal.line, lines)))


def _facts(path: str, preset: str | None) -> Mapping[str, str | list[str]]:
    from codec import loading
    from codec.data.sources import token_folders
    from codec.formats.presets import NeedsPreset
    from codec.inference import description
    from codec.runs import models

    if (location := Path(path).expanduser()).is_file():
        with location.open("rb") as file:
            if file.read(4) == b"ECDC":
                file.seek(0)
                return _file_facts(file, path)
    if location.exists() and (owner := token_folders.owner_of(location)):
        return {"part of": str(owner)} | _token_facts(owner)
    if (location / "features.json").is_file() and (location / "dataset_info.json").is_file():
        return {"kind": "TFDS dataset, as from `codec prepare`", "use": "a source for train, tokenize and eval"}
    place = loading.locate(path)
    if place is None and token_folders.is_token_folder(location):
        return _token_facts(location)
    if place and not (models.steps(place.run) or (place.run / "model").exists()):
        return {"kind": "run", "steps": "none yet; a model appears at its first checkpoint"}
    try:
        imported = loading.read(path, preset)
    except NeedsPreset as unknown:
        fitting = ", ".join(unknown.fitting) or "none"
        return {
            "kind": unknown.kind,
            "architecture": f"not stated; presets that fit: {fitting}",
            "size": f"{unknown.values:,} values",
        }
    model = imported.model
    facts = {"kind": imported.kind} | description.facts(model)
    encoding, decoding = description.megaflops(model.config)
    facts["work"] = f"{encoding:,.0f} MFLOP to encode and {decoding:,.0f} to decode a second of audio"
    if language := model.language_models.matching(model.fingerprint.codebooks) or model.language_models.newest:
        stale = language.books != model.fingerprint.codebooks
        facts["for --lm"] = f"language model {language.fingerprint}" + ", trained for other codebooks" * stale
    if model.run_link and model.run_link.step is not None:
        facts["step"] = str(model.run_link.step)
    return {**facts, **(_run_facts(place.run) if place else {})}


def _run_facts(run: "Run") -> dict[str, str | list[str]]:
    from codec.runs import history, models

    record, scores, best = run.record(), models.scores(run), models.best_step(run)
    damaged = {step: damage for step in run.steps() if (damage := _damage(run, step))}
    checkpoints, kept, lines = [step for step in run.steps() if step not in damaged], models.kept(run), []
    for step in sorted({*checkpoints, *(item.step for item in models.saved(run))}):
        traits = [
            *(["checkpoint"] if step in checkpoints else []),
            *(["best"] if step == best else []),
            *(f"kept as {item.fingerprint}" for item in kept if item.step == step),
            *([f"mel distance {scores[step]:.3f}"] if step in scores else []),
        ]
        lines.append(f"{run}@{step}  {', '.join(traits)}")
    facts: dict[str, str | list[str]] = {
        "began from": str(record.began_from),
        "data": record.config.get("data", {}).get("sources") or "the bundled sample",
        "changes": list(history.describe(run)),
        "checkpoints": "steps " + ", ".join(map(str, checkpoints)) if checkpoints else "none",
        "unusable": list(damaged.values()),
        "models": lines,
    }
    return {key: value for key, value in facts.items() if value}


def _damage(run: "Run", step: int) -> str | None:
    from codec.runs.checkpoints import Checkpoints
    from codec.runs.folder import CHECKPOINTS

    try:
        Checkpoints(run / CHECKPOINTS).read(step)
    except CodecError as damage:
        return str(damage) if step in run.steps() else None  # Training may have removed it meanwhile.
    return None


def _file_facts(file: IO[bytes], name: str) -> dict[str, str]:
    from codec import identity
    from codec.bitstream import ecdc
    from codec.config import resolve_model

    reader = ecdc.Reader(file, name)
    header = reader.header
    rate = header.get("rate") or (resolve_model(header["m"]).sample_rate if header["m"] in identity.META_NAMES else 0)
    seconds = header["al"] / rate if rate else 0
    language = f"language model {header['model']}" if header["lm"] and reader.checked else "Meta's language model"
    return {
        "kind": ".ecdc file" + (f", entropy coded with {language}" if header["lm"] else ""),
        "model": header["m"] + (f", fingerprint {header['books']}-{header['weights']}" if reader.checked else ""),
        "length": f"{header['al']:,} samples" + (f" ({seconds:.2f} s at {rate} Hz)" if rate else ""),
        "codebooks": str(header["nc"]),
        "size": f"{reader.payload_bytes:,} bytes"
        + (f" ({reader.payload_bytes / seconds / 125:.2f} kbps)" if rate else ""),
        "checksum": "matches" if reader.checked else "none; another tool wrote it",
    }


def _token_facts(path: Path) -> dict[str, str]:
    import math

    from codec.tokens import header
    from codec.tokens.reading import Tokens

    tokens, samples, frames, transcribed = Tokens(path), 0, 0, 0
    for row in tokens.rows():
        samples, frames, transcribed = samples + row["length"], frames + row["frames"], transcribed + ("text" in row)
    seconds, failed = samples / tokens.sample_rate, sum(1 for _ in header.failures(path))
    duration = f"{seconds / 3600:,.2f} h" if seconds >= 600 else f"{seconds:.2f} s"
    kbps = tokens.codebooks * math.log2(tokens.codebook_size) * tokens.frame_rate / 1000
    return {
        "kind": f"tokens, {tokens.header['layout']}, version {tokens.header['version']}",
        "model": f"fingerprint {tokens.fingerprint}",
        "recordings": f"{len(tokens):,}, of which {transcribed:,} have a transcript",
        "length": f"{frames:,} frames ({duration} at {tokens.sample_rate} Hz)",
        "codebooks": f"{tokens.codebooks} of {tokens.codebook_size} at {tokens.frame_rate:g} Hz ({kbps:.3g} kbps)",
    } | ({"left out": f"{failed:,}, listed in {path / header.FAILED}"} if failed else {})

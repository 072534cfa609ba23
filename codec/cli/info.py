"""`codec info`."""

from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from codec.cli.options import Preset

if TYPE_CHECKING:
    from codec.coding.model import Model


def info(
    path: Annotated[str, typer.Argument(help="A run, a model, a checkpoint, a hub id or an .ecdc file.")],
    preset: Preset = None,
) -> None:
    """Say what a checkpoint, a run, a model or an .ecdc file is."""
    for key, value in _facts(path, preset).items():
        print(f"{key + ':':14}{value}")


def _facts(path: str, preset: str | None) -> dict[str, str]:
    from codec.convert import detect, meta

    if (location := Path(path).expanduser()).is_file():
        with location.open("rb") as file:
            if file.read(4) == b"ECDC":
                file.seek(0)
                return _file_facts(file, path)
    try:
        imported = detect.read(path, preset)
    except meta.NeedsPreset as unknown:
        fitting = ", ".join(unknown.fitting) or "none"
        return {
            "kind": unknown.kind,
            "architecture": f"not stated; presets that fit: {fitting}",
            "size": f"{unknown.values:,} values",
        }
    facts = {"kind": imported.kind} | _model_facts(imported.model)
    if language := imported.model._languages.newest:
        stale = language.books != imported.model._fingerprint.codebooks
        facts["for --lm"] = f"language model {language.fingerprint}" + ", trained for other codebooks" * stale
    if imported.kind == "run":
        from codec.training.checkpoints import steps_in

        facts["checkpoints"] = "steps " + ", ".join(map(str, steps_in(Path(path).expanduser() / "checkpoints")))
    return facts


def _file_facts(file: IO[bytes], name: str) -> dict[str, str]:
    from codec.coding import ecdc, identity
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


def _model_facts(model: "Model") -> dict[str, str]:
    import jax

    config = model.config
    weights, codes = (
        sum(leaf.size for leaf in jax.tree.leaves(model.variables[name])) for name in ("params", "codebook")
    )
    layout = "mono" if config.channels == 1 else "stereo"
    traits = [
        "causal" if config.causal else "non-causal",
        f"{config.filters} filters",
        f"strides {list(config.strides)}",
        f"{config.lstm_layers} LSTM layers",
        f"norm {config.norm}",
        f"{config.padding} padding",
        f"{config.shortcut} shortcuts",
        *(["loudness scale"] if config.loudness_scale else []),
        *([f"{config.segment_seconds:g} s segments"] if config.segment_seconds else []),
        *(["a decoder with its own settings"] if config.decoder else []),
    ]
    return {
        "audio": f"{config.sample_rate} Hz, {layout}, {config.frame_rate:g} frames a second",
        "architecture": ", ".join(traits),
        "quantizer": f"{config.codebooks} codebooks of {config.codebook_size} x {config.latent_dim}",
        "bandwidths": ", ".join(f"{bandwidth:g}" for bandwidth in config.bandwidths) + " kbps",
        "fingerprint": "-".join(model._fingerprint),
        "size": f"{weights:,} parameters and {codes:,} codebook values ({4 * (weights + codes) / 1e6:.1f} MB)",
    }

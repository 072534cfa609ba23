"""The run's folder, and the rule for what a later command may change in it."""

from pathlib import Path

from codec import files
from codec.config import differences, dump, validate
from codec.config.resolve import read_values
from codec.config.run import RunConfig
from codec.errors import CodecError
from codec.training.checkpoints import steps_in


def locate(out: str) -> Path:
    if "://" in out:
        raise CodecError(
            f"{out} is not a local path. Mount the bucket (with gcsfuse, say) and give a folder in the mount."
        )
    path = Path(out).expanduser()
    if path.exists() and not path.is_dir():
        raise CodecError(f"{out} is a file. --out needs a folder.")
    # A run replaces config.yaml and model/, which must not be somebody else's.
    if not (path / "checkpoints").is_dir() and (found := [n for n in ("config.yaml", "model") if (path / n).exists()]):
        raise CodecError(f"{out} is not a run, and a run would overwrite its {found[0]}. Choose another --out.")
    return path


def adopt(folder: Path, config: RunConfig, fixed_keys: tuple[str, ...]) -> dict[str, tuple[object, object]]:
    """Make `config` the folder's, unless it contradicts the checkpoints there. Returns the keys that changed."""
    changed = {}
    if steps_in(folder / "checkpoints"):
        stored = read_values(path := folder / "config.yaml")
        if ("lm" in stored) != hasattr(config, "lm"):
            kind = "language model" if "lm" in stored else "codec"
            raise CodecError(f"{folder} holds the run of a {kind}. Choose another --out.")
        changed = differences(validate(type(config), stored, str(path)), config)
        if fixed := [
            f"{key} ({old} there, {new} here)" for key, (old, new) in changed.items() if key.startswith(fixed_keys)
        ]:
            resume = "" if "lm" in stored else f", or go on with `codec train {path} --out {folder}`"
            raise CodecError(
                f"{folder} holds a run of another model: {'; '.join(fixed)}. Choose another --out{resume}."
            )
    for place in (folder, folder / "samples"):
        files.remove_drafts(place)
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    files.write_text(folder / "config.yaml", dump(config))
    return changed

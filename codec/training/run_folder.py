"""The run's folder, and the rule for what a later command may change in it."""

from pathlib import Path

from codec import files
from codec.config import Config, differences, dump, resolve
from codec.errors import CodecError
from codec.training.checkpoints import steps_in

_FIXED = ("model.", "discriminator.windows", "discriminator.filters", "optimizer.name")
"""Keys that give the checkpoint its shapes or its meaning."""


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


def adopt(folder: Path, config: Config) -> dict[str, tuple[object, object]]:
    """Make `config` the folder's, unless it contradicts the checkpoints there. Returns the keys that changed."""
    changed = {}
    if steps_in(folder / "checkpoints"):
        changed = differences(resolve(folder / "config.yaml"), config)
        if fixed := [
            f"{key} ({old} there, {new} here)" for key, (old, new) in changed.items() if key.startswith(_FIXED)
        ]:
            raise CodecError(
                f"{folder} holds a run of another model: {'; '.join(fixed)}. "
                f"Choose another --out, or go on with `codec train {folder / 'config.yaml'} --out {folder}`."
            )
    for place in (folder, folder / "samples"):
        files.remove_drafts(place)
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    files.write_text(folder / "config.yaml", dump(config))
    return changed

"""`--save-audio`: a folder of decoded audio for each system."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.io import wavfile

from codec import files, outputs
from codec.data.clips import Excerpt
from codec.data.corpus import file_identity
from codec.errors import CodecError
from codec.evaluation.clips import FileNames

FOLDER, LISTING = "audio", "saved.json"
FORMAT, VERSION = "encodec-jax decoded audio", 1
_MAX_NAME_LETTERS = 60


def listed(folder: Path) -> dict[str, str]:
    """The identities of the files that were saved in one system's folder, by name. A folder of others has none."""
    content = files.read_object(folder / LISTING)
    return content["files"] if content.get("format") == FORMAT and isinstance(content.get("files"), dict) else {}


def check_inputs(out: Path, inputs: Iterable[Path]) -> None:
    """Saved audio stays apart from the command's inputs: its sources, and every file that those name."""
    target = (out / FOLDER).resolve()
    for path in inputs:
        if (place := path.resolve()).is_relative_to(target):
            raise CodecError(
                f"{path} is this command's input, and --save-audio would replace it. Choose another --out."
            )
        if target.is_relative_to(place):
            raise CodecError(f"--save-audio would write into {path}, which is an input. Choose an --out outside it.")


def check_folder(out: Path) -> None:
    """Saved audio replaces only saved audio."""
    target = out / FOLDER
    is_folder = target.is_dir() and not target.is_symlink()
    outputs.check_folder(out, "codec eval", {FOLDER: is_folder})
    for folder in sorted(target.iterdir()) if is_folder else []:
        if stranger := _not_as_saved(folder):
            raise CodecError(
                f"{stranger} is not from codec eval, or has been changed, and --save-audio replaces all of {target}. "
                "Move it away, or choose another --out."
            )


def _not_as_saved(folder: Path) -> Path | None:
    """The first thing in a system's folder that was added or changed, or the folder if nothing was saved there."""
    if not (identities := listed(folder)):
        return folder
    for path in folder.rglob("*"):
        if path.is_dir() or path == folder / LISTING:
            continue
        if not path.is_file() or identities.get(path.relative_to(folder).as_posix()) != file_identity(str(path)):
            return path
    return None


class Saver:
    """Writes 32-bit float WAV files, which hold exactly the samples that were scored."""

    def __init__(self, root: Path, names: FileNames) -> None:
        self._root, self._names = root, names
        self._folders: dict[str, str] = {}
        self._identities: dict[str, dict[str, str]] = {}

    def save(self, system: str, excerpt: Excerpt, audio: np.ndarray, sample_rate: int) -> str:
        """Write [channels, samples] of the system with this label. Returns its folder, relative to `--out`."""
        if system not in self._folders:
            self._folders[system] = self._new_folder(system)
        folder, name = self._folders[system], self._names.of(excerpt)
        path = self._root / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            wavfile.write(file, sample_rate, audio.T.astype(np.float32))
        self._identities.setdefault(folder, {})[name] = file_identity(str(path))
        return f"{FOLDER}/{folder}"

    def finish(self) -> None:
        for folder, identities in self._identities.items():
            content = {"format": FORMAT, "version": VERSION, "files": identities}
            files.write_text(self._root / folder / LISTING, json.dumps(content, indent=1) + "\n")

    def _new_folder(self, system: str) -> str:
        name = plain = re.sub(r"[^\w.]+", "-", system)[-_MAX_NAME_LETTERS:].strip("-.") or "decoded"
        taken, number = {folder.casefold() for folder in self._folders.values()}, 1
        while name.casefold() in taken:
            number += 1
            name = f"{plain}-{number}"
        return name

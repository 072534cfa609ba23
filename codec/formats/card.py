"""Model cards: the README.md of a model's folder, with the metadata that the Hugging Face hub reads."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from codec import files, terminal
from codec.config import ModelConfig
from codec.formats import native
from codec.formats.credit import Credit
from codec.formats.folders import hub_id
from codec.formats.interface import Writer

NAME = "README.md"


@dataclass(frozen=True)
class Card:
    config: ModelConfig
    facts: Mapping[str, str]
    credit: Credit
    training: Mapping[str, str]
    """Empty unless the model comes from a run."""
    scores: Sequence[Sequence[str]]
    """A table under its headings, or nothing."""

    def write(self, folder: Path, writer: Writer = native.WRITER, converted_from: str | None = None) -> None:
        """Put it in a folder that `writer` wrote, unless somebody has written or edited a card there."""
        path = folder / NAME
        if not os.path.lexists(path) or _is_unedited(path):
            body = self._text(writer, converted_from).encode("utf-8", "replace")
            files.write_bytes(path, body + _seal(body))

    def _text(self, writer: Writer, converted_from: str | None) -> str:
        family, decoder = self.config.family, self.config.decoder_config.family
        metadata = {
            "library_name": writer.library,
            "pipeline_tag": "audio-to-audio",
            "tags": ["audio", "neural-audio-codec", *dict.fromkeys([family, decoder])],
        }
        other_decoder = "" if decoder == family else f", with a decoder of the family {_plain(decoder)}"
        sections = [
            f"---\n{yaml.safe_dump(metadata | self.credit, sort_keys=False)}---",
            f"# A neural audio codec of the family {_plain(family)}{other_decoder}",
            _facts_table(self.facts),
            f"## Use\n\n```python\n{writer.usage}\n```",
        ]
        if self.training:
            sections += ["## Training", _facts_table(self.training)]
        if self.scores:
            sections += ["## Scores", "These are means over the run's validation clips.", _table(self.scores)]
        if origin := _origin(None if self.training else converted_from, self.credit):
            sections += ["## Origin", origin]
        return "\n\n".join(sections) + "\n\n"


def remove(folder: Path) -> None:
    """Remove the folder's card, unless somebody has written or edited it."""
    if _is_unedited(folder / NAME):
        (folder / NAME).unlink()


def _seal(body: bytes) -> bytes:
    digest = hashlib.sha256(body).hexdigest()[:12]
    return f"<!-- Written by encodec-jax, which never replaces an edited card ({digest}). -->\n".encode()


def _is_unedited(path: Path) -> bool:
    """A link, and whatever cannot be read, is somebody's own."""
    try:
        content = b"" if path.is_symlink() else path.read_bytes()
    except OSError:
        return False
    body = content[: -len(_seal(b""))]
    return content == body + _seal(body)


def _origin(converted_from: str | None, credit: Credit) -> str:
    sentences = []
    if converted_from:
        sentences.append(f"It was converted from {shortened(converted_from)}, whose licence applies.")
    if base := credit.get("base_model"):
        sentences.append(f"It is derived from {base} on the Hugging Face hub, whose makers keep the credit for that.")
    if licence := credit.get("license_name") or credit.get("license"):
        sentences.append(f"The model that it comes from has the licence {licence}, which covers this one too.")
    return _plain(" ".join(sentences))


def shortened(source: str) -> str:
    """A card gets published, so of a local path it shows only the last part."""
    return source if hub_id(source) else Path(source).name or source


def _facts_table(facts: Mapping[str, str]) -> str:
    return _table([["", ""], *([key.capitalize(), value] for key, value in facts.items())])


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_plain, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", terminal.line(text))

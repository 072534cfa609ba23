"""Rewrite the tables of keys from the schema: `python docs/update_configuration.py`."""

import json
from collections.abc import Iterable
from pathlib import Path

from pydantic_core import to_jsonable_python

from codec.config import Config
from codec.config.language import resolve_language
from codec.config.run import RunConfig
from codec.families.encodec import EncodecConfig


def rows(config: RunConfig, sections: Iterable[str]) -> str:
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for section in sections:
        part = getattr(config, section)
        for key, field in type(part).model_fields.items():
            value = to_jsonable_python(getattr(part, key))
            default, meaning = json.dumps(value).replace('"', ""), str(field.description)
            lines.append(f"| `{section}.{key}` | {default} | {' '.join(meaning.split())} |")
    return "\n".join(lines) + "\n"


language = resolve_language(EncodecConfig(), [], {"books": ""})
tables = {
    "configuration.md": rows(Config(), Config.model_fields),
    "entropy.md": rows(language, ["lm", "optimizer", "train"]),
}
for name, table in tables.items():
    page = Path(__file__).with_name(name)
    page.write_text(page.read_text().partition("| key | default |")[0] + table)

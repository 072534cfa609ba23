"""Rewrite the table of keys in configuration.md from the schema: `python docs/update_configuration.py`."""

import json
from pathlib import Path

from codec.config import Config

HEADING = "## Keys\n"

page = Path(__file__).with_name("configuration.md")
lines = ["| key | default | meaning |", "|---|---|---|"]
for section, values in Config().model_dump(mode="json").items():
    for key, field in type(getattr(Config(), section)).model_fields.items():
        default = json.dumps(values[key]).replace('"', "")
        lines.append(f"| `{section}.{key}` | {default} | {' '.join(str(field.description).split())} |")
page.write_text(page.read_text().partition(HEADING)[0] + HEADING + "\n" + "\n".join(lines) + "\n")

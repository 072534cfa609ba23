"""Rewrite the tables of keys from the schema: `python docs/update_configuration.py`.

A key's description is its docstring. Each page keeps its own text as far as the first line that this script writes.
"""

import ast
import inspect
import json
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path

from pydantic_core import to_jsonable_python

from codec.config import Config, ModelConfig
from codec.config.language import resolve_language
from codec.config.run import RunConfig
from codec.families.encodec.model import EncodecConfig

HEADER = "| key | default | meaning |"
FIRST_HEADING = "### The ten keys to know first"
FIRST_KEYS = (
    "train.steps",
    "train.batch_size",
    "data.clip_seconds",
    "optimizer.learning_rate",
    "model.sample_rate",
    "model.bandwidths",
    "model.codebooks",
    "discriminator.start_step",
    "train.precision",
    "mesh.microbatches",
)
SECTIONS = {
    "train": ("The run", "[Runs and outputs](runs.md) says which keys may change when a run resumes."),
    "data": ("The data", "[Data](data.md) describes the sources, the validation split and augmentation."),
    "optimizer": ("The optimiser", "The warm-up and the two kinds of decay multiply one another."),
    "loss": ("The losses", "[Changing the recipe](extending.md) has examples. A weight of 0 turns a loss off."),
    "discriminator": (
        "The discriminators",
        "A discriminator learns to tell decoded audio from real audio, and the codec learns to fool it.",
    ),
    "quantizer": (
        "Training the quantizer",
        "These keys say how the quantizer trains. Its kind and its size are [keys of the model](#every-model).",
    ),
    "distillation": ("Distillation", "[Changing the recipe](extending.md#distillation) explains the method."),
    "mesh": (
        "The layout over devices",
        "[Choosing a layout](layouts.md) explains when to use each key. A block is one layer, the quantizer or a loss.",
    ),
    "model": (
        "Every model",
        "A frame is the stretch of audio that gets one code from each codebook. All families have these keys, though\n"
        "some have other defaults.",
    ),
}
"""The heading and the introduction of each section's table, in the order of the page."""
ENCODEC = (
    "EnCodec's network",
    "These keys belong to the family `encodec`. [The spectral codec](spectral.md), [DAC](dac.md) and [Mimi](mimi.md)\n"
    "list their own on their pages.",
)


def keys_of(config: RunConfig, *sections: str) -> list[str]:
    return [f"{section}.{key}" for section in sections for key in type(getattr(config, section)).model_fields]


@cache
def descriptions(section: type) -> dict[str, str]:
    """The docstring of each key. Pydantic could read them, but that would slow the start of every command."""
    found = {}
    for base in reversed(section.__mro__):
        if base.__module__.startswith("codec."):
            for statement, following in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
                match statement, following:
                    case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[key] = text
    return found


def table(config: RunConfig, keys: Iterable[str]) -> str:
    lines = [HEADER, "|---|---|---|"]
    for key in keys:
        section_name, name = key.split(".")
        section = getattr(config, section_name)
        default = json.dumps(to_jsonable_python(getattr(section, name))).replace('"', "")
        meaning = " ".join(descriptions(type(section))[name].split())
        lines.append(f"| `{key}` | `{default}` | {meaning} |")
    return "\n".join(lines) + "\n"


def codec_tables() -> str:
    config = Config()
    shared = [f"model.{key}" for key in ModelConfig.model_fields]
    groups = {text: shared if name == "model" else keys_of(config, name) for name, text in SECTIONS.items()}
    groups[ENCODEC] = [key for key in keys_of(config, "model") if key not in shared]
    parts = [f"{FIRST_HEADING}\n\n{table(config, FIRST_KEYS)}"]
    for (heading, introduction), keys in groups.items():
        parts.append(f"### {heading}\n\n{introduction}\n\n{table(config, keys)}")
    return "\n".join(parts)


def language_table() -> str:
    config = resolve_language(EncodecConfig(), [], {"books": ""})
    return table(config, keys_of(config, "lm", "optimizer", "train"))


def replace_from(first_line: str, name: str, text: str) -> None:
    page = Path(__file__).with_name(name)
    page.write_text(page.read_text().partition(first_line)[0] + text)


if __name__ == "__main__":
    replace_from(FIRST_HEADING, "configuration.md", codec_tables())
    replace_from(HEADER, "entropy.md", language_table())

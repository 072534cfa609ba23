"""Rewrite the tables of keys from the schema: `python docs/update_configuration.py`.

A key's description is its docstring. The page keeps its own text as far as the first heading that this script writes.
"""

import ast
import inspect
import json
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

from pydantic_core import to_jsonable_python

from codec.config import Config, ModelConfig
from codec.config.language import resolve_language
from codec.config.run import RunConfig
from codec.families.encodec.model import EncodecConfig

HEADER = "| key | default | meaning |"
SECTIONS = {
    "train": ("The run", "[Runs and outputs](runs.md) says which keys may change when a run resumes."),
    "data": ("The data", "[Corpora](corpora.md) describes the sources, and [Training](training.md#clips) the clips."),
    "optimizer": ("The optimiser", "The warm-up and the two kinds of decay multiply one another."),
    "loss": ("The losses", "[Training](training.md#the-recipe) explains the recipe. A weight of 0 turns a loss off."),
    "discriminator": (
        "The discriminators",
        "A discriminator learns to tell decoded audio from real audio, and the codec learns to fool it.",
    ),
    "quantizer": (
        "Training the quantizer",
        "These keys say how the quantizer trains. Its kind and its size are [keys of the model](#every-model).",
    ),
    "distillation": ("Distillation", "[Training](training.md#distillation) explains the method."),
    "mesh": (
        "The layout over devices",
        "[Scale out](../guides/scale-out.md) says when to use each key. A block is one layer, the quantizer or a loss.",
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
    "These keys belong to the family `encodec`. [The other families](families.md) have their own.",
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


def default(config: RunConfig, key: str) -> str:
    return json.dumps(to_jsonable_python(attrgetter(key)(config))).replace('"', "")


def table(config: RunConfig, keys: Iterable[str]) -> str:
    lines = [HEADER, "|---|---|---|"]
    for key in keys:
        section, name = key.split(".")
        meaning = " ".join(descriptions(type(getattr(config, section)))[name].split())
        lines.append(f"| `{key}` | `{default(config, key)}` | {meaning} |")
    return "\n".join(lines) + "\n"


def codec_tables() -> list[str]:
    config = Config()
    shared = [f"model.{key}" for key in ModelConfig.model_fields]
    groups = {text: shared if name == "model" else keys_of(config, name) for name, text in SECTIONS.items()}
    groups[ENCODEC] = [key for key in keys_of(config, "model") if key not in shared]
    return [f"### {heading}\n\n{text}\n\n{table(config, keys)}" for (heading, text), keys in groups.items()]


def language_table() -> str:
    config = resolve_language(EncodecConfig(), [], {"books": ""})
    shared = ["data.clip_seconds", "data.gain_db", *keys_of(config, "optimizer", "train")]
    defaults = ",\n".join(f"`{key}={default(config, key)}`" for key in shared)
    return (
        "### The language model\n\n`codec train-lm` has these keys of its own:\n\n"
        f"{table(config, keys_of(config, 'lm'))}\n"
        f"It also takes all of `data` and `mesh`, and some other keys from above. Its defaults are\n{defaults}.\n"
    )


if __name__ == "__main__":
    page = Path(__file__).parent / "reference" / "configuration.md"
    page.write_text(page.read_text().partition("### ")[0] + "\n".join([*codec_tables(), language_table()]))

"""Reading YAML without its traps: repeated keys, guessed types, and documents that expand without end."""

from typing import Any, ClassVar

import yaml

from codec.errors import CodecError

MAX_BYTES = 1 << 22
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted as if every alias were written out."""
_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but `null` as text. YAML's own guesses make 64 of `0100`, and a date of a folder's name."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise yaml.YAMLError(
                        f"{key.value} is given twice, in lines {lines[key.value]} and {line}. Join the two"
                    )
                lines[key.value] = line
        return node


def load(text: str | bytes, origin: object, typed: bool = False) -> Any:
    """The document's content. Scalars stay text, for the schema to interpret, unless `typed` asks for YAML's types."""
    try:
        _check_size(text)
        return yaml.load(text, yaml.SafeLoader if typed else _TextLoader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # The last three come from `!!int x`.
        raise CodecError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def _check_size(text: str | bytes) -> None:
    """Refuse YAML that is too large or too deep, from the parser's events, which take neither recursion nor memory."""
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is longer than the limit of {MAX_BYTES:,} bytes.")
    values, anchored, unfinished = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
            anchored[event.anchor] = MAX_VALUES  # An alias inside its own anchor has no end.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(unfinished) > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise yaml.YAMLError(f"it expands to more than the limit of {MAX_VALUES:,} values.")

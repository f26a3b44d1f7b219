"""Turn JSON, YAML, a Modelfile or a command into a bounded mapping. Nothing is ever executed."""

import json
import re
from collections.abc import Mapping
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path
from typing import Any

from decodekit.checks import limits
from decodekit.checks.sources import as_text
from decodekit.engines import llama_command, modelfile, ollama, webui
from decodekit.engines.llama_cpp import LLAMA_CPP

_TOO_DEEP = f"The settings are nested too deeply; the limit is {limits.SETTINGS_DEPTH} levels."
# Files that lie beside a model's generation_config.json, each with keys that only it has.
_NEIGHBOURS = {
    "config.json, which describes its architecture": ("architectures", "model_type"),
    "tokenizer_config.json, which describes its tokenizer": ("tokenizer_class",),
    "adapter_config.json, which describes an adapter": ("peft_type",),
}


def read_file(path: str | PathLike[str]) -> bytes:
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Name a file, such as generation_config.json.")
    with file.open("rb") as stream:
        return stream.read(limits.SETTINGS_BYTES + 1)


def decoded(content: str | bytes, newline: str | None = None) -> str:
    """`newline=""` keeps the line ends as they are."""
    if len(content) > limits.SETTINGS_BYTES:
        raise ValueError(
            f"The settings are too large; the limit is {limits.SETTINGS_BYTES:,} bytes."
        )
    if isinstance(content, str):
        return StringIO(content, newline).read().removeprefix("\ufeff")
    try:
        return as_text(BytesIO(content), newline=newline).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The settings are not UTF-8 or UTF-16 text, at byte {error.start}."
        ) from None


def parse(content: str | bytes) -> tuple[Any, str | None]:
    """What a file holds, and the one source that writes such a format, if only one does."""
    text = decoded(content)
    if fenced := re.fullmatch(r"```\w*\n(.*)```", text.strip(), re.DOTALL):  # from a model's card
        text = fenced[1]
    if not text.strip():
        raise ValueError("The settings are empty.")
    if text.lstrip().startswith(("{", "[", "//")):
        return parse_json(text), None
    if modelfile.is_modelfile(text):
        return modelfile.read_modelfile(text), ollama.OLLAMA.name
    if llama_command.is_command(text):
        return llama_command.read_command(text), LLAMA_CPP.name
    return _yaml(text), webui.WEBUI.name


def check_size(data: Any) -> None:
    """Breadth first with a depth limit, so that it also ends on a circular value."""
    level, count = [data], 0
    for _ in range(limits.SETTINGS_DEPTH):
        nested: list[Any] = [item for item in level if isinstance(item, Mapping | list | tuple)]
        if not nested:
            return
        count += sum(map(len, nested))
        limits.check("The number of values in the settings", count, limits.SETTINGS_VALUES)
        level = [v for item in nested for v in (item.values() if hasattr(item, "keys") else item)]
    raise ValueError(_TOO_DEEP)


def check_neighbours(data: Mapping[str, Any]) -> None:
    for file, keys in _NEIGHBOURS.items():
        if any(data.get(key) for key in keys):
            raise ValueError(
                f"This is a model's {file}. Its decoding settings are in generation_config.json."
            )


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"The settings are not valid JSON: {error}.") from None


def _yaml(text: str) -> Any:
    import yaml  # type: ignore[import-untyped]

    limits.check("The size of settings that are not JSON", len(text), limits.SETTINGS_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.SETTINGS_DEPTH:
                raise ValueError(_TOO_DEEP)
            if isinstance(event, yaml.AliasEvent):  # a few of them can stand for billions of values
                raise ValueError("The settings use a YAML alias. Write the value out.")
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "it holds characters that are not text"
        mark = getattr(error, "problem_mark", None)
        where = f" (line {mark.line + 1})" if mark else ""
        raise ValueError(
            f"The settings are not JSON, a Modelfile or plain YAML: {problem}{where}."
        ) from None

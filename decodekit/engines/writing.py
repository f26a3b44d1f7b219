"""`write_settings`: put `Settings` into an engine's file, and keep all else that it holds."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from decodekit.checks.values import expect, unknown
from decodekit.checks.wording import shortened, warn
from decodekit.config.settings import Settings
from decodekit.engines import files, modelfile
from decodekit.engines.base import Engine
from decodekit.engines.reading import SOURCES, import_settings, why_left_out
from decodekit.engines.shipping import file_changes
from decodekit.storage.files import as_path, explained, replacing

# Each engine that can be written for, and the usual name of its file.
FILE_NAMES = {
    "transformers": "generation_config.json",
    "ollama": "Modelfile",
    "llama.cpp": "request.json",
    "vllm": "request.json",
    "openai": "request.json",
}
_OPENAI_KEYS = (*SOURCES["openai"].spellings.values(), "max_completion_tokens", "response_format")
_TOKEN_LISTS = ("suppress_tokens", "bad_words_ids", "allowed_token_ids", "logit_bias")
_ALSO_CONSTRAIN = ("response_format", "structured_outputs")  # other spellings of a schema


def write_settings(
    settings: Settings, path: str | PathLike[str], engine: str | None = None
) -> Path:
    """Write a generation_config.json, a Modelfile's parameters, or the body of a request.

    The engine is told by the file's name, or else by the settings' preset. Settings that it would
    not follow exactly are refused by name. An existing file keeps its other content.
    """
    expect(settings, Settings, "Settings, such as dk.Settings(temperature=0.7) or trace.settings")
    file = as_path(path)
    target = _engine_of(file, engine, settings)
    with explained("read", file):
        old = files.read_file(file) if file.exists() else b""
    present = _settings_in(old, target)
    fields, replaced, no_limit = file_changes(settings, target, present)
    if not {"max_new_tokens", "max_length"} & {*present, *replaced}:
        fields = fields | dict(no_limit)
    stale = {name for name, key in target.keys.items() if key.setting in replaced}
    is_modelfile = target.name == "ollama" and file.suffix.lower() != ".json"
    try:
        text = files.decoded(old, newline="")
        if is_modelfile:
            text = modelfile.with_parameters(text, fields, stale)
            content = modelfile.read_modelfile(text)
        else:
            content = _with_fields(text, fields, stale, target)
            text = _as_json(content, like=text)
        data = text.encode()
    except ValueError as error:
        raise ValueError(f"{file} is left as it was. {error}") from None
    with replacing(file) as out:
        out.write(data)
    for name, value in target.flatten(content).items():
        if name in target.unmodelled and why_left_out(target, name, value):
            warn(f"{file.name} keeps its {name}, which may change the text.")
    now = _settings_in(data, target)
    for name in (name for name in _TOKEN_LISTS if present.get(name) and not now.get(name)):
        warn(f"{file.name} had {name}={shortened(repr(present[name]), 2000)}, which is removed.")
    return file


def _settings_in(content: bytes, engine: Engine) -> Mapping[str, Any]:
    try:
        return import_settings(content, engine.name).settings.given
    except ValueError:  # the file is new, or has a bad value that may be overwritten
        return {}


def _engine_of(file: Path, engine: str | None, settings: Settings) -> Engine:
    if not (engine is None or (isinstance(engine, str) and engine in FILE_NAMES)):
        raise unknown("engine", engine, FILE_NAMES)
    name = file.name.lower()
    named = "ollama" if "modelfile" in name else None
    named = "transformers" if name.endswith("generation_config.json") else named
    if engine and named and engine != named:
        raise ValueError(f"{file.name} is a file of {named}, not of {engine}. Give another name.")
    if (chosen := engine or named or settings.preset) not in FILE_NAMES:
        choices = ", ".join(map(repr, FILE_NAMES))
        raise ValueError(f"Say which engine {file.name} is for, with engine=: {choices}.")
    return SOURCES[chosen]


def _with_fields(text: str, fields: dict[str, Any], stale: set[str], engine: Engine) -> Any:
    """The file's JSON with the fields in it. A key that is there keeps its place."""
    content = files.parse_json(text) if text.strip() else {}
    if not isinstance(content, dict):
        raise ValueError("It does not hold a JSON object.")
    files.check_neighbours(content)
    stale = stale - {"bad_words"}  # they are text, which no setting replaces
    if stale & {"json_schema", "guided_regex"}:
        stale = stale | set(_ALSO_CONSTRAIN)
    flat = engine.flatten(content)
    fields = _as_spelled_in(flat, fields, engine)
    is_bare = engine.name == "ollama" and content and flat is content  # just a request's options
    new = fields if is_bare else engine.nest(fields)
    with suppress(LookupError, TypeError):  # a schema keeps its name, and whether it is strict
        old, wrapper = (each["response_format"]["json_schema"] for each in (content, new))
        wrapper.update(old | {"schema": wrapper["schema"]})
    # Ollama reads its settings from `options`. OpenAI's client sends `extra_body` along.
    for name in ("options", "extra_body"):
        if isinstance(inner := content.get(name), dict):
            moved = new.pop(name, None) or {key: new.pop(key) for key in [*new] if key in inner}
            if name == "extra_body":
                moved |= {k: new.pop(k) for k in [*new] if k not in _OPENAI_KEYS}
            content[name] = _updated(inner, moved, stale)
    return _updated(content, new, stale)


def _as_spelled_in(
    old: Mapping[str, Any], fields: dict[str, Any], engine: Engine
) -> dict[str, Any]:
    """The length limit has several names, and a route may take only the one that the file has."""
    usual = engine.spellings["max_new_tokens"]
    names = (n for n, key in engine.keys.items() if key.setting == "max_new_tokens" and n in old)
    name = next(names, usual)
    return {name if key == usual else key: value for key, value in fields.items()}


def _updated(old: dict[str, Any], new: dict[str, Any], stale: set[str]) -> dict[str, Any]:
    return {key: value for key, value in old.items() if key in new or key not in stale} | new


def _as_json(content: Any, like: str) -> str:
    """With the indent and the line ends of the old text."""
    indent = re.search(r"\n([ \t]+)\S", like)
    text = json.dumps(content, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
    return text.replace("\n", "\r\n") if "\r\n" in like else text

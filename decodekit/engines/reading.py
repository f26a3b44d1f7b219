"""`read_settings`: `Settings` from the files and requests that people keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decodekit.checks import limits
from decodekit.checks.sources import is_path
from decodekit.checks.values import Number, plain, unknown
from decodekit.checks.wording import listing, shortened, warn
from decodekit.config.options import OPTIONS
from decodekit.config.plan import waits
from decodekit.config.presets import PRESETS
from decodekit.config.settings import IMPORTED, Settings
from decodekit.engines import files
from decodekit.engines.base import Engine, SettingsDraft, Unmodelled
from decodekit.engines.ctranslate2 import CTRANSLATE2
from decodekit.engines.hosted import GEMINI, OPENAI, RESPONSES, SGLANG, SGLANG_NATIVE
from decodekit.engines.internlm import INTERNLM
from decodekit.engines.llama_cpp import LLAMA_CPP
from decodekit.engines.lm_studio import LM_STUDIO
from decodekit.engines.ollama import OLLAMA, OLLAMA_V1
from decodekit.engines.sillytavern import BACK_ENDS, SILLYTAVERN
from decodekit.engines.transformers import TRANSFORMERS
from decodekit.engines.vllm import VLLM
from decodekit.engines.webui import WEBUI

# The first group is told from a source's keys. The second must be named with `engine=`.
_RECOGNISED = (TRANSFORMERS, VLLM, LLAMA_CPP, OLLAMA, SILLYTAVERN, WEBUI, CTRANSLATE2, LM_STUDIO)
_BY_NAME = (OLLAMA_V1, OPENAI, RESPONSES, GEMINI, SGLANG, SGLANG_NATIVE, INTERNLM)
SOURCES = {engine.name: engine for engine in (*_RECOGNISED, *_BY_NAME)}
_MAX_WARNINGS = 20  # further keys that are left out share one warning


@dataclass(frozen=True)
class ImportedSettings:
    settings: Settings
    engine: str  # whose rules they were read by
    taken: Mapping[str, str]  # key -> the setting that it became
    left_out: Mapping[str, str]  # key that may change the text -> why it, or part of it, was not
    ignored: tuple[str, ...]  # keys that are off, or that decide no token
    content: Mapping[str, Any]  # all that the source holds, by key


def read_settings(source: Any, engine: str | None = None) -> Settings:
    """Read a settings file, its text, a request as a dict, or a `GenerationConfig`.

    The source's defaults, units and stage order are carried over. A key that may change the text
    and is not carried over draws a warning. `engine` is needed where the keys fit several.
    """
    if is_path(source):
        if engine is None and Path(source).name == "generation_config.json":
            engine = TRANSFORMERS.name
        source = files.read_file(source)
    found = import_settings(source, engine)
    lost = list(found.left_out.items())
    for key, reason in lost[:_MAX_WARNINGS]:
        warn(f"{shortened(key)} is left out: {reason}.")
    if rest := [key for key, _ in lost[_MAX_WARNINGS:]]:
        warn(f"These are left out too: {shortened(listing(rest), 2000)}.")
    return found.settings


def import_settings(content: Any, engine: str | None = None) -> ImportedSettings:
    """`read_settings` with a report in place of warnings. A string is never taken for a path."""
    if not (engine is None or (isinstance(engine, str) and engine in SOURCES)):
        raise unknown("engine", engine, SOURCES)
    data, likely = content, None
    if hasattr(content, "read"):
        content = content.read(limits.SETTINGS_BYTES + 1)
    if isinstance(content, str | bytes | bytearray | memoryview):
        data, likely = files.parse(content if isinstance(content, str) else bytes(content))
    elif hasattr(content, "to_diff_dict"):
        data, engine = content.to_diff_dict(), engine or TRANSFORMERS.name
    if not isinstance(data, Mapping):
        kind = f"the text {shortened(data)!r}" if isinstance(data, str) else type(data).__name__
        raise ValueError(
            f"Expected settings by name, as in JSON, YAML, a Modelfile or a command, not {kind}."
        )
    files.check_size(data)
    data = {str(key): value for key, value in data.items()}
    files.check_neighbours(data)
    if "chat_completion_source" in data:
        raise ValueError(
            "This is SillyTavern's chat completion preset, whose meaning is up to each provider. "
            "Pass a text completion preset, or the request that it sends."
        )
    best = _best_fits(data, likely)
    if engine in BACK_ENDS and best == [SILLYTAVERN]:
        return _read(data, BACK_ENDS[engine])
    if engine:
        return _read(data, SOURCES[engine])
    if not best:
        raise ValueError(f"There is no decoding setting among the keys {list(data)!r:.200}.")
    if len(best) > 1:
        choices = ", ".join(repr(fit.name) for fit in best)
        raise ValueError(
            f"These keys fit several engines, whose defaults differ. Say which with engine=: "
            f"{choices}."
        )
    return _read(data, best[0])


def _best_fits(data: Mapping[str, Any], likely: str | None) -> list[Engine]:
    """The engines that know the most keys. Ties go by the format, then by keys not borrowed."""
    scores = {}
    for engine in _RECOGNISED:
        if known := [key for key in map(str, engine.flatten(data)) if engine.knows(key)]:
            own = sum(key not in engine.borrowed for key in known)
            scores[engine.name] = len(known), engine.name == likely, own
    return [SOURCES[name] for name, score in scores.items() if score == max(scores.values())]


def _read(source: Mapping[str, Any], engine: Engine) -> ImportedSettings:
    data = {str(key): plain(value) for key, value in engine.flatten(source).items()}
    draft = SettingsDraft(data, implied=dict(engine.defaults))
    refused: dict[str, ValueError] = {}
    for name, key in engine.keys.items():
        if data.get(name) is not None and key.setting not in draft.values:
            try:
                _take(draft, engine, name)
            except ValueError as error:
                refused[key.setting] = error
    engine.finish(draft)
    for name, value in data.items():
        if name not in engine.keys and (reason := why_left_out(engine, name, value)):
            draft.left_out[name] = reason
    for name, setting in list(draft.taken.items()):
        if not PRESETS[engine.preset].allows(setting, draft.values.get(setting)):
            draft.left_out[name] = f"the {engine.preset} preset has no {setting}"
            del draft.values[setting], draft.taken[name]
    settings = _settings(draft, engine)
    for setting, problem in refused.items():
        if not waits(settings, setting):  # presets put anything in the fields of an unused stage
            raise problem
    ignored = tuple(name for name in data if name not in draft.taken and name not in draft.left_out)
    return ImportedSettings(settings, engine.name, draft.taken, draft.left_out, ignored, data)


def _take(draft: SettingsDraft, engine: Engine, name: str) -> None:
    key, value = engine.keys[name], draft.data[name]
    option, rules = OPTIONS[key.setting], PRESETS[engine.preset]
    try:
        try:
            is_numeric = isinstance(option.check, Number) or key.setting == "mirostat"
            ours = key.read(_number(value) if is_numeric else value)
        except Unmodelled as lost:
            draft.left_out[name], ours = str(lost), lost.kept
        if ours is not None:
            alone = Settings(
                engine.preset if rules.has(key.setting) else None, **{key.setting: ours}
            )
            checked = alone.given[key.setting]
            draft.values[key.setting] = list(checked) if key.setting == "order" else checked
            draft.taken[name] = key.setting
    except ValueError as error:
        raise ValueError(f"Could not read {name}. {error}") from None
    except (TypeError, LookupError, OverflowError):
        raise ValueError(f"Could not read {name}. {engine.name} takes no {value!r:.80}.") from None


def _number(value: Any) -> Any:
    """A Modelfile has only text, and YAML takes 1e-4 for text."""
    try:
        return (int if value.isdecimal() else float)(value) if isinstance(value, str) else value
    except ValueError:
        return value


def why_left_out(engine: Engine, name: str, value: Any) -> str | None:
    """For a key with no setting: why it may change the text, or None if it cannot."""
    value = _number(value)
    if engine.ignores(name) or value is False or value in (None, "", [], {}):
        return None
    if name in engine.unmodelled:
        return (
            None if value in engine.unmodelled[name] else "no setting here means exactly the same"
        )
    if name in OPTIONS and value == OPTIONS[name].default:
        return None
    hint = f". Its key for that is {engine.spellings[name]}" if name in engine.spellings else ""
    return f"it is not a key that {engine.name} is known to read{hint}"


def _settings(draft: SettingsDraft, engine: Engine) -> Settings:
    """Defaults, and values for a stage that is off, count as imported, so draw no warning."""
    whole = Settings(engine.preset, **draft.implied | draft.values)
    given = {name: value for name, value in draft.values.items() if not waits(whole, name)}
    rest = {name: (value, IMPORTED) for name, value in whole.given.items() if name not in given}
    return Settings(engine.preset, **given).inherit(rest)

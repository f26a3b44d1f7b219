"""The arguments of a chat template, as a value that can be hashed and saved."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

# These would change what `apply_chat_template` returns, and not what the template writes.
_RESERVED = ("conversation", "messages", "tokenize", "padding", "truncation", "max_length")


class TemplateKwargs(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return TemplateKwargs, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Settings are frozen. Use settings.replace(...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def template_kwargs(name: str, value: Any) -> TemplateKwargs | None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{name} must be a mapping from names to values, not {value!r:.80}.")
    for key in value:
        if key in _RESERVED or key.startswith("return_"):
            raise ValueError(f"{name} cannot set {key}, which is not an argument of a template.")
    try:
        return TemplateKwargs(json.loads(json.dumps(dict(value), default=_plain))) or None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold JSON values, or functions as tools: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not callable(value):
        raise TypeError(f"it has a {type(value).__name__}.")
    from transformers.utils import chat_template_utils as utils

    try:
        return utils.get_json_schema(value)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise ValueError(str(error)) from error

"""A command line of llama-server or llama-cli, as the request that means the same."""

import json
import re
import shlex
from typing import Any

from decodekit.engines.base import names

_NAME = r"llama[-_](?:server|cli|completion)(?:\.exe)?"
_PROGRAM = re.compile(rf"(?:^|[\s/\\\"']){_NAME}[\"']?\s")
_PROGRAM_WORD = re.compile(rf"{_NAME}$|^\$")  # a variable may hold the program's path
# Quoted or escaped text comes first, so that a comment or an operator is found only outside it.
_SHELL_SYNTAX = re.compile(
    r"""(?P<quoted>\\.|'[^']*+'|"(?:\\.|[^"\\])*+")"""
    r"|(?<!\S)#[^\n]*|(?P<operator>[;&|]{1,2}(?!\S))",
    re.DOTALL,
)
_FLAG = re.compile(r"--?[a-z]")
_CONTINUED = re.compile(r"[\\^`][ \t]*\n")  # in a POSIX shell, cmd.exe and PowerShell
_OWN_NAMES = names(
    "temperature top_k top_p min_p typical_p top_n_sigma xtc_probability xtc_threshold seed "
    "repeat_penalty repeat_last_n presence_penalty frequency_penalty dry_multiplier dry_base "
    "dry_allowed_length dry_penalty_last_n mirostat n_predict samplers json_schema grammar lora "
    "dynatemp_range adaptive_target chat_template_kwargs"
)
# A flag, without its dashes and with "_" for "-" -> the request's key.
_KEYS = {name: name for name in _OWN_NAMES} | {
    **{"temp": "temperature", "typical": "typical_p", "top_nsigma": "top_n_sigma", "s": "seed"},
    **{"mirostat_lr": "mirostat_eta", "mirostat_ent": "mirostat_tau", "j": "json_schema"},
    **{"n": "n_predict", "predict": "n_predict", "l": "logit_bias", "logit_bias": "logit_bias"},
    **{"r": "stop", "reverse_prompt": "stop", "dry_sequence_breaker": "dry_sequence_breakers"},
    **{"sampler_seq": "samplers", "sampling_seq": "samplers", "lora_scaled": "lora"},
    **dict.fromkeys(("grammar_file", "json_schema_file", "jf"), "grammar"),
    **dict.fromkeys(("chat_template", "chat_template_file"), "chat_template"),
}
_SAMPLERS = {"temp": "temperature", "nucleus": "top_p"}
_SAMPLERS |= dict.fromkeys(("typ", "typical", "typical_p"), "typ_p")


def is_command(text: str) -> bool:
    return bool(_PROGRAM.search(_simplified(text)) or re.match(r"\s*--?[a-z][\w-]*[ =]", text))


def read_command(text: str) -> dict[str, Any]:
    """Flags that decide no token are skipped, and so are other programs', as in `| head -n 5`."""
    words = shlex.shlex(_CONTINUED.sub(" ", _simplified(text)), posix=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        rest = list(words)[::-1]
    except ValueError as error:
        raise ValueError(f"The command line cannot be read: {str(error).lower()}.") from None
    request: dict[str, Any] = {"stream": False}  # so that the defaults alone are settings too
    is_llamas = bool(rest and _FLAG.match(rest[-1]))  # flags may be pasted without the program
    while rest:
        word = rest.pop()
        is_llamas = word != ";" and (is_llamas or bool(_PROGRAM_WORD.search(word)))
        if not is_llamas and _PROGRAM.search(word):  # in quotes, as after `bash -c` or `ssh host`
            request |= read_command(word)
        flag, has_value, value = word.partition("=")
        name = flag.lstrip("-").replace("-", "_") if is_llamas and _FLAG.match(flag) else ""
        if name == "ignore_eos":
            request[name] = True
        elif name in _KEYS:
            if not (has_value or rest):
                raise ValueError(f"The command line ends at {flag}, which needs a value.")
            _take(request, name, value if has_value else rest.pop())
    return request


def _simplified(text: str) -> str:
    """Without comments, and with the word ";" for each operator that ends a command."""
    return _SHELL_SYNTAX.sub(lambda m: " ; " if m["operator"] else m["quoted"] or "", text)


def _take(request: dict[str, Any], name: str, value: str) -> None:
    key = _KEYS[name]
    if key in ("stop", "dry_sequence_breakers"):
        text = value.replace("\\n", "\n").replace("\\t", "\t")
        is_none = key != "stop" and value == "none"
        request[key] = [] if is_none else [*request.get(key, ()), text]
    elif key == "logit_bias":
        if not (pair := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", value)):
            raise ValueError(f"--logit-bias takes an id and a bias, as in 15043+1, not {value!r}.")
        request[key] = [*request.get(key, ()), [int(pair[1]), float(pair[2])]]
    elif name == "samplers":
        listed = value.replace("-", "_").split(";")
        request[key] = [_SAMPLERS.get(sampler, sampler) for sampler in listed]
    elif key in ("json_schema", "chat_template_kwargs"):
        try:
            request[key] = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"The value for {key} is not JSON: {value!r:.60}.") from None
    else:
        request[key] = int(value) if re.fullmatch(r"-?\d{1,20}", value) else value

"""How a page draws one slider or menu: its label, its values as text, and where it starts."""

import json
import math
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from decodekit.checks.wording import number, shortened
from decodekit.config.options import OPTIONS
from decodekit.config.plan import Plan
from decodekit.tokens.prefix import Prompt
from decodekit.trace import Trace
from decodekit_widgets.session.knobs import label_of
from decodekit_widgets.state.conversation import text_of
from decodekit_widgets.views.chips import one_line

_LONGEST, _CONTEXT = 70, 16  # characters of a menu's entry, and of those before it differs
_SEED_HELP = "The random numbers. They stay the same while the other sliders move."


@dataclass(frozen=True)
class Axis:
    name: str  # a keyword of `trace.rerun`
    texts: list[str]
    start: int
    is_menu: bool

    @property
    def label(self) -> str:
        return label_of(self.name)

    @property
    def help(self) -> str:
        if self.name == "seed":
            return _SEED_HELP
        return OPTIONS[self.name].help if self.name in OPTIONS else ""


def make_axis(trace: Trace, name: str, given: list[Any], runs: list[tuple[Plan, Prompt]]) -> Axis:
    """`runs` has one for each given value. It starts at the trace's own, or else at the nearest."""
    own = value_in(name, trace.plan, trace.prompt)
    distances = [_distance(value_in(name, *run), own) for run in runs]
    is_menu = name == "preset" or not all(_is_number(value) or value is None for value in given)
    if name == "prompt":
        texts = [_prompt_text(prompt, plan) for plan, prompt in runs]
    else:
        texts = [_written(name, value) for value in given]
    return Axis(
        name, _entries(texts) if is_menu else texts, distances.index(min(distances)), is_menu
    )


def value_in(name: str, plan: Plan, prompt: Prompt) -> Any:
    """What a run has made of a slider's value, in which form two can be compared."""
    if name == "max_new_tokens":
        return plan.max_steps
    if name == "do_sample":
        return plan.settings.sampling
    return prompt if name == "prompt" else getattr(plan.settings, name)


def _distance(value: Any, own: Any) -> float:
    if _is_number(value) and _is_number(own):
        return abs(value - own)
    return 0 if value == own else math.inf


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _written(name: str, value: Any) -> str:
    if value is None or (name in ("top_k", "no_repeat_ngram_size") and value == 0):
        return "none" if name == "preset" else "off"
    if isinstance(value, dict) and name == "json_schema":
        return json.dumps(value, ensure_ascii=False)
    return number(value, ".7g") if isinstance(value, float) else str(value)


def _prompt_text(prompt: Prompt, plan: Plan) -> str:
    given: Any = prompt.given
    if prompt.is_chat:
        return " ⇒ ".join(map(text_of, given))
    return given if isinstance(given, str) else plan.vocabulary.decode(prompt.input_ids)


def _entries(texts: list[str]) -> list[str]:
    """Long values are shown from where they differ. Those that still look alike are numbered."""
    shared = len(commonprefix(texts)) if texts[1:] else 0  # noqa: RUF071
    start = shared - _CONTEXT if shared > 2 * _CONTEXT else 0
    entries = [one_line(shortened("…" * bool(start) + text[start:], _LONGEST)) for text in texts]
    if len({" ".join(entry.split()) for entry in entries}) < len(entries):
        return [f"{count}. {entry}" for count, entry in enumerate(entries, 1)]
    return entries

"""What a click on a table row, a branch or a finding asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.analysis.futures.search import BUDGET
from decodekit_widgets.session.request import FUTURES, Request
from decodekit_widgets.session.shown import Shown


def after_click(
    shown: Shown, request: Request, action: str, argument: str
) -> tuple[Request, list[str]]:
    """The next request, and the settings in which it differs."""
    if action == "more":
        return replace(request, budget=min(2 * request.budget, int(BUDGET.high))), []
    if action == "restore":
        return request.restored(), []
    if not (changes := _changes(shown, request, action, argument)):
        return request, []
    if request.lens == FUTURES:  # a fork is one text, which the Sampling tab shows
        request = replace(request, lens=None)
    return request.with_changes(changes), [name for name in changes if name != "prompt"]


def _changes(shown: Shown, request: Request, action: str, argument: str) -> Mapping[str, Any]:
    """The argument is token ids, a branch's place or a finding's kind."""
    origin = shown.table_request if action == "fork" else shown.request
    if not (origin and origin.same_start(request)):
        raise ValueError(
            "Not applied: that belongs to the text from before the change of model or prompt."
        )
    scene, selection = shown.scene, shown.selection
    if selection and action == "fork":
        before = selection.step.prefixes[selection.row].output()
        return {"forced_token_ids": (*before, int(argument))}
    if action == "sample":
        return {"forced_token_ids": read_ids(argument)}
    if scene and action == "branch" and int(argument) < len(scene.branches):
        return {"forced_token_ids": list(scene.branches)[int(argument)]}
    if scene and action == "try":
        findings = scene.findings(shown.focus) or ()
        return next((finding.suggestion for finding in findings if finding.kind == argument), {})
    return {}


def read_ids(text: str) -> tuple[int, ...]:
    return tuple(map(int, filter(None, text.split(","))))

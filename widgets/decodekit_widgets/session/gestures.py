"""The gestures that take more than one call on the state: clicks in a view, typing, imports."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decodekit.analysis.attribute import Effects
from decodekit.analysis.futures.search import BUDGET
from decodekit.engines.reading import import_settings
from decodekit.models.base import ModelUnavailable
from decodekit.recorders.text.tokens import find_tokens
from decodekit_widgets.session import knobs
from decodekit_widgets.session.form import Draft
from decodekit_widgets.session.importing import imported
from decodekit_widgets.session.session import Session
from decodekit_widgets.session.shown import Shown, explain
from decodekit_widgets.state.keywords import read_keywords
from decodekit_widgets.state.state import BEAMS, FORK, State
from decodekit_widgets.views.futures import read_ids


def click(session: Session, action: str, argument: str) -> None:
    """The argument is token ids, typed words, a finding's kind, or a fork's or a part's place."""
    with session.lock:
        if action == "resume":
            session.resume()
        elif action == "words":
            session.change(lambda state: _forked_to(argument, state, session), mark=True)
        elif action == "pasted":
            paste(session, session.state.pasted)
        else:
            session.change(lambda s: _clicked(s, session.shown, action, argument), mark=True)


def paste(session: Session, text: str) -> None:
    session.change(lambda state: state.with_pasted(text, session.form.tab == BEAMS), "pasted")


def _forked_to(words: str, state: State, session: Session) -> State:
    """Put typed words at the selected step."""
    shown, model = session.shown, session.supplier.models.ready(state.source)
    if not (model and (selection := shown.selection)):
        raise ValueError("Forking to words needs the model and a text. Move a slider first.")
    _require_same_start(shown.table_state, state)
    before = selection.step.prefixes[selection.row]
    try:
        ids = find_tokens(model, before, words, may_lack_space=True)
    except ModelUnavailable as error:
        raise ValueError(str(error)) from None
    return _changed(state, shown, {FORK: (*before.output(), *ids)})


def _clicked(state: State, shown: Shown, action: str, argument: str) -> State:
    if action == "branch":
        forks = ((), *state.here.forks)
        return state.with_fork(forks[int(argument)]) if int(argument) < len(forks) else state
    _require_same_start(shown.table_state if action == "fork" else shown.state, state)
    if action == "more" and argument:
        return state.with_box_explored(read_ids(argument))
    if action == "more":
        return replace(state, budget=min(2 * state.budget, int(BUDGET.high)))
    changes = _changes(shown, action, argument)
    return _changed(state, shown, changes) if changes else state


def _require_same_start(origin: State | None, state: State) -> None:
    if not (origin and origin.same_start(state)):
        raise ValueError(
            "Not applied: that belongs to the text from before the change of model or prompt."
        )


def _changed(state: State, shown: Shown, changes: Mapping[str, Any]) -> State:
    return state.with_click(changes, shown.scene.trace.plan if shown.scene else None)


def _changes(shown: Shown, action: str, argument: str) -> Mapping[str, Any]:
    scene, selection = shown.scene, shown.selection
    if selection and action == "fork":
        return {FORK: (*selection.step.prefixes[selection.row].output(), int(argument))}
    if action == "sample":
        return {FORK: read_ids(argument)}
    if scene and action == "try":
        findings = scene.findings(shown.focus) or ()
        return next((finding.suggestion for finding in findings if finding.kind == argument), {})
    if scene and action == "drop" and isinstance(effects := scene.effects(shown.focus), Effects):
        return {"prompt": effects.prompts[int(argument)]}
    return {}


def type_into(session: Session, box: str, text: str) -> None:
    """Text for a number's box or "others". If it is refused, it stays there to be mended."""
    with session.lock:
        form = session.form
        try:
            if box == knobs.OTHERS:
                state = form.state.with_settings(read_keywords(text), knobs.others(form.settings))
            else:
                state = form.state.with_settings(knobs.typed(box, text))
        except Exception as error:  # a user's stage may refuse a number in any way
            problem = explain(error).replace(box, knobs.label_of(box), 1)
            session.form = form.with_draft(box, Draft(text, problem))
            session.refuse("")
        else:
            session.form = form.with_draft(box, None)
            # A setting that has a control leaves "others" for it.
            session.apply(state, mark=box == knobs.OTHERS)


def take_back(session: Session) -> None:
    """The Undo button. Text that was refused is the last thing done, so it goes first."""
    with session.lock:
        if session.form.drafts:
            session.form = replace(session.form, drafts={})
            session.refuse("")
        else:
            session.move(-1)


def keep_reply(session: Session) -> None:
    with session.lock:
        if not session.settled.is_set():
            session.refuse("The reply is not finished. Wait for it, or press Stop.")
        elif (reply := session.reply) is None:
            session.refuse("There is no reply to this prompt yet.")
        else:
            conversation = session.state.conversation.spelled(session.vocabulary).with_reply(reply)
            session.apply(replace(session.state, conversation=conversation, shows_pasted=False))


def choose_model(session: Session, name: str) -> None:
    """Choosing the same one again is a retry."""
    session.change(lambda state: state.with_model(session.form.source_named(name)), resume=True)


def import_from(session: Session, content: str | bytes, engine: str | None) -> bool:
    """False if the settings could not be read."""
    with session.lock:
        try:
            found = import_settings(content, engine)
            state, report = imported(session.state, found, session.vocabulary)
        except ValueError as error:
            session.rearrange(
                imported=explain(error).replace("with engine=", "under “written for”")
            )
            return False
        session.form = replace(session.form, imported=report)
        session.apply(state, mark=True)
        return True

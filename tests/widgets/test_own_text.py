"""A pasted output, words to fork to, and a log's triage view."""

from driving import Page, click, move, opened, text_of, words
from helpers import toy
from logs import LOOP, ask, day, said

import decodekit as dk
from decodekit_widgets import explore, show
from decodekit_widgets.state.saving import as_data

PASTED = " 4 5" * 20


def enter(explorer, text):
    click(explorer, act=f"words:{text}")
    return explorer.trace


def test_a_paste_opens_the_text_and_a_slider_leaves_it_one_click_away():
    explorer = opened()
    generated = explorer.trace.text
    trace = move(explorer, pasted=PASTED)
    assert (trace.text, trace.has_settings, trace.stages) == (PASTED, False, ())
    assert "comes 20 times" in text_of(explorer, "overview")
    assert f"dk.from_text(model, [1], {PASTED!r})" in explorer.code()
    explorer.set(temperature=0.5)
    assert explorer.wait(60)
    assert (explorer.trace.has_settings, explorer.controls["pasted"].value) == (True, PASTED)
    click(explorer, act="pasted")
    assert explorer.trace.text == PASTED
    while explorer.undo():
        assert explorer.wait(60)
    assert (explorer.trace.text, explorer.controls["pasted"].value) == (generated, "")


def test_a_cure_and_a_fork_run_to_the_pasted_texts_length():
    explorer = opened()
    move(explorer, pasted=PASTED)
    click(explorer, act="try:loop")
    assert (explorer.trace.settings.no_repeat_ngram_size, len(explorer.trace.steps)) == (4, 72)
    explorer.undo()
    assert explorer.wait(60)
    explorer.select(30)
    click(explorer, act="fork:7")
    assert explorer.trace.token_ids[:31] == [4, 5] * 15 + [7]


def test_a_pasted_text_is_saved_and_outlasts_the_beams_tab_and_a_new_prompt():
    explorer = opened()
    move(explorer, tab="Beams")
    assert move(explorer, pasted=PASTED).text == PASTED
    assert move(explorer, prompt=" 3").prompt_ids == [3]
    again = explore(toy(eos=None), state=as_data(explorer._session.state))
    assert again.wait(60)
    assert again.trace.text == explorer.trace.text == PASTED


def test_typed_words_fork_at_the_selected_step():
    explorer = opened()
    first = explorer.trace.token_ids
    explorer.select(10)
    assert enter(explorer, "7 8 9").token_ids[:13] == [*first[:10], 7, 8, 9]
    enter(explorer, "whale")
    assert "no token starts" in explorer.error


def act(triage, action):
    triage._board._handle_custom_msg({"act": action}, [])


def test_a_log_opens_on_its_commonest_fault_and_goes_from_kinds_to_one_reply():
    triage = show(dk.read_log([*day(100), "not a reply"]))
    kinds = words(triage._board.kinds)
    assert "loop 25 25.0% temperature=0: 50% of 50 replies" in kinds
    assert '"frequency_penalty": 1.0' in kinds
    assert "Line 101: it is not JSON" in kinds
    assert triage.explorer.wait(60)
    assert (triage.kind, triage.explorer.trace.text) == ("loop", LOOP)
    assert "comes 4 times" in text_of(triage.explorer, "overview")
    first = triage.explorer
    act(triage, "page:1")
    assert "7 to 12 of 25" in words(triage._board.replies)
    act(triage, "kind:truncated")
    assert (triage.index, first.closed, len(triage.widget.children)) == (1, True, 2)
    act(triage, "kind:empty_reply")
    assert (triage.explorer, len(triage.widget.children)) == (None, 1)
    assert "The reply is empty" in words(triage._board.status)
    act(triage, "kind:")
    assert triage.trace.text == "It is 5 miles away."


def test_work_on_one_reply_outlasts_a_look_at_another():
    records = [({"prompt": " 1"}, said(text)) for text in (" 4 5", " 6 7")]
    triage = show(dk.read_log(records, toy(eos=None)))
    worked_on = triage.explorer
    worked_on.set(temperature=0.5)
    triage.select(1)
    triage.select(0)
    assert (triage.explorer, worked_on.closed) == (worked_on, False)
    triage.close()
    assert worked_on.closed


def test_logged_text_stays_text():
    markup = '<img src=x onerror="alert(1)"> {{ 7 * 7 }} '
    reply = said(markup * 4) | {"model": markup}
    triage = show(dk.read_log([(ask(markup), reply), f"<script>{markup}"]))
    assert triage.explorer.wait(60)
    board = triage._board
    for html in (
        board.kinds,
        board.replies,
        board.status,
        triage.explorer._inspector.overview.html,
    ):
        assert not {"img", "script"} & {tag for tag, _ in Page(html).tags}
    assert markup.strip() in Page(board.replies).text
    assert "0 replies" in words(show(dk.read_log([]))._board.kinds)

"""Work outlives the kernel: as data in the cell's metadata, and as a call in the snapshot."""

import json

import pytest
from driving import chat, chatty, click, in_cell, move, opened, press, words
from helpers import toy
from mock_server import serving

from decodekit_widgets import explore
from decodekit_widgets.session import models


def metadata(explorer):
    """What the page would write into the cell, as the saved file gives it back."""
    entries = json.loads(explorer._inspector.board.saved_work)
    return json.loads(json.dumps({k: v for k, v in entries.items() if v}, sort_keys=True))


def worked_on(model):
    explorer = opened(model, chat("w4", "w5"))
    press(explorer, "keep_reply")
    move(explorer, prompt="w6", seed="12345678901234567", top_p_text="0.953")
    for token_id in (7, 8):
        click(explorer, act=f"fork:{token_id}")
    move(explorer, tab="Compare", changes_b="top_k=2")
    return explorer


def next_day(monkeypatch, saved, model=None, prompt=(1,)):
    in_cell(monkeypatch, "today", saved)
    return opened(model, prompt)


def offers(explorer):
    return words(explorer._offers.panel.html)


@pytest.mark.slow
def test_yesterdays_work_is_offered_and_comes_back_whole(monkeypatch):
    model = chatty()
    yesterday = worked_on(model)
    saved, state = metadata(yesterday), yesterday._session.state
    today = next_day(monkeypatch, saved, model, chat("w4", "w5"))
    assert "w6 4 turns, 2 forks" in offers(today)
    assert (today.trace.settings.seed, metadata(today)) == (1, saved)
    click(today, act=f"restore:{next(iter(saved))}")
    assert today.trace.token_ids == yesterday.trace.token_ids
    assert today.trace.settings == yesterday.trace.settings
    assert (today._session.state.branches, today._session.state.side_b) == (
        state.branches,
        state.side_b,
    )
    assert (offers(today), len(metadata(today))) == ("", 1)
    press(today, "undo")
    assert metadata(today) == saved


def test_work_stays_on_offer_through_later_runs_until_it_is_discarded(monkeypatch):
    in_cell(monkeypatch, "first")
    move(opened(), top_k=2)
    for run in ("second", "third"):  # the page has had no time to write the metadata
        in_cell(monkeypatch, run)
        explorer = opened()
    assert "top_k=2" in offers(explorer)
    click(explorer, act=f"discard:{next(iter(metadata(explorer)))}")
    assert (offers(explorer), metadata(explorer)) == ("", {})


def test_an_untouched_explorer_writes_nothing():
    assert metadata(opened()) == {}


@pytest.mark.slow
def test_the_snapshots_call_reopens_the_same_page():
    model = chatty()
    first = worked_on(model)
    call = first._reopening_call()
    assert "explore(" in words(first._snapshots._bundle()["text/html"])
    names = {"model": model, "explore": explore}
    again = eval(call[call.rindex("explore(") :], names)
    assert again.wait(60)
    assert again._session.state == first._session.state
    assert again.trace.token_ids == first.trace.token_ids


def tampered(**parts):
    explorer = opened()
    move(explorer, top_k=2)
    (entry,) = metadata(explorer).values()
    state = json.loads(entry["state"])
    parts = {k: state[k] | v if isinstance(v, dict) else v for k, v in parts.items()}
    return {"tag": entry | {"state": json.dumps(state | parts)}}


def test_a_notebook_makes_the_kernel_load_and_contact_nothing_unasked(monkeypatch):
    loaded = []
    monkeypatch.setattr(models, "load", lambda name, **_: loaded.append(name) or toy())
    with serving() as server:
        saved = tampered(model=server.url, view="Compare", side_b={"model": "some/model"})
        explorer = next_day(monkeypatch, saved)
        assert f"Restore, and connect to {server.url} and load some/model" in offers(explorer)
        click(explorer, act="restore:tag")
        assert (explorer.trace.settings.top_k, loaded, server.seen) == (2, [], [])
        press(explorer, "undo")
        click(explorer, act="restore_all:tag")
        assert loaded == [server.url, "some/model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"settings": {"given": {"top_p": 7}}},
        {"settings": {"given": {"<b>": 1}}},
        {"turns": [{"content": "no role"}]},
        {"turns": "<script>"},
        {"model": "http://me:key@127.0.0.1:1"},
        {"budget": 10**12},
        {"branches": {"place": {"forks": [[-1]], "chosen": [], "boxes": []}}},
        {"later": "a part from another version"},
    ],
    ids=str,
)
def test_damaged_work_is_reported_as_text_and_stays_in_the_notebook(parts, monkeypatch):
    saved = tampered(**parts)
    explorer = next_day(monkeypatch, saved)
    assert "cannot be read" in offers(explorer)
    assert "<b>" not in explorer._offers.panel.html
    assert (explorer.error, metadata(explorer)) == (None, saved)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["text", [1], {"tag": 1}, {'"><b>': {}}, {"tag": {"state": "["}}])
def test_metadata_of_any_shape_lets_the_explorer_open(saved, monkeypatch):
    assert next_day(monkeypatch, saved).error is None

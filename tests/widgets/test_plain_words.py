"""The page explains itself: text reads as text, and nothing is named in Python or by id."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from driving import Page, click, move, opened, text_of, words
from helpers import DATA, DISTILGPT2, constant, toy

import decodekit as dk
from decodekit.config.options import OPTIONS
from decodekit_widgets import display, show
from decodekit_widgets.views.find import matching_tokens
from decodekit_widgets.views.labels import changes_in_words, in_words

VOCABULARY = toy(4, tokens=["a", " b", "\n", "c"]).vocabulary


def texts(page):
    """Each pane of running text, as it would be copied."""
    panes = re.findall(r'<div class="dk-text" .*?</div>', page._inspector.overview.html, re.S)
    return [Page(pane).text for pane in panes]


def test_the_text_is_the_models_own_with_its_spaces_and_line_breaks():
    model = toy(5, None, tokens=["<b>", " b", "\n", "·", "\t&"])
    trace = dk.generate(model, " b", forced_token_ids=[0, 1, 2, 2, 3, 4], max_new_tokens=6)
    page = show(trace)
    assert texts(page) == [" b<b> b\n\n·\t&"]
    for part in ("less likely", "↵ new line", "· space"):
        assert part in text_of(page, "overview")


@pytest.mark.slow
def test_after_a_late_fork_before_starts_near_the_change_and_try_says_words():
    explorer = opened(constant([9.0, 0.0], tokens=[" la", " di"]), " di", max_new_tokens=500)
    click(explorer, pick="480:0:0")
    click(explorer, act="fork:1")
    assert texts(explorer)[1] == "…" + " la" * 25
    (button,) = re.findall(
        r'data-act="try:loop".*?>(.*?)</button>', explorer._inspector.overview.html
    )
    assert re.fullmatch(r"Try .* and a fork on “·la” at step \d", button)
    assert "_" not in button


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("but no_repeat_ngram_size=2 ruled it out", "but no-repeat n-gram 2 ruled it out"),
        ("top_p=0.9 and min_p have no effect.", "top-p 0.9 and min-p have no effect."),
        ("as do_sample=False.", "as search: greedy."),
        ("“top_k=1” comes 3 times", "“top_k=1” comes 3 times"),
    ],
)
def test_a_finding_names_the_control_and_leaves_the_models_text_alone(message, expected):
    assert in_words(message) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"do_sample": True, "top_k": 0}, "search: sample and top-k 0"),
        ({"prompt": [0, 1]}, "the prompt “a b”"),
        ({"bad_words_ids": [[0, 3], [1]]}, "banned words “ac” and “·b”"),
        ({"logit_bias": {2: -100.0}}, "a bias on “↵”"),
        ({"stop_strings": ["\n"]}, "stopping at “↵”"),
    ],
)
def test_a_suggestion_is_put_in_words(changes, expected):
    assert changes_in_words(changes, VOCABULARY) == expected


def test_switching_any_setting_off_can_be_put_in_words():
    for name, option in OPTIONS.items():
        assert "_" not in changes_in_words({name: option.default}, VOCABULARY)


def test_beams_are_counted_from_one():
    explorer = opened(num_beams=2)
    assert text_of(explorer, "detail").startswith("Step 0 beam 1 ")


def test_compare_shows_the_text_that_b_writes():
    model = toy(eos=None)
    explorer = opened(model)
    for changes in ({"temperature": 3}, {"seed": 7}):
        move(explorer, tab="Compare", changes_b=", ".join(f"{k}={v}" for k, v in changes.items()))
        own = explorer.trace.rerun(**changes).text
        assert texts(explorer) == [f" 1{explorer.trace.text}", f" 1{own}"]
        assert own != explorer.trace.text
    assert "seed 1 → 7" in text_of(explorer, "overview")
    assert "running" not in text_of(explorer, "status")


def test_a_finished_comparison_is_not_running_and_says_that_b_was_not_run():
    page = show(dk.compare(dk.generate(toy(eos=None), [1], seed=0), {"top_k": 1}))
    assert "hit the length limit" in text_of(page, "status")
    assert "B was not run" in text_of(page, "overview")


def test_a_logged_reply_shows_no_count_or_id_that_was_made_up():
    reply = json.loads((DATA / "replies/chat.json").read_text("utf-8"))
    html = show(dk.from_response(reply))._inspector.detail.html
    assert "all others" in words(html)
    assert not re.search(r"262,?\d{3}", html)


def test_find_lists_a_word_that_is_one_token_without_calling_it_split(real):
    vocabulary = real(DISTILGPT2).vocabulary
    assert matching_tokens(vocabulary, "whale") == (vocabulary.encode(" whale"), [])
    assert "is spelled" in matching_tokens(vocabulary, "narwhal").remarks[0]


def test_the_display_carries_the_metadata_with_which_colab_loads_the_widget(monkeypatch):
    shown, output = [], SimpleNamespace(enable_custom_widget_manager=lambda: None)
    manager = SimpleNamespace(_installed_url="manager.js")
    colab = {"google.colab": SimpleNamespace(output=output), "google.colab.output": output}
    for name, module in (colab | {"google.colab.output._widgets": manager}).items():
        monkeypatch.setitem(sys.modules, name, module)
    output._widgets = manager
    monkeypatch.setattr(display, "display", lambda data, metadata, raw: shown.append(metadata))
    opened()._ipython_display_()
    wanted = {"colab": {"custom_widget_manager": {"url": "manager.js"}}}
    assert shown == [{"application/vnd.jupyter.widget-view+json": wanted}]

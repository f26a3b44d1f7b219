"""The explorer tries its findings' cures while idle, and leaves out parts of the prompt."""

import pytest
from driving import Page, chat, chatty, click, move, opened, rows, text_of, words
from helpers import toy

import decodekit as dk
from decodekit_widgets import explore, show
from decodekit_widgets.session import ahead

GREEDY = {"do_sample": False, "max_new_tokens": 24}


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(ahead, "_PAUSE", 0)


def rested(explorer):
    assert explorer.wait(60) and explorer._session.worker.join(120)
    return explorer


def looping():
    def logits(ids):
        scores = toy(30, scale=0.5).fn(ids)
        scores[3 + (ids[-1] - 2) % 3] = 8.0
        return scores

    return dk.FunctionModel(logits, 30, tokens=[f" <i>{i}" for i in range(30)])


def cures(explorer):
    return [cure["title"] for cure in Page(explorer._inspector.overview.html).having("dk-cure")]


@pytest.mark.parametrize("start", ["run", "text"])
def test_the_text_beside_try_is_the_one_that_it_leads_to(start):
    model = looping()
    trace = dk.generate(model, [3], **GREEDY)
    if start == "text":
        trace = dk.from_text(model, [3], trace.text, ended=False)
    explorer = rested(explore(trace))
    assert "✓ Tried: that cures it" in text_of(explorer, "overview")
    assert "<i>4" not in explorer._inspector.overview.html
    promised = cures(explorer)[0]
    click(explorer, act="try:loop")
    assert explorer.trace.text == promised != trace.text


def test_nothing_is_tried_or_said_to_be_without_looking_ahead():
    model = looping()
    explorer = rested(explore(model, [3], look_ahead=False, **GREEDY))
    assert "Try" in text_of(explorer, "overview") and "Tried" not in text_of(explorer, "overview")
    assert model.forward_calls == 24
    explorer.look_ahead = True
    assert cures(rested(explorer))


def test_each_sample_is_tried_when_it_is_picked():
    explorer = rested(explore(looping(), [3], num_return_sequences=2, seed=0, max_new_tokens=24))
    click(explorer, pick=f"0:1:{explorer.trace.sequences[1].token_ids[0]}")
    promised = cures(rested(explorer))[0]
    click(explorer, act="try:loop")
    assert explorer.trace.sequences[1].text == promised


TURNS = chat("w3 w4", "w5 w6", "w7", "w8 w9")


def shaded(**options):
    explorer = explore(chatty(), TURNS, do_sample=False, max_new_tokens=5, **options)
    move(explorer, shade="by_message")
    return rested(explorer)


@pytest.mark.parametrize("options", [{}, {"look_ahead": False}, {"threads": False}], ids=str)
def test_the_prompts_parts_have_the_librarys_figures_for_the_selected_token(options):
    explorer = shaded(**options)
    trace, total = explorer.trace, dk.attribute(explorer.trace).effect
    for step in (0, 3):
        click(explorer, pick=f"{step}:0:{trace.token_ids[step]}")
        table = dk.attribute(trace, step)
        expected = [
            [f"{role} {text}", f"{lost:.2f}", f"{all_lost:.2f}", "Drop"]
            for role, text, lost, all_lost in zip(
                table.role, table.text, table.effect, total, strict=True
            )
        ]
        shown = rows(explorer._inspector.effects.html.replace("−", "-"))
        assert shown == expected
    move(explorer, shade="rank")
    assert explorer._inspector.effects.html == ""


def test_a_part_is_dropped_and_comes_back_with_undo():
    explorer = shaded()
    click(explorer, act="drop:0")
    assert list(rested(explorer).trace.prompt.given) == TURNS[1:]
    assert len(rows(explorer._inspector.effects.html)) == 3
    explorer.undo()
    assert list(rested(explorer).trace.prompt.given) == TURNS


def test_a_model_that_fails_is_reported_beside_the_text():
    def logits(ids):
        if len(ids) < 3:
            raise RuntimeError("too short")
        return toy().fn(ids)

    model = dk.FunctionModel(logits, 12, tokens=[f"w{i}. " for i in range(12)])
    explorer = opened(model, "w1. w2. w3. ")
    move(explorer, shade="by_sentence")
    assert "too short" in words(rested(explorer)._inspector.effects.html)
    assert explorer.trace.text and explorer.error is None


def test_a_viewer_offers_no_experiment():
    options = show(dk.generate(toy(), [1], max_new_tokens=3)).controls["shade"].options
    assert [name for _, name in options] == ["raw_prob", "prob", "entropy", "rank"]

"""A user's stage in the explorer, and the view of drafts."""

import json
import sys
from dataclasses import replace

import pytest
from driving import Page, move, opened, text_of
from helpers import toy

import decodekit as dk
from decodekit.results.drafts import DraftRound
from decodekit_widgets import explore, show
from decodekit_widgets.state.saving import as_data


class Lift:
    ranges = {"by": (0, 40, 0.5)}  # noqa: RUF012

    def __init__(self, by=0.0, token=5):
        self.by, self.token, self.calls = by, token, 0

    def __call__(self, scores):
        self.calls += 1
        if self.by == 39.25:
            return scores[:, 99]
        return scores + self.by * (scores.new_tensor(range(12)) == self.token)


def test_each_number_of_the_constructor_has_a_slider_a_band_and_an_undo():
    stage = Lift()
    explorer = opened(stages=[stage])
    first, slider = explorer.trace.text, explorer.controls["Lift.by"]
    assert (slider.min, slider.max, slider.step) == (0, 40, 0.5)
    assert (explorer.controls["Lift.token"].step, "Lift.calls" in explorer.controls) == (1, False)
    assert move(explorer, **{"Lift.by": 30}).token_ids == [5] * 12
    assert move(explorer, **{"Lift.token_text": "7"}).token_ids == [7] * 12
    assert explorer.wait(60, bands=True)
    assert explorer.bands["Lift.by"][0] < 30 < explorer.bands["Lift.by"][1]
    assert "stages=[Lift(by=30.0, token=7)]" in explorer.code()
    assert "stages=[Lift(by=30.0, token=7)]" in explorer._reopening_call()
    saved = json.loads(json.dumps(as_data(explorer._session.state)))
    assert explorer.undo() and explorer.undo() and explorer.wait(60)
    assert (explorer.trace.text, slider.value, stage.by, stage.calls) == (first, 0, 0, 0)
    assert (explorer.look_ahead, explorer.controls["look_ahead"].disabled) == (False, True)
    restored = explore(toy(eos=None), [1], stages=[Lift()], state=saved)
    assert restored.wait(60)
    assert restored.trace.token_ids == [7] * 12
    explorer.set(stages=None)
    assert "Lift.by" not in explorer.controls
    for each in (explorer, restored):
        each.close()


def test_a_stage_that_removes_tokens_has_a_cut_chart():
    def halve(scores):
        return scores.masked_fill(scores <= scores.median(-1, True).values, -float("inf"))

    explorer = opened(stages=[halve], top_k=0, top_p=1)
    assert "halve 12 → 6" in text_of(explorer, "detail")
    explorer.close()


def test_side_b_can_change_a_number():
    explorer = opened(stages=[Lift()])
    move(explorer, tab="Compare", changes_b='Lift.by=30, stop_strings=[", a.b=1"]')
    b = explorer._shown.scene.comparison.b
    assert (b.token_ids, b.settings.stop_strings) == ([5] * 12, (", a.b=1",))
    explorer.close()


def test_an_exception_shows_the_users_line_and_the_last_text_stays():
    explorer = opened(stages=[Lift()])
    first = explorer.trace.text
    assert move(explorer, **{"Lift.by_text": "39.25"}).text == first
    assert "IndexError" in explorer.error
    assert "return scores[:, 99]" in explorer.error
    assert move(explorer, **{"Lift.by": 30}).token_ids == [5] * 12
    explorer.close()


def test_a_class_that_is_defined_again_acts_from_the_next_change(monkeypatch):
    explorer = opened(stages=[Lift(30.0)])

    class Again:
        def __init__(self, by=0.0, token=5, shift=1):
            self.by, self.token, self.shift = by, token, shift

        def __call__(self, scores):
            return scores + self.by * (scores.new_tensor(range(12)) == self.token + self.shift)

    Again.__qualname__ = Again.__name__ = "Lift"
    monkeypatch.setattr(sys.modules[__name__], "Lift", Again)
    assert move(explorer, temperature=0.9).token_ids == [6] * 12
    assert move(explorer, **{"Lift.shift": 2}).token_ids == [7] * 12
    explorer.close()


def test_a_new_constructor_that_cannot_be_called_asks_for_a_new_object(monkeypatch):
    def define(source):
        names = {"__name__": __name__}
        exec(
            f"class Own:\n def __call__(self, scores): return scores\n def __init__{source}", names
        )
        monkeypatch.setattr(sys.modules[__name__], "Own", names["Own"], raising=False)
        return names["Own"]

    explorer = opened(stages=[define("(self, ids): self.k = 0")([1])])
    new = define("(self, ids): self.k = 5")
    move(explorer, temperature=0.9)
    assert "Pass a new one" in explorer.error
    explorer.set(stages=[new([1])])
    assert explorer.wait(60)
    assert (explorer.error, explorer.trace.settings.own_numbers) == (None, {"Own.k": 5})
    explorer.close()


def test_a_faulty_stage_is_pointed_out_and_a_bad_range_is_refused():
    class InPlace:
        def __call__(self, scores):
            return scores.mul_(2)

    explorer = opened(stages=[InPlace()])
    assert "writes to its input" in text_of(explorer, "overview")
    explorer.close()
    stage = Lift()
    stage.ranges = {"by": (3, 1)}
    with pytest.raises(ValueError, match="range of Lift"):
        opened(stages=[stage])


def test_the_rounds_show_with_rejected_tokens_struck_out():
    model = toy(eos=None, tokens=[f"<t{i}>" for i in range(12)])
    trace = dk.generate(model, [1], forced_token_ids=[4, 5, 6], max_new_tokens=3)
    rounds = (
        DraftRound(0, (4, 9, 8), 1, (0.5, 0.1, 0.2), (0.6, 0.7, 0.8)),
        DraftRound(2, (), 0, (), ()),
    )
    viewer = show(replace(trace, draft_rounds=rounds))
    html = viewer._inspector.overview.html
    assert "1.50 tokens a pass" in Page(html).text
    assert "1 of 3 drafted tokens were accepted (33.3%)" in Page(html).text
    assert '<del title="target 10.0%, draft 70.0%">&lt;t9&gt;</del>' in html
    assert "<b>&lt;t5&gt;</b></span>" in html
    viewer.close()

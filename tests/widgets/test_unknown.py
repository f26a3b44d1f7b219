"""Steps that kept only their top logits: each figure is the true one, or is marked unknown."""

import re

import pytest
from driving import Page, exported_html, long_tailed, move, opened, rows, text_of, words

import decodekit as dk
from decodekit_widgets import export_html, show
from decodekit_widgets.views import page
from decodekit_widgets.views.scene import Focus, scene_of

RUNS = [
    {},
    {"top_k": 5},
    {"top_k": 200, "temperature": 1.5},
    {"top_p": 0.95, "min_p": 0.001, "repetition_penalty": 1.2},
    {"typical_p": 0.5, "num_return_sequences": 2},
    {"do_sample": False},
    {"num_beams": 3},
]
FIND = "#7, #8, #2999"


def table(trace, step):
    scene, focus = scene_of(trace), Focus(step, find=FIND)
    html = page.detail(scene, focus, scene.locate(focus))
    # By id, because a compact file holds the text of only some tokens.
    ids = [*re.findall(r'title="id (\d+)"', html), "others", "left"]
    return {i: [row[0], *row[2:-1]] for i, row in zip(ids, rows(html), strict=True)}


def invents_nothing(html):
    markup = re.sub("<(style|script).*?</(style|script)>", "", str(html), flags=re.S)
    return not re.search(r"\b(nan|None|inf)\b", markup.replace("None:", "").replace("None be", ""))


@pytest.mark.slow
@pytest.mark.parametrize("settings", RUNS, ids=str)
@pytest.mark.parametrize("saved", [False, True])
def test_a_partial_table_agrees_with_the_full_one_or_shows_a_question_mark(
    settings, saved, tmp_path
):
    full = dk.generate(long_tailed(), [1], seed=0, max_new_tokens=3, **settings)
    full.save(tmp_path / "run", compact=True)
    part = dk.Trace.load(tmp_path / "run") if saved else full.rerun(max_trace_bytes=0)
    whole, partial = table(full, 1), table(part, 1)
    shared = whole.keys() & partial.keys()
    assert len(shared) > 8
    for token in shared - {"others"}:
        for known, shown in zip(whole[token], partial[token], strict=True):
            assert shown in (known, "?"), token
    assert "?" in str(partial)
    assert invents_nothing(exported_html(export_html(part, tmp_path / "run.html")))


def test_every_view_of_the_explorer_takes_partial_steps():
    explorer = opened(long_tailed(), top_k=0, top_p=1.0, max_new_tokens=4, max_trace_bytes=0)
    changes = [
        {"find": FIND, "draws": True, "shade": "rank"},
        {"top_p": 0.9, "shade": "entropy"},
        {"tab": "Compare", "changes_b": "top_p=0.8, temperature=2"},
        {"tab": "Beams", "follow": " 7 8"},
    ]
    for change in changes:
        move(explorer, **change)
        panels = [getattr(explorer._inspector, p).html for p in ("status", "overview", "detail")]
        assert "4 partial steps" in words(panels[0])
        assert all(map(invents_nothing, panels))
    explorer.controls["tab"].value = "Sampling"
    move(explorer)
    assert "nothing can be drawn" in text_of(explorer, "detail")


def test_a_replay_that_the_top_logits_cannot_decide_names_no_chosen_token():
    trace = dk.generate(long_tailed(), [1], top_k=3, seed=0, max_new_tokens=2, max_trace_bytes=0)
    scene = scene_of(trace)
    html = page.detail(scene, Focus(), scene.locate(Focus(), trace.rerun(top_k=0, top_p=0.99).plan))
    assert not Page(html).having("dk-chosen")
    assert invents_nothing(html)


def test_a_comparison_whose_picks_are_unknown_does_not_claim_that_they_agree(tmp_path):
    trace = dk.generate(long_tailed(), [1], top_k=3, seed=0, max_new_tokens=4, max_trace_bytes=0)
    comparison = dk.compare(trace, {"top_k": 0, "temperature": 5})
    assert comparison.unknown_from == 0
    viewer = show(comparison)
    assert "From there on it is unknown" in text_of(viewer, "overview")
    assert not Page(viewer._inspector.overview.html).having("dk-flip")
    assert invents_nothing(exported_html(export_html(comparison, tmp_path / "run.html")))

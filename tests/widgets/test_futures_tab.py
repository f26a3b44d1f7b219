"""The Futures tab, and trees and pivots in the viewer and the export."""

import re

import pytest
from driving import Gated, click, exported_html, exported_views, move, opened, send, text_of, words
from helpers import toy, tree

import decodekit as dk
from decodekit_widgets import export_html, show

FORK = {(): {1: 1.0}, (1,): {2: 0.3, 3: 0.7}, (1, 2): {1: 0.5, 3: 0.5}, (1, 3): {1: 1.0}}
PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


def widths(viewer):
    """The key of each box -> its width in percent."""
    found = re.findall(
        r'width:([\d.]+)%;[^"]*" data-act="zoom:([\d,]+)"', viewer._inspector.overview.html
    )
    return {key: round(float(width)) for width, key in found}


def futures_tab(model, **settings):
    explorer = opened(model, **settings)
    move(explorer, tab="Futures")
    return explorer


def test_widths_follow_the_sliders_and_a_click_zooms_and_opens_the_table():
    explorer = futures_tab(tree(FORK, 4, eos=0), **PLAIN)
    assert widths(explorer) == {"1": 100, "1,3,1,0": 70, "1,2": 30, "1,2,1,0": 15, "1,2,3,0": 15}
    assert "70.0% 1 3 1" in text_of(explorer, "overview")
    click(explorer, "overview", act="zoom:1,2")
    assert widths(explorer) == {"1,2,1,0": 50, "1,2,3,0": 50}
    assert text_of(explorer, "detail").startswith("Step 1")
    move(explorer, top_p=0.6)  # which prunes the box on show
    assert widths(explorer) == {"1,3,1,0": 100}


def test_a_box_goes_to_sampling_as_a_fork_and_the_tabs_keep_their_own_results():
    model = tree(FORK, 4, eos=0)
    explorer = opened(model, **PLAIN)
    text = explorer.trace.text
    move(explorer, tab="Futures")
    assert move(explorer, tab="Sampling").text == text
    move(explorer, tab="Futures")
    click(explorer, "overview", act="sample:1,2,3")
    assert (explorer.controls["tab"].value, explorer.trace.text) == ("Sampling", " 1 2 3")


def test_a_slider_reshapes_the_known_tree_before_the_model_is_asked_and_stop_keeps_it():
    gate = Gated()
    explorer = futures_tab(gate.model, top_k=2, top_p=1.0, max_new_tokens=3)
    before = widths(explorer)
    gate.open.clear()
    explorer.set(top_k=4)
    assert gate.waiting.wait(60)
    reshaped = widths(explorer)
    assert set(before) < set(reshaped)
    explorer.stop()
    gate.open.set()
    assert widths(explorer) == reshaped
    assert "stopped" in text_of(explorer, "status")
    click(explorer, "status", act="resume")
    fresh = futures_tab(Gated().model, top_k=4, top_p=1.0, max_new_tokens=3)
    assert widths(explorer) == widths(fresh) != reshaped


def test_explore_more_doubles_the_budget():
    explorer = futures_tab(toy(eos=None))
    assert "200 beginnings explored" in text_of(explorer, "status")
    click(explorer, "overview", act="more")
    assert "400 beginnings explored" in text_of(explorer, "status")


def test_a_tree_is_shown_and_exported_with_its_text_as_text(tmp_path):
    model = dk.FunctionModel(lambda ids: [0.0, 0.5, 0.0], 3, 2, tokens=["<b>", '"x', "<eos>"])
    found = dk.futures(model, [0], max_new_tokens=2)
    viewer = show(found)
    send(viewer, "overview", act="zoom:1")
    assert set(widths(viewer)) == {"1,0", "1,1", "1,2"}
    path = export_html(found, tmp_path / "tree.html")
    assert "<code><b>" not in exported_html(path)
    assert "Step 1" in words(exported_views(path)["zoom:1,0"]["details"][""])


def test_pivots_shade_the_ribbon():
    trace = dk.generate(tree(FORK, 4, eos=0), [1], seed=0)
    table = dk.pivots(trace, lambda text: "2" in text, progress=False)
    html = show(trace, pivots=table)._inspector.overview.html
    shades = [float(alpha) for alpha in re.findall(r"rgba\(240,150,20,([\d.]+)\)", html)]
    assert shades == [round(0.55 * abs(change), 2) for change in table.change]
    assert shades[1] > 0
    with pytest.raises(ValueError, match="pivots on this trace"):
        show(dk.generate(toy(), [1], seed=0), pivots=table)


def test_a_box_of_many_tokens_is_zoomed_and_sent_whole():
    run = (1, 2, 3, 1, 2, 3)
    branches = {run[:n]: {run[n]: 1.0} for n in range(6)} | {run: {1: 0.5, 2: 0.5}}
    explorer = futures_tab(tree(branches, 4, eos=0), **PLAIN)
    (key,) = (key for key, width in widths(explorer).items() if width == 100)
    click(explorer, "overview", act=f"zoom:{key}")
    (action,) = re.findall(r'data-act="(sample:.*?)"', explorer._inspector.overview.html)
    click(explorer, "overview", act=action)
    assert explorer.trace.settings.forced_token_ids == run


def test_an_output_that_the_length_limit_cut_is_marked():
    model = tree({(): {1: 0.75, 0: 0.25}, (1,): {2: 1.0}}, 3, eos=0)
    explorer = futures_tab(model, **PLAIN, max_new_tokens=2)
    assert "75.0% cut off 1 2 25.0% (no text)" in text_of(explorer, "overview")
    kinds = re.findall(r'<button class="dk-tile \S+ (\S+)"', explorer._inspector.overview.html)
    assert kinds == ["dk-cut-off", "dk-finished"]


def test_an_unexplored_box_can_be_explored():
    explorer = futures_tab(toy(eos=None), max_new_tokens=6)
    tree = explorer._shown.scene.tree
    node = next(n for n in tree.nodes[::-1] if n.branch.prefix.position == 3)
    key = ",".join(map(str, node.branch.prefix.output()))
    click(explorer, "overview", act=f"zoom:{key}")
    assert "Explore this box" in text_of(explorer, "overview")
    click(explorer, "overview", act=f"more:{key}")
    assert "Explore this box" not in text_of(explorer, "overview")
    found = explorer._shown.scene.tree
    inside = [r for r in found.rows if r.branch.prefix.output()[:3] == node.branch.prefix.output()]
    assert sum(row.prob for row in inside) == pytest.approx(node.prob)
    exact = dk.futures(toy(eos=None), [1], found.proven + 1, 9999, settings=explorer.trace.settings)
    assert [row.branch.prefix for row in found.rows[: found.proven]] == [
        row.branch.prefix for row in exact.rows[: found.proven]
    ]


def test_the_code_of_the_futures_tab_gives_its_tree():
    model = toy(eos=None)
    explorer = futures_tab(model, max_new_tokens=4)
    code, names = explorer.code(), {"dk": dk, "model": model}
    exec(code[code.index("tree = dk.futures(") :], names)
    assert names["tree"].to_frame().equals(explorer._shown.scene.tree.to_frame())

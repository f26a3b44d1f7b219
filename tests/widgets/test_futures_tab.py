"""The Futures tab, and trees and pivots in the viewer and the export."""

import re

import pytest
from driving import Gated, click, move, opened, send, text_of, words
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
    assert widths(explorer) == {"1": 100, "1,3": 70, "1,2": 30, "1,2,1": 15, "1,2,3": 15}
    assert "70.0% 1 3 1" in text_of(explorer, "overview")
    click(explorer, "overview", act="zoom:1,2")
    assert widths(explorer) == {"1,2,1": 50, "1,2,3": 50}
    assert text_of(explorer, "detail").startswith("Step 1")
    move(explorer, top_p=0.6)  # which prunes the box on show
    assert widths(explorer) == {"1,3": 100}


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
    assert "200 prefixes explored" in text_of(explorer, "status")
    click(explorer, "overview", act="more")
    assert "400 prefixes explored" in text_of(explorer, "status")


def test_a_tree_is_shown_and_exported_with_its_text_as_text(tmp_path):
    model = dk.FunctionModel(lambda ids: [0.0, 0.5, 0.0], 3, 2, tokens=["<b>", '"x', "<eos>"])
    found = dk.futures(model, [0], max_new_tokens=2)
    viewer = show(found)
    send(viewer, "overview", act="zoom:1")
    assert set(widths(viewer)) == {"1,0", "1,1", "1,2"}
    page = export_html(found, tmp_path / "tree.html").read_text()
    assert "<code><b>" not in page
    assert "Step 1" in words(
        page.partition('<template id="zoom:1,0">')[2].partition("</template>")[0]
    )


def test_pivots_shade_the_ribbon():
    trace = dk.generate(tree(FORK, 4, eos=0), [1], seed=0)
    table = dk.pivots(trace, lambda text: "2" in text, progress=False)
    html = show(trace, pivots=table)._inspector.overview.html
    shades = [float(alpha) for alpha in re.findall(r"rgba\(240,150,20,([\d.]+)\)", html)]
    assert shades == [round(0.62 * abs(change), 2) for change in table.change]
    assert shades[1] > 0
    with pytest.raises(ValueError, match="pivots on this trace"):
        show(dk.generate(toy(), [1], seed=0), pivots=table)

"""Share, and `export_html` of an explorer."""

import re
from dataclasses import replace

import pytest
from driving import Gated, exported_views, move, opened, words
from helpers import toy
from mock_server import serving, tokenizer

import decodekit as dk
from decodekit_widgets import explore, export_html
from decodekit_widgets.session.sharing import typed_sliders


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def shared(explorer, sliders=None):
    if sliders is not None:
        explorer.controls["share_sliders"].value = sliders
    explorer.controls["share"].click()
    assert explorer._share.worker.join(60)
    return words(explorer._share.report.html)


def opening(path):
    return re.search(r'"pick": "(.*?)", "view": "(.*?)"', path.read_text("utf-8")).groups()


@pytest.mark.parametrize("threads", [True, False])
def test_the_page_opens_on_the_text_the_fork_and_the_step_on_show(threads, folder):
    explorer = opened(forced_token_ids=[4], max_new_tokens=4, threads=threads)
    explorer.select(2)
    assert shared(explorer, "top-k").startswith("Wrote lesson.html (0.1 MB).")
    pick, key = opening(folder / "lesson.html")
    picks = re.findall(
        r'chip[^>]*pick="(.*?)"', exported_views(folder / "lesson.html")[key]["overview"]
    )
    assert [int(p.split(":")[2]) for p in picks] == explorer.trace.token_ids
    assert pick == picks[2]
    explorer.close()


def test_the_sliders_follow_what_is_on_show_until_others_are_typed():
    explorer = opened()
    box = explorer.controls["share_sliders"]
    assert box.value == "temperature, top_k, top_p"
    explorer.set(repetition_penalty=1.2)
    assert explorer.wait(60)
    assert box.value == "temperature, top_k, repetition_penalty"
    explorer.set(do_sample=False)
    assert explorer.wait(60)
    assert box.value == "repetition_penalty, no_repeat_ngram_size"
    for tab, names in (("Beams", "num_beams, length_penalty"), ("Futures", ""), ("Compare", "")):
        move(explorer, tab=tab)
        assert box.value == names
    box.value = "seed"
    move(explorer, tab="Beams")
    assert box.value == "seed"
    explorer.close()


def test_a_server_and_a_pasted_text_get_no_slider_unasked():
    with serving() as server:
        explorer = opened(dk.connect(server.url, tokenizer=tokenizer()), "w5 w6")
        assert explorer.controls["share_sliders"].value == ""
        explorer.close()
    explorer = explore(dk.from_text(toy(tokens=list("abcdefghijkl")), "bc", "def"))
    assert explorer.wait(60)
    assert explorer.controls["share_sliders"].value == ""
    assert shared(explorer).startswith("Wrote")
    explorer.close()


def test_a_file_that_exists_takes_a_second_press_and_a_refusal_is_shown(folder):
    (file := folder / "lesson.html").write_text("mine")
    explorer = opened(max_new_tokens=2)
    assert "Did you mean 'temperature'" in shared(explorer, "temprature")
    assert shared(explorer, "seed") == "lesson.html exists. Press again to replace it."
    assert file.read_text() == "mine"
    assert shared(explorer).startswith("Wrote")
    assert "exists" in shared(explorer)
    explorer.controls["share_file"].value = "nowhere/page.html"
    assert "there is no folder" in shared(explorer)
    explorer.close()


def test_the_boxes_take_the_sliders_labels_and_any_name_becomes_that_of_a_page(folder):
    (folder / "work.ipynb").write_text("mine")
    explorer = opened(max_new_tokens=1)
    explorer.controls["share_file"].value = "work.ipynb"
    assert "Type names only" in shared(explorer, "temperature=0.5,1")
    assert shared(explorer, "None").startswith("Wrote work.ipynb.html")
    assert (folder / "work.ipynb").read_text() == "mine"
    typed = typed_sliders("Repetition  penalty, top-k, seed Recency.alpha,")
    assert typed == ["repetition_penalty", "top_k", "seed", "Recency.alpha"]
    explorer.close()


@pytest.mark.parametrize("how", ["button", "close"])
def test_it_can_be_stopped_and_then_writes_nothing(how, folder):
    gated = Gated()
    explorer = opened(gated.model, look_ahead=False)
    gated.open.clear()
    explorer.controls["share_sliders"].value = "seed"
    explorer.controls["share"].click()
    assert gated.waiting.wait(60)
    assert explorer.controls["share"].description == "Stop sharing"
    explorer.controls["share"].click() if how == "button" else explorer.close()
    gated.open.set()
    assert explorer._share.worker.join(60)
    assert list(folder.iterdir()) == []
    explorer.close()


def test_export_html_takes_an_explorer_on_any_tab(folder):
    explorer, path = opened(max_new_tokens=1, do_sample=False), folder / "page.html"
    assert len(exported_views(export_html(explorer, path))) == 9 * 6
    assert len(exported_views(export_html(explorer, path, sliders=[]))) == 1
    explorer.set(do_sample=True)
    move(explorer, tab="Futures")
    assert "zoom:" in exported_views(export_html(explorer, path))
    move(explorer, tab="Compare")
    assert "first flip" in export_html(explorer, path).read_text("utf-8")
    explorer.close()
    with pytest.raises(ValueError, match="closed"):
        export_html(explorer, path)


def test_a_trace_with_no_model_is_shared_as_it_is():
    explorer = explore(replace(dk.generate(toy(), [1], max_new_tokens=2), model=None))
    assert explorer.wait(60)
    assert shared(explorer).startswith("Wrote")
    assert "needs the model" in shared(explorer, "seed")
    explorer.close()

"""What people bring to the explorer: faulty prompts, tool calls, settings files and servers."""

import json
import pickle
import re

import pytest
import torch
from driving import click, move, opened, press, text_of, upload
from helpers import tiny, toy

import decodekit as dk
from decodekit_widgets import explore, export_html, show


def marked(viewer, mark):
    return re.findall(rf'dk-chip [^"]*{mark}[^"]*" title="id (\d+)', viewer._inspector.tokens.html)


@pytest.fixture
def padded():
    hf_model, ids = tiny("llama"), torch.tensor([[1, 5, 6, 0, 0], [1, 7, 8, 9, 10]])
    with pytest.warns(UserWarning, match="padded on the right"), dk.record(hf_model) as recording:
        hf_model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=4)
    return recording.traces[0]


def test_the_prompts_tokens_show_padding_and_the_faulty_place(padded, tmp_path):
    viewer = show(padded)
    assert marked(viewer, "dk-masked") == marked(viewer, "dk-faulty") == ["0", "0"]
    assert "show its 5 tokens padding" in text_of(viewer, "tokens")
    assert "dk-masked dk-faulty" in export_html(padded, tmp_path / "page.html").read_text()
    assert marked(show(dk.generate(toy(), [1, 5])), "dk-faulty") == []


def test_try_repairs_the_prompt_and_the_old_one_can_be_had_back(padded):
    explorer = explore(padded)
    assert explorer.wait(60)
    click(explorer, "overview", act="try:padding")
    assert (explorer.trace.engine, marked(explorer, "dk-faulty")) == ("decodekit", [])
    assert explorer.trace.notes == ()
    press(explorer, "undo")
    assert explorer.trace is padded


def test_a_long_prompt_shows_its_ends():
    html = show(dk.generate(toy(), [1] * 5_000, max_new_tokens=1))._inspector.tokens.html
    assert (html.count("dk-chip"), "4,400 more" in html) == (601, True)


def test_pasted_and_uploaded_settings_are_applied_with_a_report():
    explorer = opened()
    ui, report = explorer.controls, explorer._importer.report
    ui["import_text"].value = json.dumps({"repeat_penalty": 1.3, "n_probs": 2, "<b>": 1})
    ui["import_apply"].click()
    assert explorer.wait(60)
    settings = explorer.trace.settings
    assert (settings.preset, settings.repetition_penalty) == ("llama.cpp", 1.3)
    assert (settings.seed, settings.max_new_tokens, ui["top_k"].value) == (1, 12, 40)
    for part in (
        "repeat_penalty → repetition_penalty",
        "<code>&lt;b&gt;</code>: it is not",
        "n_probs",
    ):
        assert part in report.html
    assert upload(explorer, b"FROM x\nPARAMETER top_k 7\n").settings.top_k == 7


def test_settings_that_fit_several_engines_stay_in_the_box_until_one_is_chosen():
    explorer = opened()
    ui, before = explorer.controls, explorer.trace
    ui["import_text"].value = '{"temperature": 0.3}'
    ui["import_apply"].click()
    assert "fit several engines" in explorer._importer.report.html
    assert (explorer.trace, ui["import_text"].value) == (before, '{"temperature": 0.3}')
    assert move(explorer, import_engine="vllm").settings.temperature == 0.3


def test_a_url_that_holds_a_key_is_refused_and_not_kept():
    explorer = opened()
    explorer.controls["other_model"].value = "http://me:secret@127.0.0.1:1"
    assert "api_key" in explorer.error
    assert "secret" not in str([widget.get_state() for widget in explorer.controls.values()])


def test_a_servers_url_alone_gives_sliders_and_every_tab(llama_server):
    explorer = opened(llama_server, "The keeper saw", max_new_tokens=3, top_k=3)
    ui = explorer.controls
    assert (explorer.error, ui["backend"].value) == (None, "server")
    assert move(explorer, temperature=0.0).steps[0].distribution().final.survivors == 1
    move(explorer, temperature=1.0, tab="Futures")
    assert "0% of outputs are not followed" in text_of(explorer, "overview")
    move(explorer, tab="Compare", changes_b="top_k=1, repetition_penalty=1.5")
    assert "first flip" in text_of(explorer, "overview")
    search = move(explorer, tab="Beams")  # 4 beams, and as many again for each ending token
    assert (len(search.settings.eos_token_id), len(search.steps[-1].beams)) == (3, 16)
    assert (explorer.error, f"dk.connect({llama_server!r}" in explorer.code()) == (None, True)


def test_a_trace_cannot_make_the_explorer_call_a_url():
    model = dk.FunctionModel(lambda ids: [0.0, 0.0], 2, name="http://127.0.0.1:1")
    trace = pickle.loads(pickle.dumps(dk.generate(model, [0], max_new_tokens=1)))
    with pytest.raises(ValueError, match="names a URL"):
        explore(trace)

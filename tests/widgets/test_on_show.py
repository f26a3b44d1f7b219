"""The views, the code and the snapshot belong to the result on show."""

import threading

import pytest
import torch
from driving import Gated, Page, click, in_cell, move, opened, rows, send, text_of, words
from helpers import constant, tiny, toy, tree

import decodekit as dk
from decodekit_widgets import explore, snapshots
from decodekit_widgets.session import models

pytestmark = pytest.mark.slow


def held_at_a_fork():
    """An explorer whose run has been forked, has shown a token, and waits for the model."""
    gate = Gated(free=1)
    explorer = opened(gate.model)
    gate.model.clear_cache()
    gate.open.clear()
    explorer.set(forced_token_ids=[7], top_k=3)
    assert gate.waiting.wait(60)
    return explorer, gate


def stopped():
    explorer, gate = held_at_a_fork()
    explorer.stop()
    gate.open.set()
    assert explorer.wait(60, bands=True)
    return explorer, gate.model


def test_a_stopped_run_outlasts_an_error_and_keeps_its_branch():
    explorer, _ = stopped()
    partial = explorer.trace
    explorer.set(suppress_tokens=[99])
    assert move(explorer) is partial
    assert "outside the vocabulary" in explorer.error
    explorer.set(suppress_tokens=None, forced_token_ids=None)
    move(explorer)
    assert "original step 0 · 7" in text_of(explorer, "forks")


def test_looking_around_does_not_start_a_stopped_run_again_but_carrying_on_does():
    explorer, model = stopped()
    calls = model.forward_calls
    for change in ({"more": True}, {"tab": "Compare"}, {"tab": "Sampling"}):
        assert move(explorer, **change).finish_reason == "cancelled"
    assert explorer.wait(60, bands=True)
    assert model.forward_calls == calls
    assert "Carry on" in text_of(explorer, "status")
    click(explorer, "status", act="resume")
    assert (explorer.trace.token_ids[0], len(explorer.trace.steps)) == (7, 12)


def test_the_code_is_that_of_the_text_on_show_while_it_runs_and_once_it_is_stopped():
    explorer, gate = held_at_a_fork()
    assert "top_k=3" in explorer.code()
    assert "top_k=3" in explorer._code.panel.html
    explorer.stop()
    assert "stopped after 1 step" in explorer._code.panel.html
    explorer.set(top_k=4)
    explorer.stop()
    gate.open.set()
    assert "top_k=3" in explorer.code()
    assert "from before the last change" in explorer.code()


@pytest.fixture
def slow_load(monkeypatch):
    """An event that lets a load by name finish."""
    finish = threading.Event()

    def load(name, **_):
        assert finish.wait(60)
        return toy(eos=None, salt=1, name=name)

    monkeypatch.setattr(models, "load", load)
    yield finish
    finish.set()


def test_a_fork_in_the_old_models_table_is_refused_while_another_loads(slow_load):
    explorer = opened()
    explorer.set(model="other")
    send(explorer, act="fork:7")
    assert "before the change of model" in explorer.error
    slow_load.set()
    trace = move(explorer)
    assert (trace.model_name, trace.settings.forced_token_ids) == ("other", ())


def test_after_a_stop_during_a_load_the_sliders_work_on_the_model_on_show(slow_load):
    explorer = opened(forced_token_ids=[7])
    explorer.set(model="another")
    assert not explorer.wait(0.1)
    explorer.stop()
    assert "Stopped loading another" in text_of(explorer, "status")
    trace = move(explorer, top_k=2)
    assert (trace.model_name, trace.settings.top_k, trace.token_ids[0]) == ("function", 2, 7)


def test_the_findings_are_those_of_the_selected_sample():
    def logits(ids):
        if len(ids) == 1:
            return [0.0, 0.0, -99.0]
        return [0.0, -99.0, -99.0] if ids[1] == 0 else [-99.0, -99.0, 0.0]

    model = dk.FunctionModel(logits, 3, eos_token_id=2)
    explorer = explore(model, [1], num_return_sequences=8, seed=0)
    firsts = [sequence.token_ids[0] for sequence in move(explorer).sequences]
    for token_id, loops in ((0, True), (1, False)):
        explorer.select(0, firsts.index(token_id))
        assert ('data-kind="loop"' in explorer._inspector.overview.html) == loops


def test_trying_a_suggestion_unfolds_and_marks_the_control_that_it_changed():
    explorer = opened(mirostat_tau=3)
    click(explorer, "overview", act="try:inert_setting")
    assert explorer.trace.settings.mirostat_tau == 5
    assert explorer.controls["more"].value
    assert "dk-marked" in explorer._sidebar.sliders._cells["mirostat_tau"]._dom_classes


def test_trying_a_suggestion_can_mend_the_prompt(distil):
    explorer = opened(distil, "The keeper saw ", max_new_tokens=2)
    click(explorer, "overview", act="try:trailing_space")
    assert explorer.controls["prompt"].value == explorer.trace.prompt.given == "The keeper saw"


def test_a_traces_prompt_is_encoded_anew_when_its_limit_is_lifted():
    explorer = explore(dk.generate(toy(), [1, 3, 4], max_input_length=1, seed=0))
    assert move(explorer, others="").prompt_ids == [1, 3, 4]


def test_a_recorded_sample_says_that_a_change_brings_other_noise():
    hf = tiny("gpt2")
    with dk.record(hf) as recording:
        hf.generate(torch.tensor([[1, 5]]), do_sample=True, max_new_tokens=4)
    explorer = explore(recording.traces[0])
    move(explorer)
    assert "any change will draw all of it anew" in text_of(explorer, "overview")
    for top_k in (30, 29):
        move(explorer, top_k=top_k)
        assert "differ whatever you change" in text_of(explorer, "overview")


def test_the_snapshot_follows_the_result_and_the_selection(monkeypatch):
    updates = []
    in_cell(monkeypatch, "run", cell=None)
    monkeypatch.setattr(snapshots, "update_display", lambda bundle, **_: updates.append(bundle))
    explorer = opened(threads=False)
    explorer._ipython_display_()
    trace = move(explorer, max_new_tokens=3)
    explorer.select(2)
    assert updates[-1]["text/plain"] == repr(trace)
    assert "Step 2" in words(updates[-1]["text/html"])


def test_displaying_in_a_notebook_does_not_block_but_code_that_follows_finds_the_result(
    monkeypatch,
):
    in_cell(monkeypatch, "run")
    gate = Gated()
    gate.open.clear()
    explorer = explore(gate.model, [1])
    assert explorer.trace is None
    explorer._ipython_display_()
    gate.open.set()
    assert explorer.trace.finish_reason == "length"


def test_side_b_starts_as_a_copy_of_side_a():
    explorer = opened()
    move(explorer, tab="Compare")
    assert explorer._shown.scene.comparison.settings_b == explorer.trace.settings


def test_a_preset_that_lacks_a_setting_is_compared_without_it():
    explorer = opened(no_repeat_ngram_size=2)
    move(explorer, tab="Compare", preset_b="vllm")
    assert explorer.error is None
    assert "vllm preset has no no_repeat_ngram_size, so B goes" in text_of(explorer, "overview")


def test_a_mistake_in_b_takes_the_old_comparison_away():
    explorer = opened()
    move(explorer, tab="Compare", changes_b="top_k=2")
    move(explorer, changes_b="top_k=-2")
    assert "top_k must be" in explorer.error
    assert "first flip" not in text_of(explorer, "overview")


def test_a_comparison_gives_raw_probabilities_stage_orders_causes_and_the_gap():
    model = constant(torch.tensor([0.5, 0.25, 0.125, 0.125]).log().tolist(), tokens=list("abcd"))
    explorer = opened(model, "a", temperature=2.0, top_k=2, top_p=1.0)
    move(explorer, tab="Compare", changes_b="top_k=1, order=['top_k', 'temperature']")
    overview, detail = text_of(explorer, "overview"), explorer._inspector.detail.html
    assert "stages of A temp 2 → top-k 2 stages of B top-k 1 → temp 2" in overview
    assert "The logit gap between them is −0.69." in overview
    assert "both sides have the same probabilities" in overview
    assert "cause settings" in overview
    assert overview.count("settings") == 1
    assert rows(detail)[1][:7] == ["b", "25.0%", "41.4%", "", "25.0%", "✕", "cut by top-k"]
    assert "Only A keeps 1 token cut by top-k in B: b" in words(detail)


def test_a_in_bfloat16_has_as_own_weights_and_is_made_again_only_when_they_change():
    hf = tiny("gpt2")
    explorer = opened(dk.load(hf), [1, 5])
    move(explorer, tab="Compare", model_b="A in bfloat16")
    loaded = explorer._session.supplier.models
    copy = loaded.in_bfloat16(explorer.trace.model)
    assert "(bfloat16)" in text_of(explorer, "overview")
    assert loaded.in_bfloat16(move(explorer, top_k=4).model) is copy
    with torch.no_grad():
        hf.transformer.wte.weight.neg_()
    move(explorer, top_k=3)
    assert all(0 < step.raw_divergence < 0.2 for step in explorer._shown.scene.comparison.steps)


def searching():
    model = tree(
        {(): {1: 0.4, 2: 0.3, 3: 0.15, 4: 0.1, 5: 0.05}, (1,): {3: 1.0}, (2,): {4: 0.9, 0: 0.1}},
        7,
        eos=0,
    )
    explorer = explore(model, [1], num_beams=2, max_new_tokens=4)
    assert explorer.wait(60)
    return explorer


def followed_keys(explorer):
    return [n["data-pick"] for n in Page(explorer._inspector.overview.html).having("dk-followed")]


def test_follow_draws_a_token_that_fell_below_the_near_misses_and_opens_its_table():
    explorer = searching()
    move(explorer, follow=" 5")
    assert followed_keys(explorer) == ["0:0:5"]
    assert explorer._inspector.board.selected == "0:0:5"
    assert ["·5", "followed"] in [[r[1], r[-1]] for r in rows(explorer._inspector.detail.html)]


def test_follow_shows_how_a_survivor_was_completed_or_asks_for_its_end():
    explorer = searching()
    move(explorer, follow=" 2")
    assert "completed as 2 4" in text_of(explorer, "overview")
    assert followed_keys(explorer) == ["0:0:2", "1:1:4", "2:1:0"]
    move(explorer, follow_ends=True)
    assert explorer._shown.scene.followed.token_ids == [2, 0]


def test_follow_reads_the_record_when_a_saved_traces_model_cannot_be_loaded(tmp_path):
    model = toy(eos=None, name=str(tmp_path / "gone"))
    dk.generate(model, [1], num_beams=2, max_new_tokens=4).save(tmp_path / "run")
    explorer = explore(dk.Trace.load(tmp_path / "run"))
    move(explorer, follow=" 5 5 5")
    assert "Pruned at step" in text_of(explorer, "overview")
    assert "no such folder" in text_of(explorer, "overview")


def test_follow_adds_the_space_that_a_word_starts_with():
    model = constant([1.0, 0.0, -1.0], tokens=[" a", " b", "b"])
    explorer = explore(model, [0], num_beams=2, max_new_tokens=2)
    move(explorer, follow="b")
    assert "The text was read as ·b;" in text_of(explorer, "overview")
    assert "lacks the leading space" in explorer.trace.follow("b").message


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("salt", [0, 1])
def test_a_saved_trace_notices_other_weights_under_its_models_name(salt, tmp_path, monkeypatch):
    dk.generate(toy(name="tuned"), [1], seed=0).save(tmp_path / "run")
    monkeypatch.setattr(models, "_shared", {})
    monkeypatch.setattr(models, "load", lambda name, **_: toy(salt=salt, name=name))
    explorer = explore(dk.Trace.load(tmp_path / "run"))
    explorer.controls["top_k"].value = 3
    if salt:
        with pytest.warns(UserWarning, match="not the model") as caught:
            explorer.wait(60)
        assert caught[0].filename == __file__
    assert len(move(explorer, top_k=2).notes) == salt
    assert ("not the model" in text_of(explorer, "overview")) == bool(salt)


def test_a_trace_that_holds_another_model_warns_in_the_cell_that_opens_it():
    trace = dk.generate(toy(), [1], seed=0).with_model(toy(salt=1, name="other"))
    with pytest.warns(UserWarning, match="not the model"):
        explorer = explore(trace)
    move(explorer)
    assert "not the model" in text_of(explorer, "overview")
    assert "not the model" in move(explorer, top_k=2).notes[0]

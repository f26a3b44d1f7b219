"""The explorer's behaviour, driven through its widgets with no browser."""

import gc
import json
import math
import re
import threading
import weakref

import ipywidgets
import pytest
import torch
from driving import SETTINGS, Gated, click, in_cell, move, opened, text_of
from helpers import DISTILGPT2, SMOL, constant, tiny, toy

import decodekit as dk
from decodekit_widgets import explore, show


@pytest.mark.slow
@pytest.mark.parametrize("threads", [True, False])
def test_it_shows_what_generate_gives_and_follows_a_slider(threads):
    model = toy(eos=None)
    explorer = opened(model, threads=threads)
    assert explorer.trace.token_ids == dk.generate(model, [1], **SETTINGS).token_ids
    hot = dk.generate(model, [1], **SETTINGS | {"temperature": 2})
    assert move(explorer, temperature=2.0).token_ids == hot.token_ids
    assert "dk-change" in explorer._inspector.overview.html


def test_without_threads_none_is_started():
    seen = []
    model = dk.FunctionModel(lambda ids: seen.append(threading.get_ident()) or [0.0, 1.0], 2)
    explore(model, [0], threads=False)
    assert set(seen) == {threading.get_ident()}


def test_the_table_follows_a_slider_while_the_model_is_still_busy():
    gate = Gated()
    explorer = opened(gate.model)
    explorer.select(6)
    gate.open.clear()
    explorer.set(seed=2)
    assert gate.waiting.wait(60)
    explorer.controls["top_k"].value = 2
    assert "replayed" in text_of(explorer, "detail")
    assert re.search(r"tokens left 12 12 2 [12] ", text_of(explorer, "detail"))
    gate.open.set()
    assert explorer.wait(60)
    assert "replayed" not in text_of(explorer, "detail")


@pytest.mark.slow
def test_in_a_storm_of_slider_events_the_last_wins_and_none_queue_up():
    gate = Gated()
    explorer = opened(gate.model)
    gate.open.clear()
    explorer.set(seed=2)
    assert gate.waiting.wait(60)
    calls = gate.model.forward_calls
    for value in range(100, 150):
        explorer.controls["seed"].value = value
    gate.open.set()
    assert explorer.wait(60)
    assert gate.model.forward_calls - calls <= 13
    expected = dk.generate(toy(eos=None), [1], **SETTINGS | {"seed": 149})
    assert explorer.trace.token_ids == expected.token_ids


def test_stop_keeps_the_text_so_far_and_halts_the_model():
    def logits(ids):
        if len(ids) == 6:
            started.wait(60)
            explorer.controls["stop"].click()
        return [0.0, 1.0, 2.0]

    started, model = threading.Event(), dk.FunctionModel(logits, 3)
    explorer = explore(model, [1], max_new_tokens=100)
    started.set()
    assert explorer.wait(60, bands=True)
    assert explorer.trace.finish_reason == "cancelled"
    assert model.forward_calls == 6
    assert "max_new_tokens=100" in explorer.code()
    assert move(explorer, max_new_tokens=3).finish_reason == "length"


def test_a_new_prompt_is_not_replayed_and_a_stop_before_its_first_token_says_so():
    gate = Gated()
    explorer = opened(gate.model)
    assert explorer.wait(60, bands=True)
    gate.open.clear()
    explorer.set(prompt=[5])
    assert gate.waiting.wait(60)
    detail = text_of(explorer, "detail")
    explorer.stop()
    gate.open.set()
    assert "replayed" not in detail
    assert "from before the change" in text_of(explorer, "status")
    assert explorer.bands == {}


def test_clicking_a_row_forks_and_the_old_branch_comes_back():
    explorer = opened()
    original = explorer.trace.token_ids
    other = (original[3] + 1) % 12
    click(explorer, "overview", pick=f"3:0:{original[3]}")
    click(explorer, act=f"fork:{other}")
    assert explorer.trace.token_ids[:4] == [*original[:3], other]
    assert "original step 3" in text_of(explorer, "forks")
    click(explorer, "overview", act="branch:0")
    assert explorer.trace.token_ids == original


def test_a_new_prompt_drops_the_fork():
    explorer = opened(forced_token_ids=[7])
    assert move(explorer, prompt=" 3 4").settings.forced_token_ids == ()
    assert explorer.trace.prompt_ids == [3, 4]


def test_stages_can_be_reordered_and_reset():
    explorer = opened()
    for button, names in [
        ("later", ["top_k", "temperature", "top_p"]),
        ("later", ["top_k", "top_p", "temperature"]),
        ("reset_order", ["temperature", "top_k", "top_p"]),
    ]:
        explorer.controls[button].click()
        assert [stage.name for stage in move(explorer).stages] == names


def test_a_preset_sets_the_sliders_and_the_order_and_disables_what_it_lacks():
    explorer = opened(toy(size=50))
    trace = move(explorer, preset="llama.cpp")
    assert [stage.name for stage in trace.stages] == ["top_k", "top_p", "min_p", "temperature"]
    assert [explorer.controls[name].value for name in ("top_k", "min_p")] == [40, 0.05]
    assert explorer.controls["no_repeat_ngram_size"].disabled
    move(explorer, tab="Beams")
    assert "llama.cpp preset has no beam search. These presets do" in explorer.error
    assert explorer.controls["tab"].value == "Sampling"


@pytest.mark.slow
def test_every_control_has_an_explanation_and_every_slider_works_at_both_ends():
    explorer = opened(toy(size=120, eos=None), max_new_tokens=4)
    for name, control in explorer.controls.items():
        assert control.tooltip or control.tooltips, name
        if hasattr(control, "min") and name not in ("num_beams", "min_new_tokens"):
            for value in (control.min, control.max, control.value):
                move(explorer, **{name: value})
                assert explorer.error is None, name


def test_settings_without_a_control_can_be_typed_and_cleared():
    explorer = opened(suppress_tokens=[3])
    assert explorer.controls["others"].value == "suppress_tokens=[3]"
    settings = move(explorer, others="logit_bias={4: -1e999}, stop_strings='x'").settings
    assert (settings.suppress_tokens, settings.logit_bias) == ((), ((4, -math.inf),))
    move(explorer, others="top_k=print('hi')")
    assert "Could not read" in explorer.error


def test_the_tabs_keep_their_own_search_and_share_penalties():
    model = toy()
    explorer = opened(model, repetition_penalty=1.3)
    sampled = explorer.trace.token_ids
    shared = {"repetition_penalty": 1.3, "max_new_tokens": 12}
    beams = move(explorer, tab="Beams", num_beams=3)
    assert beams.token_ids == dk.generate(model, [1], num_beams=3, **shared).token_ids
    greedy = dk.generate(model, [1], do_sample=False, **shared)
    assert explorer._shown.scene.greedy.token_ids == greedy.token_ids
    move(explorer, follow=" 5 5 5")
    assert beams.follow(" 5 5 5").verdict in text_of(explorer, "overview")
    assert move(explorer, tab="Sampling").token_ids == sampled
    assert move(explorer, tab="Beams").settings.num_beams == 3


def test_the_compare_tab_shows_the_first_flip():
    explorer = opened()
    move(explorer, tab="Compare", changes_b="temperature=3, top_k=0")
    flip = dk.compare(explorer.trace, {"temperature": 3, "top_k": 0}).first_flip
    assert f"At step {flip} ," in text_of(explorer, "overview")
    move(explorer, changes_b="", preset_b="ctranslate2")
    assert "none → ctranslate2" in text_of(explorer, "overview")


def test_a_pinned_side_b_ignores_every_slider_until_it_is_let_go():
    explorer = opened(num_return_sequences=2)
    move(explorer, tab="Compare", pin=True)
    assert "B picks the same token at every step" in text_of(explorer, "overview")
    move(explorer, min_p=0.3, repetition_penalty=1.5, seed=9, max_new_tokens=20)
    comparison = explorer._shown.scene.comparison
    b = comparison.settings_b
    assert (b.min_p, b.repetition_penalty, b.seed, len(comparison.steps)) == (0, 1, 9, 20)
    move(explorer, pin=False)
    assert "The settings are the same" in text_of(explorer, "overview")


def test_compare_with_the_same_model_in_bfloat16():
    explorer = explore(DISTILGPT2, "Hello", max_new_tokens=4, seed=0)
    move(explorer, tab="Compare", changes_b="", model_b="A in bfloat16")
    assert explorer.error is None
    steps = explorer._shown.scene.comparison.steps
    assert len(steps) == 4
    assert all(0 < step.raw_divergence < 0.5 for step in steps)


def test_bands_are_the_stable_ranges():
    explorer = opened()
    assert explorer.wait(60, bands=True)
    assert explorer.bands["top_k"] == dk.stable_range(explorer.trace, "top_k", range(101))


def test_a_band_goes_when_its_slider_goes_idle_though_the_text_stays():
    explorer = opened(top_k=2, top_p=0.01)
    assert explorer.wait(60, bands=True)
    text = explorer.trace.text
    assert "top_p" in explorer.bands
    assert move(explorer, do_sample="greedy").text == text
    assert explorer.wait(60, bands=True)
    assert "top_p" not in explorer.bands


def test_a_stages_options_are_dimmed_until_it_is_on():
    explorer = opened()
    assert "dk-idle" in explorer.controls["mirostat_tau"]._dom_classes
    move(explorer, mirostat="v2")
    assert "dk-idle" not in explorer.controls["mirostat_tau"]._dom_classes


def test_a_text_that_cannot_be_followed_does_not_hold_up_the_search():
    explorer = opened(num_beams=2, do_sample=False)
    assert len(move(explorer, follow=" 5 5 5 5", max_new_tokens=3).steps) == 3
    assert "the run allowed 3" in text_of(explorer, "overview")
    assert move(explorer, stochastic_beams="stochastic").settings.stochastic_beams
    assert explorer.error is None


def test_a_bad_model_name_costs_neither_the_fork_nor_the_eos():
    explorer = opened(forced_token_ids=[7], eos_token_id=3)
    explorer.set(model="./no such folder")
    assert explorer.wait(60)
    settings = move(explorer, top_k=4).settings
    assert (settings.forced_token_ids, settings.eos_token_id) == ((7,), (3,))


def test_trying_a_suggestion_removes_its_finding():
    explorer = opened(top_k=1)
    assert "no variation" in text_of(explorer, "overview")
    click(explorer, "overview", act="try:no_variation")
    assert "no variation" not in text_of(explorer, "overview")


def test_samples_give_way_when_the_temperature_reaches_zero():
    explorer = opened(num_return_sequences=3)
    assert len(move(explorer, temperature=0.0).sequences) == 1
    assert len(move(explorer, temperature=1.0).sequences) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [99]}, "outside the vocabulary"),
        ({"prompt": [1] * 40}, "context holds 30"),
        ({"prompt": [7]}, "NaN at step 2"),
        ({"model": "./no such folder"}, "no such folder"),
        ({"stages": [lambda scores, history: 1 / 0]}, "division by zero"),
    ],
)
def test_an_error_appears_in_words_and_the_last_result_stays(change, message, capfd):
    inner = toy(eos=None).fn
    model = dk.FunctionModel(
        lambda ids: [math.nan] * 12 if ids[0] == 7 and ids[2:] else inner(ids),
        12,
        context_length=30,
    )
    explorer = opened(model)
    good = explorer.trace
    explorer.set(**change)
    assert explorer.wait(60)
    assert message in explorer.error
    assert message in text_of(explorer, "status")
    assert explorer.trace is good
    explorer.set(prompt=[2], stages=None)
    assert move(explorer).prompt_ids == [2]
    assert explorer.error is None
    assert capfd.readouterr() == ("", "")


def test_bad_arguments_are_raised_to_the_caller():
    with pytest.raises(ValueError, match="top_p must be"):
        explore(toy(), [1], top_p=2)
    with pytest.raises(ValueError, match="Did you mean 'top_k'"):
        opened().set(topk=2)
    with pytest.raises(ValueError, match=r"dk\.load\(hf_model"):
        explore(tiny("gpt2"))
    with pytest.raises(ValueError, match=r"traces\[0\]"):
        show([dk.generate(toy(), [1])])


def test_chat_mode_uses_the_template_and_keeps_earlier_turns(real):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    explorer = explore(real(SMOL), [*turns, {"role": "user", "content": "a"}], max_new_tokens=1)
    assert explorer.controls["chat"].value
    trace = move(explorer, system="Be brief.", prompt="Why?")
    messages = [{"role": "system", "content": "Be brief."}, *turns]
    messages.append({"role": "user", "content": "Why?"})
    assert trace.prompt_ids == real(SMOL).vocabulary.encode_chat(messages)
    assert move(explorer, chat=False).prompt_ids == real(SMOL).vocabulary.encode("Why?")


def test_a_recorded_trace_keeps_its_tokens_until_a_setting_changes():
    hf = tiny("gpt2")
    with dk.record(hf) as recording:
        output = hf.generate(
            torch.tensor([[1, 5]]), do_sample=True, min_new_tokens=9, max_length=11
        )
    explorer = explore(recording.traces[0])
    assert move(explorer, tab="Compare").token_ids == output[0, 2:].tolist()
    assert explorer.controls["top_k"].value == 50
    assert move(explorer, top_k=3).engine == "decodekit"
    assert explorer.error is None


def test_a_loaded_trace_opens_with_no_model_and_fetches_it_for_a_change(tmp_path, distil):
    tiny("gpt2").save_pretrained(tmp_path)
    distil.tokenizer.save_pretrained(tmp_path)
    trace = dk.generate(dk.load(tmp_path), [1, 5], **SETTINGS)
    trace.save(tmp_path / "run.trace")
    explorer = explore(dk.Trace.load(tmp_path / "run.trace"))
    assert move(explorer).model is None
    assert "Step 0" in text_of(explorer, "detail")
    assert move(explorer, top_k=2).token_ids == trace.rerun(top_k=2).token_ids


@pytest.mark.slow
def test_two_explorers_and_a_cell_share_one_model():
    hf = tiny("llama")
    model, alone = dk.load(hf), dk.load(hf)
    first, second = opened(model, [1, 5]), opened(model, [1, 9, 4], num_beams=3, do_sample=True)
    for seed in range(10, 20):
        first.set(seed=seed)
        second.set(seed=seed)
        cell = dk.generate(model, [3, 3], seed=seed, max_new_tokens=6)
    for trace in (move(first), move(second), cell):
        assert trace.token_ids == dk.generate(alone, trace.prompt_ids, trace.settings).token_ids


def test_switching_models_in_mid_stream_ends_on_the_new_one_and_frees_the_old(tmp_path, distil):
    for name in ("gpt2", "llama"):
        tiny(name).save_pretrained(tmp_path / name)
        distil.tokenizer.save_pretrained(tmp_path / name)
    explorer = explore(tmp_path / "gpt2", [1, 5], **SETTINGS)
    old = weakref.ref(move(explorer).model)
    explorer.set(max_new_tokens=900, min_new_tokens=900)
    explorer.set(model=str(tmp_path / "llama"), max_new_tokens=12, min_new_tokens=0)
    assert explorer.wait(60, bands=True)
    expected = dk.generate(dk.load(tiny("llama")), [1, 5], **SETTINGS)
    assert explorer.trace.token_ids == expected.token_ids
    gc.collect()
    assert old() is None


@pytest.mark.slow
def test_running_a_cell_again_frees_its_explorer_model_thread_and_widgets(monkeypatch):
    before, model = len(ipywidgets.widgets.widget._instances), toy()
    in_cell(monkeypatch, "first run")
    first, sibling, alive = opened(model), opened(), weakref.ref(model)
    text, each = first.trace.text, (len(ipywidgets.widgets.widget._instances) - before) // 2
    assert not sibling.closed
    in_cell(monkeypatch, "second run")
    for explorer in (opened(), first, sibling):
        assert explorer.wait(60, bands=True)
    for thread in threading.enumerate():
        if thread.name == "decodekit":
            thread.join(60)
            assert not thread.is_alive()
    del model
    gc.collect()
    assert alive() is None
    assert first.trace.text == text
    assert len(ipywidgets.widgets.widget._instances) == before + each


@pytest.mark.slow
def test_saved_state_is_strict_json_and_under_a_megabyte():
    before = set(ipywidgets.widgets.widget._instances)
    model = toy(100, None, tokens=[f" word{i}" for i in range(100)])
    explorer = explore(model, [1], num_beams=8, max_new_tokens=60, no_repeat_ngram_size=2)
    for step in range(4):
        move(explorer, length_penalty=1 + step % 2 / 10)
    own = [w for key, w in ipywidgets.widgets.widget._instances.items() if key not in before]
    state = json.dumps(ipywidgets.Widget.get_manager_state(widgets=own), allow_nan=False)
    assert len(state) < 1_000_000


@pytest.mark.slow
def test_a_thousand_slider_moves_keep_to_the_cache_budget_and_hold_no_old_traces():
    model = constant([0.0] * 2_000)
    model.cache.max_bytes = 100_000
    explorer = opened(model, max_new_tokens=2, top_k=0)
    first = weakref.ref(explorer.trace)
    for seed in range(1_000):
        explorer.controls["seed"].value = seed
        if seed % 20 == 0:
            assert explorer.wait(60)
    assert explorer.wait(60, bands=True)
    gc.collect()
    assert model.cache.nbytes <= 100_000
    assert first() is None


def test_a_script_can_read_an_explorer_of_a_trace_at_once():
    trace = dk.generate(toy(eos=None), [1], **SETTINGS)
    assert "top_k=5" in explore(trace).code()

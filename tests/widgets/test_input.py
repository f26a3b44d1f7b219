"""Input is kept, or refused aloud."""

import pytest
from driving import click, move, opened, text_of
from helpers import toy

import decodekit as dk
from decodekit_widgets import explore


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "value", "notch"),
    [
        ("repetition_penalty", "1.05", 1.05, 1.06),
        ("temperature", "0.73", 0.73, 0.75),
        ("temperature", "0,7", 0.7, 0.7),
        ("top_p", "0.995", 0.995, 0.99),
        ("top_k", "500", 500, 100),
        ("epsilon_cutoff", "3e-9", 3e-9, 0),
    ],
)
def test_a_typed_number_is_used_as_it_is(name, text, value, notch):
    explorer = opened()
    assert getattr(move(explorer, **{f"{name}_text": text}).settings, name) == value
    assert float(explorer.controls[f"{name}_text"].value) == explorer.controls[name].value == value
    track = explorer.controls[name]
    assert track.min + track.get_state("value")["value"] * track.step == pytest.approx(notch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("box", "text", "message"),
    [
        ("temperature_text", "warm", "needs a number"),
        ("temperature_text", "nan", "temperature must be"),
        ("top_k_text", "1,000", "needs a whole number"),
        ("top_k_text", "2.5", "whole number"),
        ("top_p_text", "1.5", "at most 1"),
        ("others", "stop_strings=['x'", "Could not read"),
        ("others", "stop='x'", "Did you mean 'stop_strings'"),
    ],
)
def test_a_mistake_stays_in_its_box_with_its_message_until_it_is_mended(box, text, message):
    explorer = opened(suppress_tokens=[3])
    good, before = explorer.controls[box].value, explorer.trace.settings
    move(explorer, **{box: text})
    assert move(explorer, seed=5).settings == before.replace(seed=5)
    assert explorer.controls[box].value == text
    assert message in explorer.error
    assert message in text_of(explorer, "status")
    move(explorer, **{box: good})
    assert explorer.error is None


def test_a_setting_typed_under_others_moves_to_its_own_control_which_is_marked():
    explorer = opened()
    move(explorer, others="top_k=7, min_length=2")
    assert (explorer.controls["others"].value, explorer.controls["top_k"].value) == (
        "min_length=2",
        7,
    )
    assert "dk-marked" in explorer._sidebar.sliders._cells["top_k"]._dom_classes


def test_moving_the_slider_replaces_a_mistake_in_its_box():
    explorer = opened()
    move(explorer, top_k_text="many")
    move(explorer, top_k=7)
    assert (explorer.controls["top_k_text"].value, explorer.error) == ("7", None)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"temperature": 1.0}, {"do_sample": "greedy"}])
def test_a_neutral_value_overrides_the_models_config(change):
    model = toy(eos=None)
    model.generation_config.update(do_sample=True, temperature=0.6)
    explorer = explore(model, [1], preset="transformers")
    assert move(explorer).settings.temperature == 0.6
    assert "temperature" not in [stage.name for stage in move(explorer, **change).stages]


def test_no_seed_means_a_new_one_that_then_stays():
    explorer = opened()
    explorer.set(seed=None)
    seed = move(explorer).settings.seed
    assert move(explorer, top_k=3).settings.seed == explorer.controls["seed"].value == seed != 1


@pytest.mark.parametrize("prompt", [" 1 4", [1, 4]])
def test_undoing_an_edit_of_the_prompt_brings_back_the_fork_and_the_branches(prompt):
    explorer = opened(prompt=prompt)
    for token_id in (7, 8):
        click(explorer, act=f"fork:{token_id}")
    forked = explorer.trace.token_ids
    for stray in (" 1 4x", " 1 4 5"):
        move(explorer, prompt=stray)
    assert text_of(explorer, "forks") == ""
    assert move(explorer, prompt=" 1 4").token_ids == forked
    assert "original step 0 · 7 step 0 · 8" in text_of(explorer, "forks")


def test_the_branches_outlast_a_visit_to_the_beams_tab():
    explorer = opened()
    for token_id in (7, 8):
        click(explorer, act=f"fork:{token_id}")
    move(explorer, tab="Beams")
    move(explorer, tab="Sampling")
    assert "original step 0 · 7 step 0 · 8" in text_of(explorer, "forks")


def test_an_empty_prompt_that_the_model_can_start_from_is_pointed_out():
    explorer = opened(toy(eos=None, bos_token_id=0))
    assert move(explorer, prompt="").prompt_ids == [0]
    assert "The prompt is empty" in text_of(explorer, "overview")


def test_a_typed_width_does_not_lock_the_tabs():
    explorer = opened()
    move(explorer, tab="Beams", num_beams_text="1")
    assert explorer.controls["tab"].value == "Sampling"
    assert move(explorer, tab="Beams").settings.num_beams == 4


def test_a_preset_without_beams_is_refused_in_a_plain_sentence():
    explorer = opened(num_beams=2)
    move(explorer, preset="vllm")
    assert explorer.error.startswith("The vllm preset has no beam search.")
    assert explorer.controls["preset"].value == ""


def test_a_loaded_trace_gets_its_own_ids_back_after_an_undo():
    model = toy(4, None, tokens=["a", "b", "ab", "c"])
    explorer = explore(dk.generate(model, [0, 1], seed=0, max_new_tokens=3))
    assert move(explorer, prompt="abc").prompt_ids == [2, 3]
    assert move(explorer, prompt="ab").prompt_ids == [0, 1]

"""Looking ahead makes the next move free, stays in the background, and changes nothing."""

import gc
import random
import threading
import weakref
from itertools import count
from unittest.mock import patch

import pytest
import torch
import transformers as tf
from driving import SETTINGS, move, opened, text_of
from helpers import tiny, toy
from mock_server import serving, tokenizer

import decodekit as dk
from decodekit.config.options import Slider
from decodekit_widgets import explore
from decodekit_widgets.session import ahead, knobs, session, spare

pytestmark = pytest.mark.slow

OPEN = {"top_k": 8, "temperature": 1.0, "max_new_tokens": 24, "eos_token_id": None}
FROM = (1, 7, 9)


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(ahead, "_PAUSE", 0)


def rested(explorer):
    assert explorer._session.worker.join(120)
    return explorer


def nudge(explorer, name, shift):
    value = knobs.notch_from(knobs.SLIDERS[name], explorer.controls[name].value, shift)
    return move(explorer, **{name: explorer.controls[name].value if value is None else value})


def was_free(explorer):
    return " 0 model calls" in text_of(explorer, "status")


def tour(explorer, moves, sliders=("temperature", "top_k", "top_p", "repetition_penalty")):
    rng = random.Random(0)
    for _ in range(moves):
        yield nudge(rested(explorer), rng.choice(sliders), rng.choice([-1, 1]))


def held(model, after):
    """Its passes wait at a gate from the one after that many. `reached` says that one does."""
    forward, passes, reached, gate = model.forward, count(), threading.Event(), threading.Event()

    def waiting(*arguments):
        if next(passes) >= after:
            reached.set()
            assert gate.wait(60)
        return forward(*arguments)

    model.forward = waiting
    return reached, gate


MODELS = {
    "function": lambda: toy(eos=None),
    "float32": lambda: dk.load(tiny("llama")),
    "bfloat16": lambda: dk.load(tiny("llama", torch.bfloat16)),
    "t5": lambda: dk.load(tiny("t5")),
}


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
@pytest.mark.parametrize("search", [{}, {"num_return_sequences": 2}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_after_a_pause_a_move_is_free_and_is_what_a_fresh_model_gives(kind, search):
    explorer = opened(MODELS[kind](), FROM, **OPEN | {"max_new_tokens": 8} | search)
    beams = ("repetition_penalty", "length_penalty", "num_beams")
    for trace in tour(explorer, 4, beams) if "num_beams" in search else tour(explorer, 4):
        assert was_free(explorer)
        fresh = dk.generate(MODELS[kind](), list(FROM), trace.settings)
        assert [s.token_ids for s in trace.sequences] == [s.token_ids for s in fresh.sequences]
        for step, other in zip(trace.steps, fresh.steps, strict=True):
            slack = 1e-4 if trace.model.precise else 0
            torch.testing.assert_close(step.logits, other.logits, atol=slack, rtol=0)


def test_the_page_is_the_same_with_it_and_without():
    def pages(explorer):
        panels = ("overview", "detail", "tokens", "origins")
        for _ in tour(explorer, 12):
            yield explorer.code(), *(text_of(explorer, p) for p in panels), was_free(explorer)

    on, off = (list(pages(opened(**OPEN, look_ahead=on))) for on in (True, False))
    assert [page[:-1] for page in on] == [page[:-1] for page in off]
    assert all(page[-1] for page in on)
    assert not all(page[-1] for page in off)


def test_a_move_that_is_ready_takes_no_step(monkeypatch):
    explorer = rested(opened(**OPEN))
    explorer.look_ahead = False
    monkeypatch.setattr(dk.loop.Run, "advance", None)
    assert len(nudge(explorer, "min_p", 1).steps) == 24
    assert explorer.error is None


def test_a_move_that_is_ready_reaches_the_page_in_one_message(monkeypatch):
    monkeypatch.setattr(session, "_GRACE", 0.5)
    explorer, sent = rested(opened(**OPEN)), []
    monkeypatch.setattr(explorer._inspector.board, "_send", lambda m, **_: sent.append(m["state"]))
    nudge(explorer, "temperature", 1)
    rested(explorer)
    assert len(sent) == 1 and {"detail", "origins", "code"} <= set(sent[0])


def test_a_move_that_is_ready_but_held_up_by_a_pass_still_shows_its_table():
    model = toy(eos=None)
    explorer = rested(opened(model, **OPEN))
    drawn = threading.Event()
    explorer._inspector.board.observe(lambda _: drawn.set(), "status")
    with model.cache.lock.claim():
        explorer.controls["temperature"].value = 1.05
        assert drawn.wait(60)
        assert "replayed" in text_of(explorer, "detail")
        assert "updating" in text_of(explorer, "status")
    assert explorer.wait(60) and "replayed" not in text_of(explorer, "detail")


def test_the_slider_that_was_moved_comes_first_and_reaches_further(monkeypatch):
    explorer, order = rested(opened(**OPEN)), []
    ready = explorer._session._results.ready
    monkeypatch.setattr(ready, "keep", lambda trace: order.append(trace.settings))
    move(explorer, top_p=0.5)
    rested(explorer)
    assert {s.top_p for s in order[1:5]} == {0.48, 0.49, 0.51, 0.52}
    assert {s.temperature for s in order[5:-4]} == {0.95, 1.0, 1.05}
    assert {s.top_p for s in order[-4:]} == {0.46, 0.47, 0.53, 0.54}


def test_the_notches_share_their_passes():
    model = toy(40, eos=None)
    rested(opened(model, **OPEN))
    # The text, and then four batches: 19 runs in all.
    assert 24 < model.forward_calls <= 5 * 24


def test_waiting_does_not_wait_for_it():
    reached, gate = held(model := toy(eos=None), after=24)
    explorer = explore(model, [1], **SETTINGS | OPEN)
    assert explorer.wait(60, bands=True)
    assert reached.wait(60)
    assert explorer.wait(0) and explorer.wait(0, bands=True)
    assert "temperature" in explorer.bands
    gate.set()


def interrupt_by_moving(explorer, model):
    explorer.controls["max_new_tokens"].value = 3
    explorer.look_ahead = False


def interrupt_by_switching_off(explorer, model):
    explorer.look_ahead = False


def interrupt_by_closing(explorer, model):
    explorer.close()


def interrupt_by_using_the_model(explorer, model):
    model.cache.lock.claim()  # as each call does, before it waits for the pass in flight


@pytest.mark.parametrize("kind", ["function", "bfloat16"])
@pytest.mark.parametrize(
    "interrupt",
    [
        interrupt_by_moving,
        interrupt_by_switching_off,
        interrupt_by_closing,
        interrupt_by_using_the_model,
    ],
)
def test_it_gives_way_after_the_pass_in_flight(kind, interrupt):
    reached, gate = held(model := MODELS[kind](), after=24)
    explorer = opened(model, FROM, **OPEN)
    assert reached.wait(60)
    interrupt(explorer, model)
    gate.set()
    rested(explorer)
    assert model.forward_calls == 25


def test_a_16_bit_model_gives_way_in_the_middle_of_catching_up():
    model = MODELS["bfloat16"]()
    trace = dk.generate(model, list(FROM), seed=0, **OPEN)
    model.kv_bytes = 0
    dk.generate(model, [4, 5], max_new_tokens=1)  # the KV state is now another prompt's
    calls, forced = model.forward_calls, trace.fork_tokens(20, (trace.token_ids[20] + 1) % 40)
    with (
        pytest.raises(dk.models.lock.Preempted),
        model.cache.lock.in_background(lambda: model.forward_calls >= calls + 3),
    ):
        trace.rerun(forced_token_ids=forced)
    assert model.forward_calls == calls + 3
    fork = trace.rerun(forced_token_ids=forced)
    assert model.forward_calls == calls + 24  # it carries on from where it stopped
    fresh = dk.generate(MODELS["bfloat16"](), list(FROM), fork.settings)
    assert torch.equal(fork.steps[-1].logits, fresh.steps[-1].logits)


@pytest.mark.parametrize(("limit", "value", "most"), [("STEPS", 40, 10), ("SECONDS", 0, 0)])
def test_it_ends_when_its_allowance_is_spent(monkeypatch, limit, value, most):
    monkeypatch.setattr(spare, limit, value)
    rested(opened(model := toy(eos=None), **OPEN))
    assert model.forward_calls <= 24 + most


@pytest.mark.parametrize("rows", [10, 24, 40, 100])
def test_it_keeps_to_the_budget_and_leaves_the_text_on_show_in_the_cache(rows):
    model = toy(eos=None)
    model.cache.max_bytes = rows * (4 * 12 + 512)
    put, cached = model.cache.put, []
    model.cache.put = lambda key, row: put(key, row) or cached.append(weakref.ref(row))
    explorer = rested(opened(model, **OPEN))
    assert (len(cached) > 24) == (rows > 24)
    calls = model.forward_calls
    explorer.trace.rerun()
    assert model.forward_calls == calls or rows < 24
    model.clear_cache()
    gc.collect()
    assert sum(row() is not None for row in cached) == 24  # only the trace on show holds any


@pytest.mark.parametrize("rows", [60, 100])
def test_the_text_on_show_stays_in_a_small_cache_move_after_move(rows):
    model = toy(40, eos=None)
    model.cache.max_bytes = rows * (4 * 40 + 512)
    explorer = opened(model, **OPEN)
    for trace in tour(explorer, 8):
        calls = rested(explorer) and model.forward_calls
        trace.rerun()
        assert model.forward_calls == calls


def test_the_bands_of_a_16_bit_model_wait_for_no_pass():
    reached, gate = held(model := MODELS["bfloat16"](), after=24)
    explorer = opened(model, FROM, **OPEN)
    assert reached.wait(60) and explorer.wait(0, bands=True)
    gate.set()


def retrain(model):
    model.hf_model.lm_head.weight.data.neg_()


def steer(model):
    model.hf_model.lm_head.register_forward_hook(lambda module, inputs, output: -output)


def other_eos(model):
    model.generation_config["eos_token_id"] = list(range(40))


@pytest.mark.parametrize("change", [retrain, steer, other_eos])
def test_what_was_ready_is_not_shown_once_the_model_has_changed(change):
    model, fresh = MODELS["float32"](), MODELS["float32"]()
    explorer = rested(opened(model, FROM))
    before = dk.generate(fresh, list(FROM), **SETTINGS | {"temperature": 0.85})
    change(model)
    change(fresh)
    after = dk.generate(fresh, list(FROM), **SETTINGS | {"temperature": 0.85})
    assert move(explorer, temperature=0.85).token_ids == after.token_ids != before.token_ids


def hooked(hf):
    return hf.lm_head.register_forward_hook(lambda module, inputs, output: -output)


def patched(hf):
    return patch.object(hf.model.layers[0].mlp, "forward", torch.zeros_like)


@pytest.mark.parametrize("meddling", [hooked, patched])
def test_a_pass_that_met_a_passing_change_leaves_nothing_in_the_cache(meddling):
    reached, gate = held(model := MODELS["float32"](), after=24)
    explorer = opened(model, FROM, **OPEN)
    assert reached.wait(60)
    with meddling(model.hf_model):
        gate.set()
        rested(explorer)
    assert (model.forward_calls, model.cache.nbytes) == (25, 0)


def test_a_hook_that_came_and_went_within_a_pass_is_noticed():
    reached, gate = held(model := MODELS["float32"](), after=24)
    explorer = opened(model, FROM, **OPEN)
    assert reached.wait(60)
    hooked(model.hf_model).remove()
    gate.set()
    rested(explorer)
    assert (model.forward_calls, model.cache.nbytes) == (25, 0)


def test_a_model_that_a_pass_would_disturb_is_left_alone():
    config = tiny("llama").config
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    for hf in (tiny("llama").train(), tf.LlamaForCausalLM(config).eval()):
        rested(opened(model := dk.load(hf), FROM, **OPEN))
        assert model.forward_calls == 24


def test_a_users_stage_is_not_run_ahead_and_runs_again_on_going_back():
    banned, model = [3], toy(eos=None)
    stages = [lambda scores: scores.index_fill(-1, torch.tensor(banned), -torch.inf)]
    nudge(explorer := rested(opened(model, **OPEN, stages=stages)), "max_new_tokens", 1)
    assert rested(explorer) and model.forward_calls == 25
    banned[:] = range(11)
    assert set(nudge(explorer, "max_new_tokens", -1).token_ids) == {11}


def test_a_notch_that_fails_is_reported_only_on_going_there():
    model = dk.FunctionModel(lambda ids: [0.0, 1.0, 2.0], 3)
    explorer = rested(opened(model))
    assert explorer.error is None
    assert nudge(explorer, "max_new_tokens", 1) and was_free(explorer)
    nudge(rested(explorer), "no_repeat_ngram_size", 1)
    assert "No token is left" in explorer.error


def test_a_server_is_asked_ahead_only_on_request():
    with serving() as server:
        model = dk.connect(server.url, tokenizer=tokenizer())
        explorer = rested(opened(model, max_new_tokens=8, temperature=1.5))
        assert not explorer.look_ahead and not explorer.controls["look_ahead"].value
        calls = model.forward_calls
        assert calls <= 9
        explorer.look_ahead = True
        rested(explorer)
        assert model.forward_calls > calls
        assert nudge(explorer, "top_k", -1) and was_free(explorer)


def test_the_checkbox_and_the_property_follow_each_other():
    explorer = rested(opened(model := toy(eos=None), **OPEN, look_ahead=False))
    box = explorer.controls["look_ahead"]
    assert (box.value, model.forward_calls) == (False, 24)
    box.value = True
    assert rested(explorer).look_ahead and model.forward_calls > 24
    explorer.look_ahead = False
    assert not box.value


def test_it_needs_threads():
    explorer = opened(threads=False)
    box = explorer.controls["look_ahead"]
    assert (explorer.look_ahead, box.value, box.disabled) == (False, False, True)
    with pytest.raises(ValueError, match="needs threads=True"):
        opened(threads=False, look_ahead=True)
    with pytest.raises(ValueError, match="look_ahead"):
        opened(look_ahead="no")


@pytest.mark.parametrize(
    ("value", "shift", "notch"),
    [(0.8, 1, 0.85), (0.8, -2, 0.7), (0.83, 1, 0.85), (0.83, -1, 0.8), (2, 1, None), (9, -1, 2)],
)
def test_the_next_notch(value, shift, notch):
    assert knobs.notch_from(Slider("", 0, 2, 0.05), value, shift) == notch

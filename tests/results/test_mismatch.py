"""A trace knows its model: other weights draw a warning and a note, and the same draw neither."""

import warnings

import pytest
import torch
from helpers import tiny, toy

import decodekit as dk

PROMPT = [1, 5, 6]
pytestmark = pytest.mark.filterwarnings("error")


def recorded(hf_model, tmp_path=None, compact=False, **settings):
    ids = torch.tensor([PROMPT])
    with dk.record(hf_model) as recording:
        hf_model.generate(input_ids=ids, attention_mask=ids > 0, max_new_tokens=4, **settings)
    if not tmp_path:
        return recording.traces[0]
    recording.traces[0].save(tmp_path / "trace", compact=compact)
    return dk.Trace.load(tmp_path / "trace")


def assert_noticed(trace, cause="other weights"):
    for carry_on in (trace.rerun, lambda: trace.fork(1, 3)):
        with pytest.warns(UserWarning, match=cause) as caught:
            again = carry_on()
        assert again.notes == (str(caught[0].message),) == (trace.model_mismatch(),)
    assert again.rerun().notes == ()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}], ids=str)
def test_weights_changed_in_memory_are_told_from_the_stock_ones(tmp_path, dtype, search):
    tuned = tiny("llama", dtype)
    tuned.model.layers[0].mlp.down_proj.weight.data *= 1.05
    trace = recorded(tuned, tmp_path, **search)
    assert_noticed(trace.with_model(dk.load(tiny("llama", dtype))))
    again = trace.with_model(dk.load(tuned)).rerun()
    assert (again.notes, again.token_ids) == ((), trace.token_ids)


def test_another_dtype_is_named(tmp_path):
    trace = recorded(tiny("llama"), tmp_path).with_model(dk.load(tiny("llama", torch.bfloat16)))
    assert_noticed(trace, "bfloat16 arithmetic, where the trace had float32")


def test_training_on_after_a_run_is_noticed_and_no_stale_logit_is_used():
    hf_model = tiny("llama")
    trace = dk.generate(dk.load(hf_model), PROMPT, seed=0, max_new_tokens=4)
    hf_model.load_state_dict(tiny("llama", seed=1).state_dict())
    assert_noticed(trace)
    fresh = dk.generate(dk.load(tiny("llama", seed=1)), PROMPT, seed=0, max_new_tokens=4)
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(trace.rerun().steps[0].logits, fresh.steps[0].logits)
    assert dk.compare(trace, trace.model).steps[0].raw_divergence > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix"])
def test_adapters_are_part_of_the_model(kind, tmp_path):
    peft = pytest.importorskip("peft")
    task = {"task_type": "CAUSAL_LM"}
    config = {
        "lora": lambda: peft.LoraConfig(init_lora_weights=False, **task),
        "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
        "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
    }[kind]()
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(tiny("llama"), config).eval()
        live, saved = recorded(adapted), recorded(adapted, tmp_path)
    for trace in (live, saved.with_model(dk.load(adapted))):
        again = trace.rerun()
        assert (again.notes, again.token_ids) == ((), trace.token_ids)
    assert_noticed(saved.with_model(dk.load(tiny("llama"))))
    with adapted.disable_adapter():
        assert_noticed(live)
    assert live.rerun().token_ids == live.token_ids


@pytest.mark.parametrize("compact", [False, True])
def test_a_model_with_no_weights_to_read_is_checked_once_by_its_logits(compact, tmp_path):
    dk.generate(toy(400), [1], max_new_tokens=3).save(tmp_path / "trace", compact=compact)
    loaded, same = dk.Trace.load(tmp_path / "trace"), toy(400)
    assert_noticed(loaded.with_model(toy(400, salt=1)))
    trace = loaded.with_model(same)
    assert (trace.rerun().notes, trace.rerun().notes, same.forward_calls) == ((), (), 3)

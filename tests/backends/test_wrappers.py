"""PEFT adapters, torch.compile and offloading, against the wrapper's own `generate`."""

import json
import pickle
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers as tf
from helpers import tiny

import decodekit as dk
from decodekit.analysis import workers

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Position ids are not", "ignore:fan_in_fan_out"),
]

PROMPT = [1, 7, 9, 11, 5]
SHORT = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}
ADAPTERS = {
    "lora": lambda **task: peft.LoraConfig(r=4, init_lora_weights=False, **task),
    "prompt": lambda **task: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
    "prefix": lambda **task: peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
}


def adapted(adapter, base):
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return peft.get_peft_model(base, ADAPTERS[adapter](task_type=task)).eval()


def theirs(hf, prompt=PROMPT, **settings):
    """The new ids, and the logits of each step."""
    ids = torch.tensor([prompt])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    output = hf.generate(
        **inputs, return_dict_in_generate=True, output_logits=True, **SHORT, **settings
    )
    return output.sequences[0, -8:].tolist(), torch.cat(output.logits)


def assert_same(model, hf, atol=0.0):
    trace, (ids, logits) = dk.generate(model, PROMPT, **SHORT), theirs(hf)
    assert trace.token_ids == ids
    ours = torch.stack([step.logits[0] for step in trace.steps])
    torch.testing.assert_close(ours, logits, atol=atol, rtol=0)


def fed(hf):
    """Grows by the number of positions that each pass gives the first layer."""
    widths = []
    layer = next(m for m in hf.modules() if type(m).__name__.endswith(("DecoderLayer", "2Block")))
    layer.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    return widths


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "t5"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_gives_the_logits_and_beams_of_its_own_generate(adapter, kind, dtype):
    hf = adapted(adapter, tiny(kind, dtype))
    assert_same(dk.load(hf), hf)
    assert not torch.equal(theirs(hf)[1], theirs(tiny(kind, dtype))[1])
    beams = dk.generate(dk.load(hf), PROMPT, num_beams=3, **SHORT)
    assert beams.token_ids == theirs(hf, num_beams=3)[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("adapter", [None, *ADAPTERS])
def test_wrappers_keep_the_kv_cache(adapter, compiled):
    hf = adapted(adapter, tiny("llama")) if adapter else tiny("llama")
    widths, hf = fed(hf), torch.compile(hf, backend="eager") if compiled else hf
    assert_same(dk.load(hf), hf)
    assert widths[:8] == [8 if adapter == "prompt" else 5, *[1] * 7]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_batches_forks_and_scores_see_the_adapter(adapter):
    hf = adapted(adapter, tiny("gpt2"))
    model, prompts = dk.load(hf), [PROMPT, [4, 8]]
    traces = dk.generate_batch(model, prompts, **SHORT)
    assert [t.token_ids for t in traces] == [theirs(hf, prompt)[0] for prompt in prompts]
    ids, logits = theirs(hf, [4, 8])
    model, last = dk.load(hf), traces[1].steps[-1].prefixes[0].extend(ids[-1])
    rows = [row.scores() for row in model.cache.rows_along(last)]
    torch.testing.assert_close(torch.stack(rows), logits, atol=1e-4, rtol=0)
    forked = traces[1].fork(2, 30)
    assert forked.token_ids[3:] == theirs(hf, [4, 8, *ids[:2], 30])[0][:5]


def test_an_activated_lora_starts_at_its_invocation():
    config = ADAPTERS["lora"](task_type="CAUSAL_LM", alora_invocation_tokens=[9, 11])
    hf = peft.get_peft_model(tiny("llama"), config).eval()
    assert_same(dk.load(hf), hf, atol=1e-4)


@pytest.mark.parametrize("prompt", [PROMPT, [1, 7]], ids=["invoked", "not invoked"])
def test_an_invocation_in_the_reply_does_not_start_an_activated_lora(prompt):
    config = ADAPTERS["lora"](task_type="CAUSAL_LM", alora_invocation_tokens=[9, 11])
    hf, reply = peft.get_peft_model(tiny("llama"), config).eval(), [4, 9, 11, 6, 6, 6, 6, 6]
    ids, logits = theirs(
        hf, prompt, prefix_allowed_tokens_fn=lambda _, ids: [reply[len(ids) - len(prompt)]]
    )
    assert ids == reply
    for trace in (
        dk.generate(dk.load(hf), prompt, forced_token_ids=reply, **SHORT),
        dk.generate_batch(dk.load(hf), [prompt, [3, *PROMPT]], forced_token_ids=reply, **SHORT)[0],
    ):
        ours = torch.cat([step.logits for step in trace.steps])
        torch.testing.assert_close(ours, logits, atol=1e-4, rtol=0)


def test_virtual_tokens_use_up_context_while_they_are_in_force():
    hf = adapted("prefix", tiny("gpt2"))
    model = dk.load(hf)
    assert model.context_length == 1021
    with hf.disable_adapter():
        model.cache.refresh()
        assert model.context_length == 1024


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_recording_reruns_with_the_adapter_as_it_was(adapter):
    hf, texts = adapted(adapter, tiny("llama")), []
    with dk.record(hf) as recording:
        for context in (nullcontext, hf.disable_adapter, nullcontext):
            with context():
                texts.append(theirs(hf)[0])
                assert recording.traces[-1].rerun().token_ids == texts[-1]
    assert [trace.token_ids for trace in recording.traces] == texts
    assert texts[0] == texts[2] != texts[1] == theirs(tiny("llama"))[0]
    assert recording.notes == []


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_encoder_decoders_recording_reruns_with_the_adapter(adapter):
    hf = adapted(adapter, tiny("t5"))
    with dk.record(hf) as recording:
        ids, logits = theirs(hf)
    again = recording.traces[0].rerun()
    assert (again.token_ids, again.prompt.source) == (ids, tuple(PROMPT))
    torch.testing.assert_close(again.steps[0].logits[0], logits[0])


def test_each_state_of_the_adapters_has_its_own_identity():
    hf = adapted("lora", tiny("llama"))
    hf.add_adapter("other", ADAPTERS["lora"]())
    model = dk.load(hf)
    seen = [model.cache.refresh().weights]
    with hf.disable_adapter():
        seen.append(model.cache.refresh().weights)
    assert model.cache.refresh().weights == seen[0]
    hf.set_adapter("other")
    seen.append(model.cache.refresh().weights)
    hf.base_model.model.model.layers[0].self_attn.q_proj.set_scale("other", 0.5)
    assert len({*seen, model.cache.refresh().weights}) == 4


def saved(folder, adapter, kind="llama"):
    tiny(kind).save_pretrained(folder / "base")
    hf = adapted(adapter, tf.AutoModelForCausalLM.from_pretrained(folder / "base"))
    hf.save_pretrained(folder / "adapter")
    return hf


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapters_folder_loads_on_its_base_and_can_be_cast(tmp_path, adapter):
    hf = saved(tmp_path, adapter)
    tf.GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained(tmp_path / "base")
    model = dk.load(tmp_path / "adapter")
    assert (model.name, model.vocabulary.encode("ab")) == (str(tmp_path / "adapter"), [0, 1])
    assert_same(model, hf)
    assert_same(dk.load(tmp_path, subfolder="adapter"), hf)
    narrow = peft.AutoPeftModelForCausalLM.from_pretrained(model.name, dtype=torch.bfloat16)
    assert_same(model.in_dtype("bfloat16"), narrow)
    assert_same(dk.load(model.name, dtype="bfloat16"), narrow)
    assert_same(dk.load(model.hf_model), hf)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_brings_its_added_tokens(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer = tf.GPT2Tokenizer(vocab={chr(65 + i): i for i in range(42)}, merges=[])
    base.resize_token_embeddings(len(tokenizer))
    hf = adapted("lora", base)
    for part in (hf, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    model = dk.load(tmp_path / "adapter")
    assert model.vocab_size == len(tokenizer) > 40
    assert_same(model, hf)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, "adapter for another model.*no such folder"),
        ({"r": 2}, "Could not load the model"),
        ({"target_modules": ["k_proj"]}, "Could not load the model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, change, cause):
    saved(tmp_path, "lora")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        dk.load(path.parent)


def test_an_adapter_needs_peft_and_torch(tmp_path, monkeypatch):
    saved(tmp_path, "lora")
    with pytest.raises(ValueError, match="is an adapter"):
        dk.load(tmp_path / "adapter", backend="onnx")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match=r"pip install peft$"):
        dk.load(tmp_path / "adapter")


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_sweeps_worker_gets_the_adapter(tmp_path, adapter):
    hf = saved(tmp_path, adapter)
    for model in (dk.load(hf), dk.load(tmp_path / "adapter")):
        assert_same(pickle.loads(pickle.dumps(workers._Handle([model]))).models[0], hf)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_an_offloaded_model_runs_and_keeps_its_identity(kind):
    import accelerate

    model = dk.load(accelerate.cpu_offload(tiny(kind), torch.device("cpu")))
    assert model.hf_model.device.type == "meta"
    assert_same(model, tiny(kind))
    beams = dk.generate(model, PROMPT, num_beams=3, **SHORT)
    assert beams.token_ids == theirs(tiny(kind), num_beams=3)[0]
    assert model.cache.refresh().weights == dk.load(tiny(kind)).cache.identity.weights


def test_a_device_map_can_leave_the_embeddings_on_disk(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    rest = ("model.layers", "model.norm", "model.rotary_emb", "lm_head")
    model = dk.load(
        tmp_path, device_map={"model.embed_tokens": "disk"} | dict.fromkeys(rest, "cpu")
    )
    assert model.hf_model.get_input_embeddings().weight.is_meta
    assert_same(model, tiny("llama"), atol=1e-5)
    assert model.cache.refresh().weights == dk.load(tmp_path).cache.identity.weights
    rebuilt = pickle.loads(pickle.dumps(workers._Handle([model]))).models[0]
    assert rebuilt.hf_model.hf_device_map == model.hf_model.hf_device_map
    with pytest.raises(ValueError, match="offloaded"):
        model.in_dtype("bfloat16")

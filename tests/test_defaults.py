"""Inputs that once gave a wrong answer under the default settings, each with its right one."""

import json
import pickle
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import mock_server
import pandas as pd
import pytest
import torch
import transformers as tf
from driving import move, opened
from helpers import constant, reference, tiny, toy
from mock_server import serving, tokenizer

import decodekit as dk
from decodekit.analysis.futures import growth
from decodekit.analysis.workers import _Handle
from decodekit.tokens import grammar

PROMPT, RUN = [1, 5, 6], {"do_sample": False, "max_new_tokens": 4, "eos_token_id": []}


def logits(model, prompt=PROMPT):
    return torch.cat([step.logits for step in dk.generate(model, prompt, **RUN).steps])


def own_logits(hf, ids):
    with torch.no_grad():
        return hf(torch.tensor([ids])).logits[0, -1]


def steer(hf):
    hf.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1)


def edit_one_row(hf):
    hf.model.layers[1].mlp.down_proj.weight.data[3] *= -1


def swap_two_values(hf):
    row = hf.lm_head.weight.data[7]
    row[[0, 2]] = row[[2, 0]]


def set_a_number(hf):
    hf.model.layers[0].self_attn.scaling *= 3


def stretch_rope(hf):
    hf.model.rotary_emb.inv_freq.data /= 4


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    "change", [steer, edit_one_row, swap_two_values, set_a_number, stretch_rope]
)
def test_any_change_to_a_model_gives_its_new_logits(change, by_name, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = dk.load(tmp_path if by_name else tiny("llama"))
    before = logits(model)[0]
    change(model.hf_model)
    after = logits(model)[0]
    torch.testing.assert_close(after, own_logits(model.hf_model, PROMPT), atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-3)


def test_a_hook_may_change_its_mind_and_an_unchanged_model_keeps_its_cache():
    hf, strength = tiny("llama"), [0.0]
    model = dk.load(hf)
    before, calls = logits(model), model.forward_calls
    assert torch.equal(logits(model), before) and model.forward_calls == calls
    hf.lm_head.register_forward_hook(lambda module, inputs, output: output + strength[0])
    logits(model)
    strength[0] = 2.0
    torch.testing.assert_close(logits(model), before + 2)


def test_a_users_hook_sees_no_pass_from_looking_ahead():
    hf, passes = tiny("llama"), []
    hf.register_forward_hook(lambda *_: passes.append(1))
    explorer = opened(dk.load(hf), PROMPT, eos_token_id=[], max_new_tokens=5)
    move(explorer, temperature=1.5)
    for thread in threading.enumerate():
        if thread.name == "decodekit":
            thread.join(60)
    assert len(passes) == 10


@pytest.mark.slow
@pytest.mark.parametrize("change", [steer, edit_one_row, set_a_number])
def test_workers_refuse_a_model_that_was_changed_in_memory(change, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = dk.load(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert model.hf_model.config.vocab_size == 40  # to look at it changes nothing
        assert len(dk.sweep(model, [PROMPT], [{}], 2, executor=pool, progress=False)) == 2
        change(model.hf_model)
        with pytest.raises(ValueError, match="use threads"):
            dk.sweep(model, [PROMPT], [{}], 2, executor=pool, progress=False)


def connect(server, **options):
    return dk.connect(server.url, tokenizer=tokenizer(), **options)


def test_other_weights_at_the_same_url_are_noticed(monkeypatch):
    with serving() as server:
        model, old = connect(server), mock_server.logits
        trace = dk.generate(model, PROMPT, **RUN)
        monkeypatch.setattr(mock_server, "logits", lambda ids: old(ids).flip(0))
        fresh = dk.generate(connect(server), PROMPT, **RUN).token_ids
        assert dk.generate(model, PROMPT, **RUN).token_ids == fresh != trace.token_ids
        assert "is not the model" in trace.model_mismatch()


def test_no_pickle_holds_the_key_but_a_worker_is_given_it():
    with serving() as server:
        model = connect(server, api_key="s3cret")
        tree = dk.futures(model, PROMPT, top_k=2, max_new_tokens=2)
        for holder in (model, model.vocabulary, tree):
            assert b"s3cret" not in pickle.dumps(holder)
        server.seen.clear()
        dk.generate(pickle.loads(pickle.dumps(_Handle([model]))).models[0], PROMPT, **RUN)
        assert {key for _, _, key in server.seen} == {"Bearer s3cret"}


def test_one_short_reply_from_a_server_has_no_lasting_effect():
    with serving() as server:
        model = connect(server)
        dk.generate(model, [9], **RUN)
        server.faults += [None, lambda handler: handler.complete({"prompt": PROMPT, "logprobs": 2})]
        trace = dk.generate(model, PROMPT, **RUN)
        assert [step.stored[0].entries for step in trace.steps[1:]] == [20] * 3


def test_a_rate_is_as_uncertain_as_its_few_prompts_make_it():
    def interval(passes):
        cases = [(f"p{p}", s, passes(p, s)) for p in range(4) for s in range(64)]
        rows = pd.DataFrame(cases, columns=["prompt", "seed", "ok"])
        rows = rows.assign(cell="a", text=rows.seed.astype(str), logprob=-1.0, length=1)
        summary = dk.summarize(rows, resamples=10).iloc[0]
        return round(summary.ok_low, 2), round(summary.ok_high, 2)

    assert interval(lambda prompt, seed: prompt < 2) == (0.15, 0.85)  # Wilson's, for 2 of 4
    assert interval(lambda prompt, seed: seed % 2 == 0) == (0.44, 0.56)


@pytest.mark.slow
def test_a_16_bit_sweeps_row_is_what_generate_gives():
    model, prompts = dk.load(tiny("llama", torch.bfloat16)), [[1, 5], [1, 7, 8, 9]]
    rows = dk.sweep(model, prompts, {"top_k": [5, 20]}, 3, max_new_tokens=16, progress=False)
    for row in rows.itertuples():
        settings = {"top_k": row.top_k, "seed": row.seed, "max_new_tokens": 16}
        own = dk.generate(dk.load(model.hf_model), row.prompt, **settings).sequences[0]
        assert (own.token_ids, own.logprob) == (row.token_ids, row.logprob)


def test_a_short_run_with_a_far_limit_is_kept_whole():
    model = dk.FunctionModel(lambda ids: [50.0 * (len(ids) > 3)] + [0.0] * 999, 1000, 0)
    trace = dk.generate(model, [1], preset="llama.cpp", repetition_penalty=1.1, seed=0)
    assert (trace.plan.max_steps, trace.finish_reason) == (65_536, "eos")
    assert trace.approximate_steps == []


def test_a_stable_range_knows_that_a_stop_string_waits_for_min_new_tokens():
    model = dk.FunctionModel(
        lambda ids: [9.0 * (i == len(ids) % 3) for i in range(4)], 4, 3, tokens=list("ab.$")
    )
    trace = dk.generate(model, [0], preset="vllm", stop_strings=".", min_new_tokens=3, seed=0)
    low, high = dk.stable_range(trace, "min_new_tokens", range(12))
    same = [n for n in range(12) if trace.rerun(min_new_tokens=n).text == trace.text]
    assert list(range(low, high + 1)) == same == [2, 3, 4]


def reply(tokens, listed):
    def entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    content = [entry(*own) | {"top_logprobs": [entry(*e) for e in listed(own)]} for own in tokens]
    message = {"role": "assistant", "content": "".join(token for token, _ in tokens)}
    choice = {"index": 0, "message": message, "logprobs": {"content": content}}
    return {
        "object": "chat.completion",
        "model": "m",
        "choices": [choice | {"finish_reason": "length"}],
    }


@pytest.mark.parametrize(
    ("listed", "logprob", "rank"),
    [
        (lambda own: [own], -3.0, None),  # vLLM lists the chosen token first, wherever it ranks
        (lambda own: [("b", -1.0)], -3.0, None),
        (lambda own: [own], -0.1, 1),  # it leaves too little for any other to be likelier
    ],
)
def test_a_reply_with_one_alternative_invents_no_rank(listed, logprob, rank):
    assert dk.from_response(reply([("a", logprob)], listed)).summaries()[0].rank == rank


def test_a_logged_reply_costs_its_entries_and_not_a_vocabulary(monkeypatch):
    def listed(own):
        return [own, *((f" {i}", -4.0 - i / 4) for i in range(19))]

    logged, request = reply([("a", -0.5)] * 5, listed), {"temperature": 0.7, "top_p": 0.9}
    request |= {"presence_penalty": 0.5, "messages": [{"role": "user", "content": "Hi"}]}
    dk.from_response(logged, request).to_frame()  # so that its modules are loaded
    monkeypatch.setattr(torch, "full", None)  # which is how a row is spread over the vocabulary
    tracemalloc.start()
    frame = dk.from_response(json.dumps(logged), request).to_frame()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame.raw_prob.round(3).tolist() == [0.607] * 5
    assert peak < 2**19


def test_forced_tokens_and_a_long_limit_are_not_cut():
    forced = [3, 4] * 20
    assert dk.generate(toy(), [1], forced_token_ids=forced).token_ids == forced
    assert dk.generate(toy(), [1], preset="internlm", forced_token_ids=forced).token_ids == forced
    for source in ({"max_new_tokens": 131_072}, {"n_predict": 131_072, "n_probs": 0}):
        settings = dk.read_settings(source)
        assert dk.generate(constant([0.0, 99.0], 1), [0], settings).plan.max_steps == 131_072
    with pytest.raises(ValueError, match="at most"):
        dk.read_settings({"max_new_tokens": 2**31})


def test_a_call_with_token_types_of_zero_is_run_again_as_it_was(tmp_path):
    hf, ids = tiny("gpt2"), torch.tensor([PROMPT])
    with dk.record(hf) as recording:
        hf.generate(ids, token_type_ids=torch.zeros_like(ids), max_new_tokens=8, do_sample=False)
    (trace,) = recording.traces
    trace.save(tmp_path / "trace")
    for again in (trace.rerun(), dk.Trace.load(tmp_path / "trace").with_model(trace.model).rerun()):
        assert (again.token_ids, again.notes) == (trace.token_ids, ())
    assert trace.rerun(prompt=PROMPT).token_ids != trace.token_ids


def test_a_schema_in_openais_wrapper_constrains_the_text():
    pytest.importorskip("llguidance")
    model = toy(4, 3, tokens=["1", "2", "x", "$"])
    assert dk.generate(model, [0], json_schema={"name": "n", "schema": {"const": 21}}).text == "21"


def test_a_failure_of_llguidance_in_mid_run_gives_its_reason(monkeypatch):
    llg = pytest.importorskip("llguidance")
    matcher, tight = llg.LLMatcher, llg.LLParserLimits(step_max_items=3)

    def limited(tokenizer, name, source):
        rule = matcher.grammar_from_json_schema(source)
        return matcher(tokenizer, rule, log_level=0, limits=tight)

    monkeypatch.setattr(grammar, "_matcher", limited)
    model = toy(6, 5, tokens=["[", "]", "1", ",", "[[", "$"])
    with pytest.raises(ValueError, match=r"llguidance could not go on.*items"):
        dk.generate(model, [0], json_schema={"type": "array", "minItems": 9}, seed=0)


def test_an_interrupt_of_futures_marks_only_what_is_proven(monkeypatch):
    model, child = toy(4, scale=1.0), growth.Growth._child
    exact = dk.futures(model, [1], 999, max_new_tokens=3).to_frame().token_ids.tolist()
    proven = set()
    for allowed in range(40):
        calls = iter(range(allowed))

        def interrupted(*arguments, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return child(*arguments)

        monkeypatch.setattr(growth.Growth, "_child", interrupted)
        with pytest.warns(UserWarning, match="Interrupted"):
            tree = dk.futures(model, [1], 999, max_new_tokens=3)
        assert [list(r.branch.prefix.output()) for r in tree.rows[: tree.proven]] == exact[
            : tree.proven
        ]
        proven.add(tree.proven)
    assert max(proven) > 1


def test_a_minimax_model_forks_and_searches_beams():
    config = tf.MiniMaxConfig(
        **{"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "block_size": 4},
        **{"num_local_experts": 2, "num_experts_per_tok": 1, "initializer_range": 0.3},
    )
    torch.manual_seed(0)
    hf = tf.MiniMaxForCausalLM(config).eval()
    trace = dk.generate(dk.load(hf), PROMPT, **RUN)
    assert [trace.token_ids] == reference(
        hf, PROMPT, do_sample=False, max_new_tokens=4, eos_token_id=None
    )[0]
    for other in (trace.fork(1, 9), trace.rerun(num_beams=3)):
        for step in other.steps:
            wanted = torch.stack([own_logits(hf, prefix.ids()) for prefix in step.prefixes])
            torch.testing.assert_close(step.logits, wanted, atol=1e-3, rtol=0)

"""`compare(...).cause`, with a difference of each kind planted."""

import copy
import math

import pytest
import torch
import transformers as tf

import decodekit as dk

TOKENS = [f" w{i}" for i in range(30)]
GREEDY = {"do_sample": False, "max_new_tokens": 8}


def model(shift=0.0, **options):
    def logits(ids):
        generator = torch.Generator().manual_seed(hash(ids) % 2**31)
        row, nudge = torch.randn(2, len(TOKENS), generator=generator)
        return 2 * row + 9 + shift * nudge

    return dk.FunctionModel(logits, len(TOKENS), tokens=TOKENS, **options)


OWN = model()


def run(source=OWN, prompt=" w1 w2", **settings):
    return dk.generate(source, prompt, **GREEDY | settings)


def logged(trace, reason="length", with_request=True, **request):
    """The run as a hosted API would report it, opened with the usual model and prompt."""

    def entry(d, i):
        return {"token": TOKENS[i], "logprob": math.log(d.raw.probs[i])}

    rows = [(step.distribution(), step.token_id) for step in trace.steps]
    content = [
        entry(d, i) | {"top_logprobs": [entry(d, j) for j in d.raw.best(8)]} for d, i in rows
    ]
    choice = {"text": trace.text, "logprobs": {"content": content}, "finish_reason": reason}
    reply = {"choices": [choice], "usage": {"prompt_tokens": len(trace.prompt_ids)}}
    request = {"prompt": " w1 w2", "temperature": 0} | request
    return dk.from_response(reply, request if with_request else None, OWN)


def test_equal_runs_have_no_cause():
    for b in (run(), model(), {"max_trace_bytes": 0}, run(model(1e-5)), logged(run())):
        comparison = dk.compare(run(), b)
        assert (comparison.cause, comparison.parts_at, comparison.evidence) == (None, None, ())


def test_a_reply_is_carried_on_by_the_model_that_gave_it():
    assert logged(run()).model_mismatch() is None
    assert "is not the model" in logged(run(model(1.0))).model_mismatch()


PLANTED = {
    "prompt": ({"prompt": " w7 w1 w2"}, "a read 3 prompt tokens and b 2"),
    "weights": ({"source": model(1.0)}, "before any setting"),
    "settings": ({"logit_bias": {3: 50}}, "logit_bias is ((3, 50.0),) in a and () in b"),
}


@pytest.mark.parametrize("as_reply", [False, True])
@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_difference_is_named_with_its_evidence(cause, as_reply, tmp_path):
    changes, evidence = PLANTED[cause]
    a = run(**changes)
    if as_reply:
        a = logged(a, logit_bias=changes.get("logit_bias"))
    a.save(tmp_path / "a")
    for own in (a, dk.Trace.load(tmp_path / "a")):
        comparison = dk.compare(own, run())
        assert comparison.cause == dk.compare(run(), own).cause == cause
        assert f"cause: {cause}" in repr(comparison) and evidence in repr(comparison)


def test_the_first_cause_is_blamed_and_later_ones_are_listed():
    comparison = dk.compare(run(model(1.0), presence_penalty=-9.0), run(do_sample=True, seed=0))
    assert [line.split(":")[0] for line in comparison.evidence] == ["weights", "settings"]
    assert dk.compare(run(model(1.0), " w3 w2"), run()).cause == "prompt"


def test_other_random_numbers_are_noise():
    a, b = (run(do_sample=True, top_k=5, seed=seed) for seed in (1, 2))
    assert "noise: the logits are the same, but the seeds are 1 and 2." in dk.compare(a, b).evidence
    reply = logged(a, temperature=1, top_k=5)
    assert dk.compare(reply, b).cause == dk.compare(reply, OWN).cause == "noise"
    assert dk.compare(reply, b.rerun(temperature=0.5)).cause == "settings"


def test_a_tie_that_rounding_decides_is_noise():
    rows = ([5.0, 5.0001, 0.0], [5.0001, 5.0, 0.0])
    a, b = (run(dk.FunctionModel(lambda ids, row=row: row, 3), [0]) for row in rows)
    assert dk.compare(a, b).cause == "noise"


def test_a_setting_that_cannot_act_is_not_blamed():
    a, b = run(do_sample=True, seed=1), run(do_sample=True, seed=2, min_p=1e-12)
    assert dk.compare(a, b).cause == "noise"


def test_a_setting_that_only_the_server_knows_is_found():
    comparison = dk.compare(logged(run(presence_penalty=-9.0)), run())
    assert comparison.cause == "settings"
    assert "its server applied a setting of its own" in comparison.evidence[0]


def test_with_no_request_only_a_token_that_b_rules_out_is_blamed_on_settings():
    def alone(trace):
        return logged(trace, with_request=False)

    sampled = run(do_sample=True, seed=1)
    assert dk.compare(alone(sampled), run()).cause == "settings"
    assert dk.compare(alone(sampled), sampled.rerun(seed=2)).cause == "noise"
    assert dk.compare(alone(run(prompt=" w7 w1 w2")), run()).cause == "prompt"
    with pytest.raises(ValueError, match="prompt is unknown"):
        dk.compare(alone(sampled), OWN)


@pytest.mark.parametrize("changes", [{"max_new_tokens": 3}, {"num_beams": 30}])
def test_lengths_and_searches_are_settings(changes):
    comparison = dk.compare(run(), run(**changes))
    assert comparison.cause == "settings" and next(iter(changes)) in comparison.evidence[0]


def test_a_reply_that_stops_with_no_entry_for_its_eos_is_not_blamed_on_its_limit():
    b = run(do_sample=True, seed=1)
    reply = logged(b.rerun(max_new_tokens=3), "stop", temperature=1, max_tokens=50)
    comparison = dk.compare(reply, b)
    assert (comparison.parts_at, comparison.cause) == (3, "noise")


def test_a_difference_that_changes_no_token_is_only_mentioned():
    comparison = dk.compare(run(max_new_tokens=1), model(0.05))
    assert comparison.cause is None
    assert comparison.evidence[0].startswith("The runs do not part, although before any setting")


def test_between_greedy_runs_a_filter_is_not_blamed():
    biased = run(preset="llama.cpp", logit_bias={3: 50})
    (evidence,) = dk.compare(run(), biased).evidence
    assert evidence.startswith("settings: logit_bias is () in a and ((3, 50.0),) in b; b's greedy")
    (evidence,) = dk.compare(biased, run()).evidence
    assert "top_k" not in evidence and "min_p" not in evidence


def test_entries_taken_after_the_temperature_are_a_matter_of_reporting():
    def sampled(source):
        return logged(run(source, do_sample=True, seed=3), temperature=0.7)

    sharpened = dk.FunctionModel(lambda ids: OWN.fn(ids) / 0.7, len(TOKENS), tokens=TOKENS)
    comparison = dk.compare(sampled(sharpened), run(do_sample=True, temperature=0.7, seed=4))
    assert comparison.cause == "reporting" and "slope of 1.43" in comparison.evidence[0]
    damaged = dk.compare(sampled(model(1.0)), run(do_sample=True, temperature=0.7, seed=4))
    assert damaged.cause == "weights"


@pytest.mark.parametrize(("name", "value"), [("sliding_window", 4), ("rope_theta", 50.0)])
def test_a_config_that_differs_is_named(name, value):
    def mistral(**changes):
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
        config = tf.MistralConfig(vocab_size=40, eos_token_id=None, **shape, **heads, **changes)
        torch.manual_seed(0)
        return dk.load(tf.MistralForCausalLM(config).eval())

    comparison = dk.compare(*(run(mistral(**c), range(3, 15)) for c in ({}, {name: value})))
    assert comparison.cause == "weights"
    assert f"The weights are the same, and the configs differ: {name} is" in comparison.evidence[0]


def test_a_model_that_computes_otherwise_from_some_position_on():
    late = model(3.0)
    drifting = dk.FunctionModel(
        lambda ids: (late if len(ids) > 6 else OWN).fn(ids), len(TOKENS), tokens=TOKENS
    )
    assert "computes differently from position 6 on" in dk.compare(run(), run(drifting)).evidence[0]


def test_the_order_of_stages_is_blamed_and_an_idle_filter_is_not():
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.6}
    for seed in range(4):
        comparison = dk.compare(run(seed=seed, **settings), {"preset": "llama.cpp"})
        assert comparison.cause == "settings" and "min_p" not in comparison.evidence[0]
        assert "temperature comes before top_p in a" in comparison.evidence[0]


def test_of_several_settings_only_the_one_that_moves_the_flip_is_blamed():
    b = run(logit_bias={3: 50}, presence_penalty=1e-3, no_repeat_ngram_size=7)
    [evidence] = dk.compare(run(), b).evidence
    assert "logit_bias" in evidence and "penalty" not in evidence and "ngram" not in evidence


@pytest.mark.parametrize("is_one_object", [False, True])
def test_a_users_stage_with_another_number_is_blamed(is_one_object):
    class Boost(tf.LogitsProcessor):
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, input_ids, scores):
            return scores + self.amount * (torch.arange(len(TOKENS)) == 3)

    a = run(stages=[boost := Boost(0.5)])
    if is_one_object:
        boost.amount = 5.5
    comparison = dk.compare(a, run(stages=[boost if is_one_object else Boost(5.5)]))
    assert comparison.cause == "settings"
    assert "Boost.amount is 0.5 in a and 5.5 in b" in comparison.evidence[0]


def test_a_reply_that_ended_on_a_stop_string_has_not_parted():
    stop = TOKENS[run().token_ids[4]]
    own = run(stop_strings=stop)
    assert dk.compare(logged(own, "stop", stop=[stop]), own).cause is None


def test_the_size_of_a_difference_in_weights_is_given():
    slight, gross = (repr(dk.compare(run(), run(model(shift)))) for shift in (0.1, 3.0))
    assert "The difference is small" in slight and "The difference is very large" in gross


def test_another_models_text_is_unexplained():
    text = dk.from_text(OWN, " w1 w2", run(model(9.0)).text, False, preset="vllm", temperature=0)
    assert dk.compare(text, run()).cause == "unexplained"


@pytest.mark.parametrize("prompt", ["The old ship", "She opened the door and", "In 1914, the"])
def test_a_model_against_itself_in_bfloat16_parts_by_rounding(distil, prompt):
    half = dk.load(copy.deepcopy(distil.hf_model).bfloat16(), distil.tokenizer)
    comparison = dk.compare(*(run(own, prompt, max_new_tokens=32) for own in (distil, half)))
    assert comparison.cause == "noise"
    assert f"bfloat16 decides step {comparison.parts_at}. There" in comparison.evidence[0]

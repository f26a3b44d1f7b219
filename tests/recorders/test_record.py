"""Recorded traces against what transformers itself returned."""

import pytest
import torch
import transformers as tf
from helpers import DISTILGPT2, FLAN, tiny

import decodekit as dk

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_record")

ONE = {"input_ids": torch.tensor([[1, 7, 9, 7]]), "attention_mask": torch.ones(1, 4).long()}
LEFT = torch.tensor([[0, 0, 0, 1, 8], [1, 7, 9, 7, 30], [0, 1, 22, 5, 6]])
BATCH = {"input_ids": LEFT, "attention_mask": (LEFT != 0).long()}
ENDS = {"eos_token_id": [2, 11, 17, 23]}  # enough of them that rows end at different steps
MODES = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "bans": {
        "bad_words_ids": [[5], [7, 9]],
        "suppress_tokens": [3, 4],
        "begin_suppress_tokens": [8],
        "forced_eos_token_id": 2,
        "min_length": 7,
    },
    "sampling": {"do_sample": True, "temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    "filters": {
        "do_sample": True,
        "top_h": 0.9,
        "typical_p": 0.9,
        "epsilon_cutoff": 0.01,
        "eta_cutoff": 0.02,
    },
    "samples": {"do_sample": True, "num_return_sequences": 4},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "long beams": {"num_beams": 4, "length_penalty": 2.0, "early_stopping": "never"},
    "hasty beams": {"num_beams": 2, "early_stopping": True, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 3, "do_sample": True, "top_k": 20, "num_return_sequences": 2},
}


def run(hf_model, inputs=ONE, tokenizer=None, seed=0, **options):
    """(traces, output), after checking that recording changes neither the output nor the RNG."""

    def generate():
        torch.manual_seed(seed)
        wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        output = hf_model.generate(**inputs, **{"max_new_tokens": 8} | wanted | options)
        return output, torch.get_rng_state()

    plain, plain_state = generate()
    with dk.record(hf_model, tokenizer) as recording:
        output, state = generate()
    assert torch.equal(output.sequences, plain.sequences)
    assert all(map(torch.equal, output.scores + output.logits, plain.scores + plain.logits))
    assert torch.equal(state, plain_state)
    return recording.traces, output


def assert_matches(traces, output):
    """Tokens, the scores behind each token, and each beam's score."""
    sequences = [(trace, sequence) for trace in traces for sequence in trace.sequences]
    assert len(sequences) == len(output.sequences)
    beams = "beam_indices" in output
    new = output.beam_indices.shape[1] if beams else len(output.scores)
    for i, (trace, sequence) in enumerate(sequences):
        ids, returned = sequence.token_ids, output.sequences[i, -new:].tolist()
        assert returned[: len(ids)] == ids
        assert len(set(returned[len(ids) :])) <= 1
        for t, row in enumerate(sequence.rows):
            d, theirs = trace.steps[t].distribution(row), output.beam_indices[i, t] if beams else i
            drawn_from = [r for r in (d.raw, *d.stages) if r.name != "greedy"][-1]
            torch.testing.assert_close(drawn_from.scores, output.scores[t][theirs])
        if beams:
            assert sequence.score == pytest.approx(float(output.sequences_scores[i]), abs=1e-5)


def names(trace):
    return [stage.name for stage in trace.stages]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("mode", MODES)
def test_a_trace_holds_what_generate_computed_and_returned(kind, mode):
    (trace,), output = run(tiny(kind), **MODES[mode], **ENDS)
    assert_matches([trace], output)
    assert (trace.engine, trace.notes, trace.prompt_ids) == ("transformers", (), [1, 7, 9, 7])
    assert torch.equal(trace.steps[0].logits[0], output.logits[0][0])
    assert not any(step.effects for step in trace.steps)
    if not trace.settings.sampling:
        assert trace.rerun().token_ids == trace.token_ids


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "penalties"])
def test_a_padded_batch_gives_one_trace_per_prompt_without_the_padding(kind, mode):
    traces, output = run(tiny(kind), BATCH, **MODES[mode], **ENDS)
    assert_matches(traces, output)
    assert [trace.prompt_ids for trace in traces] == [[1, 8], [1, 7, 9, 7, 30], [1, 22, 5, 6]]
    if kind == "llama" and not traces[0].settings.sampling:
        assert [trace.rerun().token_ids for trace in traces] == [t.token_ids for t in traces]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("do_sample", [False, True])
def test_tied_beams_fall_as_they_did_in_transformers(seed, do_sample):
    def coarse(input_ids, scores):
        return scores.round()

    options = {"num_beams": 5, "num_return_sequences": 5, "logits_processor": [coarse]}
    assert_matches(*run(tiny("gpt2", seed=seed), BATCH, do_sample=do_sample, **options, **ENDS))


def test_beams_that_only_fill_places_are_left_out():
    (trace,), output = run(tiny("t5"), num_beams=3, forced_bos_token_id=9, num_return_sequences=3)
    assert_matches([trace], output)
    assert [c.token_id for c in trace.steps[0].beams] == [9]


def test_recorded_beams_have_the_fates_and_margins_of_a_native_search():
    (trace,), _ = run(tiny("gpt2"), num_beams=3, **ENDS)
    ours, native = trace.to_frame(), trace.rerun().to_frame()
    exact = ["step", "parent", "token_id", "fate"]
    assert ours[exact].equals(native[exact])
    assert ours.margin.tolist() == pytest.approx(native.margin.tolist(), abs=1e-4)


def test_a_fork_of_a_sampled_trace_keeps_the_recorded_tokens():
    (trace,), _ = run(tiny("gpt2"), do_sample=True, min_new_tokens=8)
    assert trace.fork(4, 33).token_ids[:5] == [*trace.token_ids[:4], 33]


def test_half_precision_is_recorded_exactly():
    assert_matches(*run(tiny("llama", torch.bfloat16), do_sample=True, top_k=5, temperature=0.7))


class BanInPlace(tf.LogitsProcessor):
    def __init__(self, token_id):
        self.token_id, self.calls = token_id, 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        scores[:, self.token_id] = -torch.inf
        return scores


def test_processors_that_work_in_place_become_named_stages_and_spare_the_raw_logits():
    hf_model = tiny("gpt2")
    first, second = hf_model(**ONE).logits[0, -1].topk(2).indices.tolist()
    bans = [BanInPlace(first), BanInPlace(second)]
    (trace,), output = run(hf_model, logits_processor=bans, repetition_penalty=1.01)
    assert_matches([trace], output)
    d = trace.steps[0].distribution()
    assert names(trace) == ["repetition_penalty", "BanInPlace", "BanInPlace_2", "greedy"]
    assert (d.removed_by(first), d.removed_by(second)) == ("BanInPlace", "BanInPlace_2")
    assert d.raw.keep.all()
    assert bans[0].calls == 2 * len(trace.steps)  # once unrecorded and once recorded
    assert trace.rerun().token_ids == trace.token_ids


def test_a_random_processor_keeps_its_recorded_effect():
    def jitter(input_ids, scores):
        return scores.add_(torch.randn_like(scores))

    traces, output = run(tiny("gpt2"), BATCH, logits_processor=[jitter], do_sample=True)
    assert_matches(traces, output)
    assert names(traces[0]) == ["jitter", "top_k"]


def test_a_processor_that_takes_a_settings_place_switches_that_setting_off():
    mine = tf.RepetitionPenaltyLogitsProcessor(3.0)
    (trace,), output = run(
        tiny("gpt2"), logits_processor=[mine], repetition_penalty=1.1, suppress_tokens=[4]
    )
    assert_matches([trace], output)
    assert names(trace) == ["RepetitionPenaltyLogitsProcessor", "suppress_tokens", "greedy"]
    assert trace.rerun().token_ids == trace.token_ids


UNMODELLED = {
    "sequence_bias": [[[9], 4.0], [[9, 9], -3.0]],
    "encoder_repetition_penalty": 1.7,
    "encoder_no_repeat_ngram_size": 1,
    "exponential_decay_length_penalty": (2, 1.5),
    "prefix_allowed_tokens_fn": lambda prompt, ids: list(range(10 * prompt, 10 * prompt + 15)),
    "remove_invalid_values": True,
    "renormalize_logits": True,
    "watermarking_config": tf.WatermarkingConfig(bias=3.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNMODELLED)
def test_built_in_processors_with_no_stage_are_recorded_in_place_and_run_again(name):
    beams = 1 if name == "encoder_repetition_penalty" else 2
    options = {name: UNMODELLED[name], "num_beams": beams, "suppress_tokens": [13]}
    traces, output = run(tiny("llama"), BATCH, **options)
    assert_matches(traces, output)
    assert name in names(traces[0])
    assert [trace.rerun().token_ids for trace in traces] == [t.token_ids for t in traces]


def test_guidance_is_recorded_but_refuses_to_run_again():
    (trace,), output = run(tiny("gpt2"), guidance_scale=2.0, repetition_penalty=1.2)
    assert_matches([trace], output)
    assert names(trace) == ["guidance_scale", "repetition_penalty", "greedy"]
    assert "keeps state" in trace.notes[0]
    with pytest.raises(ValueError, match="guidance_scale"):
        trace.rerun()


def test_a_stage_that_differs_is_named_and_its_real_output_is_kept(monkeypatch):
    monkeypatch.setattr(tf.TemperatureLogitsWarper, "__call__", lambda self, ids, x: x * 3)
    with pytest.warns(UserWarning, match="temperature differs from its replay, first at step 0"):
        (trace,), output = run(tiny("gpt2"), do_sample=True, temperature=0.9, top_p=0.8)
    assert_matches([trace], output)
    assert len(trace.notes) == 1


def test_another_choice_among_tied_tokens_is_kept_and_noted_without_a_warning(monkeypatch):
    def level(input_ids, scores):
        return torch.zeros_like(scores)

    def keep_lower_ids(self, input_ids, scores):  # torch's own choice depends on the CPU
        size = scores.shape[-1]
        return scores.masked_fill(torch.arange(size) >= self.top_p * size, -torch.inf)

    monkeypatch.setattr(tf.TopPLogitsWarper, "__call__", keep_lower_ids)
    options = {"do_sample": True, "top_k": 0, "top_p": 0.49, "logits_processor": [level]}
    (trace,), output = run(tiny("gpt2"), **options)
    assert_matches([trace], output)
    assert trace.notes == (
        "Tokens tied at top_p's cut. Running this again may keep others of them.",
    )


def test_a_ban_that_sees_the_padding_is_reported_for_the_padded_prompts_only():
    with pytest.warns(UserWarning, match="no_repeat_ngram_size differs .* sees the padding"):
        traces, output = run(tiny("gpt2"), BATCH, no_repeat_ngram_size=1, num_beams=2)
    assert_matches(traces, output)
    assert [bool(trace.notes) for trace in traces] == [True, False, True]


def test_a_custom_criterion_ends_only_its_own_row():
    def second_row(input_ids, scores):
        return (torch.arange(3) == 1) & (input_ids.shape[1] == 8)

    traces, output = run(tiny("gpt2"), BATCH, stopping_criteria=[second_row], min_new_tokens=8)
    assert_matches(traces, output)
    ends = [(len(trace.steps), trace.finish_reason) for trace in traces]
    assert ends == [(8, "length"), (3, "stop"), (8, "length")]
    assert "second_row" in traces[1].notes[0]


def test_tokens_returned_after_a_stop_are_reported():
    def first_row(input_ids, scores):
        return torch.arange(3) == 0

    with pytest.warns(UserWarning, match="returned tokens that this trace lacks"):
        traces, _ = run(
            tiny("gpt2"), BATCH, stopping_criteria=[first_row], eos_token_id=None, do_sample=True
        )
    assert [len(trace.token_ids) for trace in traces] == [1, 8, 8]


def test_filler_beams_are_reported_and_left_out():
    options = {"prefix_allowed_tokens_fn": lambda prompt, ids: [9], "num_return_sequences": 2}
    with pytest.warns(UserWarning, match="filler"):
        (trace,), _ = run(tiny("gpt2"), num_beams=2, **options)
    assert [sequence.token_ids for sequence in trace.sequences] == [[9] * 8]


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_end_a_real_trace_where_generate_ended(real, beams):
    model = real(DISTILGPT2)
    inputs = dict(model.tokenizer("The capital of France is", return_tensors="pt"))
    stop = tf.StopStringCriteria(model.tokenizer, [" of"])
    call = {"stopping_criteria": [stop], "num_beams": beams, "length_penalty": 1 / beams**9}
    (trace,), output = run(model.hf_model, inputs, model.tokenizer, **call)
    assert_matches([trace], output)
    returned = model.tokenizer.decode(output.sequences[0, 5:])
    assert (trace.text + " of", trace.finish_reason) == (returned, "stop")
    assert trace.prompt.given == "The capital of France is"
    assert trace.rerun().token_ids == trace.token_ids


@pytest.mark.parametrize(("stop", "crosses"), [("keeper,", True), (",", False), (", who", False)])
def test_a_stop_string_that_begins_in_the_prompt_is_noted(real, stop, crosses):
    model = real(DISTILGPT2)
    inputs = dict(model.tokenizer("Well, who? The lighthouse keeper", return_tensors="pt"))
    inputs["prefix_allowed_tokens_fn"] = lambda _, ids: [508 if ids[-1] == 11 else 11]  # ", who"
    criteria = [tf.StopStringCriteria(model.tokenizer, [stop])]
    (trace,), _ = run(model.hf_model, inputs, model.tokenizer, stopping_criteria=criteria)
    assert trace.finish_reason == "stop"
    assert any("began in the prompt" in note for note in trace.notes) == crosses
    assert (trace.rerun().token_ids != trace.token_ids) == crosses
    if crosses:
        with pytest.raises(ValueError, match="began in the prompt"):
            dk.stable_range(trace, "max_new_tokens", [8, 9])


def test_a_real_encoder_decoder_batch_is_recorded_and_runs_again(real):
    model = real(FLAN)
    prompts = ["Translate to German: Good morning", "Is fire hot?"]
    inputs = dict(model.tokenizer(prompts, padding=True, return_tensors="pt"))
    traces, output = run(model.hf_model, inputs, model.tokenizer, num_beams=3, max_new_tokens=5)
    assert_matches(traces, output)
    texts = model.tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    assert [trace.text for trace in traces] == texts
    assert [trace.prompt.given for trace in traces] == prompts
    assert traces[1].rerun().text == texts[1]


def test_recorded_effects_survive_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tf.TemperatureLogitsWarper, "__call__", lambda self, ids, x: x * 3)
    options = {"temperature": 0.9, "logits_processor": [BanInPlace(5)], "renormalize_logits": True}
    with pytest.warns(UserWarning, match="temperature differs"):
        (trace,), output = run(tiny("gpt2"), do_sample=True, num_beams=2, **options)
    trace.save(tmp_path / "trace.safetensors")
    opened = dk.Trace.load(tmp_path / "trace.safetensors")
    assert_matches([opened], output)
    assert (opened.engine, opened.notes) == ("transformers", trace.notes)

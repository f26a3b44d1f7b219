import math
import warnings

import pytest
import torch
from helpers import SMOL, constant, tiny, toy

import decodekit as dk

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")

PRESETS = [None, "transformers", "vllm", "llama.cpp", "ctranslate2", "internlm"]


def find(trace, kind):
    return next((finding for finding in dk.diagnose(trace) if finding.kind == kind), None)


def cured(trace, kind):
    """The finding, once its suggestion has been seen to remove it."""
    finding = find(trace, kind)
    assert finding, dk.diagnose(trace)
    assert find(trace.rerun(**finding.suggestion), kind) is None
    return finding


def run(model, prompt=(1,), **settings):
    return dk.generate(model, list(prompt), **{"seed": 0, "max_new_tokens": 12} | settings)


def cycle(size=30):
    """Likes to go 3, 4, 5, 3, 4, 5 and so on."""

    def logits(ids):
        scores = toy(size, scale=0.5).fn(ids)
        scores[3 + (ids[-1] - 2) % 3] = 8.0
        return scores

    return dk.FunctionModel(logits, size)


def ends_after(count, **options):
    """Counts upwards from 3, and then prefers EOS (id 2) to anything else."""

    def logits(ids):
        done = sum(i > 2 for i in ids) >= count
        return [0, 0, 9.0 if done else -9.0] + [8.0 if i == len(ids) % 40 else 0 for i in range(40)]

    return dk.FunctionModel(logits, 43, 2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause", "alarm"),
    [
        ({"preset": "transformers"}, "do_sample=False (transformers default)", False),
        ({"temperature": 0, "top_p": 0.9}, "greedy because of temperature=0.0", True),
        ({"preset": "transformers", "temperature": 0.7}, "(transformers default)", True),
        ({"top_k": 1}, "top_k=1 leaves only one token", True),
        ({"top_k": 1, "top_p": 0.01, "temperature": 0.001}, "top_k=1", True),
        ({"top_k": 1, "do_sample": False}, "greedy", True),
        ({"preset": "ctranslate2"}, "top_k=1 (ctranslate2 default)", False),
        ({"preset": "ctranslate2", "temperature": 0.7}, "top_k=1 (ctranslate2 default)", True),
        ({"top_p": 0.01}, "top_p=0.01", True),
        ({"min_p": 1}, "min_p=1.0", True),
        ({"temperature": 0.001}, "temperature=0.001 leaves other tokens hardly a chance", True),
        ({"allowed_token_ids": [5]}, "allowed_token_ids", True),
        ({"stages": [lambda scores, history: scores * 1e4]}, "the stage lambda", True),
    ],
)
@pytest.mark.parametrize("size", [12, 80])
def test_a_text_that_never_varies_is_traced_to_its_cause(settings, cause, alarm, size):
    trace = run(toy(size, eos=None), **settings)
    finding = cured(trace, "no_variation")
    assert cause in finding.message
    assert (finding.alarm, finding.steps) == (alarm, tuple(range(12)))
    assert trace.rerun(**finding.suggestion, seed=1).text != trace.rerun(**finding.suggestion).text


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": -2, "min_p": 1},
        {"logit_bias": {7: 20}, "top_p": 0.01},
        {"temperature": 0.001, "top_p": 0.9},
    ],
)
def test_a_stage_that_only_reweighs_is_not_said_to_cut_and_the_filter_is_eased_too(settings):
    finding = cured(run(toy(80, eos=None, scale=0.5), **settings), "no_variation")
    assert f"but {next(iter(settings))}" in finding.message
    assert "only one token" not in finding.message


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": False},
        {"temperature": 0},
        {"preset": "transformers", "seed": None},
        {"preset": "llama.cpp", "temperature": -1, "min_p": 1},
    ],
)
def test_deliberate_greedy_search_is_not_told_that_it_never_varies(settings):
    assert find(run(toy(eos=None), **settings), "no_variation") is None


def test_settings_are_not_blamed_for_a_model_that_is_certain():
    assert find(run(constant([0.0, -math.inf]), top_k=1, max_new_tokens=3), "no_variation") is None


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("sampling", [False, True])
def test_a_loop_gets_a_remedy_that_its_engine_has(preset, sampling):
    trace = run(cycle(), [5], preset=preset, do_sample=sampling, top_k=3, max_new_tokens=24)
    finding = cured(trace, "loop")
    assert finding.alarm
    assert "“·3·4·5” comes" in finding.message
    assert finding.steps[0] == 0


@pytest.mark.parametrize(
    ("ids", "steps"),
    [
        ([1, 3] + [4] * 8, range(2, 10)),
        ([1, 3] + [4] * 7, None),
        ([4] * 8 + [1, 3], None),
        ([4] * 16 + [1, 3], range(16)),
        ([0, *range(1, 9), *range(1, 9)], range(1, 17)),
        ([1, 2, 3, 4, 1, 2, 3, 4, 1], None),
    ],
)
def test_a_repeat_is_a_loop_once_it_is_long_enough(ids, steps):
    model = dk.FunctionModel(lambda seen: torch.eye(9)[ids[len(seen) - 1]], 9)
    finding = find(run(model, do_sample=False, max_new_tokens=len(ids)), "loop")
    assert (finding and finding.steps) == (steps and tuple(steps))


def test_forced_tokens_are_not_judged_as_choices():
    assert dk.diagnose(run(toy(eos=None, scale=9), forced_token_ids=range(12))) == []


def test_a_loop_in_a_forced_or_scored_text_is_found():
    model, looping = toy(eos=None), [7] + [4, 5] * 5
    finding = cured(run(model, forced_token_ids=looping, max_new_tokens=11), "loop")
    assert finding.suggestion["forced_token_ids"] == [7, 4, 5]
    [scored] = dk.diagnose(dk.score(model, [1], looping))
    assert (scored.message, scored.steps) == (finding.message, tuple(range(1, 11)))
    assert dk.diagnose(dk.score(model, [1], looping[:5])) == []


@pytest.mark.parametrize(
    ("settings", "suggestion", "alarm"),
    [
        ({"repetition_penalty": 1.5}, {"penalize_prompt": False}, True),
        ({"repetition_penalty": 1.5, "preset": "vllm"}, {"repetition_penalty": 1.0}, True),
        ({"repetition_penalty": 1.5, "num_beams": 2, "logit_bias": {2: -30}}, None, True),
        ({"suppress_tokens": 2, "logit_bias": {2: -5}}, None, True),
        ({"min_new_tokens": 9}, {"min_new_tokens": 0}, False),
        ({"stages": [lambda scores, history: scores - 5 * (torch.arange(43) == 2)]}, None, True),
    ],
)
def test_a_stage_that_demotes_eos_is_named(settings, suggestion, alarm):
    trace = run(ends_after(3), [2], do_sample=False, **settings)
    finding = cured(trace, "eos_suppressed")
    assert (finding.steps[0], finding.alarm) == (3, alarm)
    assert suggestion in (None, finding.suggestion)
    assert len(trace.rerun(**finding.suggestion).token_ids) < len(trace.token_ids)


def test_an_engines_own_ban_on_eos_is_cured_by_leaving_the_engine():
    finding = cured(run(ends_after(0), preset="internlm"), "eos_suppressed")
    assert "the stage ban_first_eos ruled it out" in finding.message


@pytest.mark.parametrize(("eos", "wanted", "alarm"), [(0, [0, 2], True), (None, [2], False)])
def test_an_end_token_that_is_not_listed_is_named(eos, wanted, alarm):
    trace = run(ends_after(3), do_sample=False, eos_token_id=eos)
    finding = cured(trace, "eos_suppressed")
    assert (finding.steps[0], finding.alarm) == (3, alarm)
    assert finding.suggestion == {"eos_token_id": wanted}
    assert trace.rerun(**finding.suggestion).finish_reason == "eos"


@pytest.mark.parametrize(("name", "ends"), [("<|eot_id|>", True), ("<unk>", False)])
def test_the_end_of_a_chat_turn_is_known_by_name_without_the_model(name, ends, tmp_path):
    tokens = ["</s>", "a", name]
    model = dk.FunctionModel(lambda ids: [0, 1, len(ids)], 3, 0, bos_token_id=2, tokens=tokens)
    run(model, do_sample=False).save(tmp_path / "trace")
    finding = find(dk.Trace.load(tmp_path / "trace"), "eos_suppressed")
    assert (finding and finding.suggestion) == ({"eos_token_id": [0, 2]} if ends else None)


def test_eos_that_merely_lost_a_draw_was_not_suppressed():
    trace = run(constant([0.1, 0, 0, 0], eos=0), seed=1, temperature=2)
    assert len(trace.token_ids) > 1
    assert find(trace, "eos_suppressed") is None


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"max_new_tokens": 5}, "after 5 tokens by max_new_tokens=5"),
        ({"max_length": 5}, "after 4 tokens by max_length=5"),
        ({}, "after 32 tokens by the default length limit"),
        ({"preset": "internlm"}, "max_length=20 (internlm default)"),
        ({"max_new_tokens": 5, "forced_eos_token_id": 2}, "max_new_tokens=5"),
    ],
)
def test_a_text_that_was_cut_off_names_the_limit(settings, limit):
    finding = cured(dk.generate(ends_after(35), [1], do_sample=False, **settings), "truncated")
    assert limit in finding.message
    assert not finding.alarm


def test_a_full_context_is_an_alarm():
    trace = run(ends_after(6, context_length=20), [1] * 18, do_sample=False)
    finding = cured(trace, "truncated")
    assert "context (20 tokens)" in finding.message
    assert finding.alarm


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"do_sample": False, "temperature": 0.5, "top_p": 0.5}, {"temperature", "top_p"}),
        ({"length_penalty": 2}, {"length_penalty"}),
        ({"preset": "llama.cpp", "mirostat": 2, "dry_multiplier": 1, "dry_base": 3}, None),
        ({"max_length": 50, "max_new_tokens": 3}, {"max_length", "max_new_tokens"}),
    ],
)
def test_dropping_inert_settings_leaves_the_text_alone(settings, names):
    trace = run(toy(eos=None), **settings)
    finding = cured(trace, "inert_setting")
    assert finding.alarm
    assert set(finding.suggestion) == (names or {"dry_multiplier", "dry_base"})
    assert trace.rerun(**finding.suggestion).text == trace.text


def test_a_default_that_acts_unseen_is_a_note():
    trace = run(constant([-i / 1e4 for i in range(100)]), preset="transformers", do_sample=True)
    finding = cured(trace, "hidden_default")
    assert "defaults of transformers add top_k=50. That moves 50% of the" in finding.message
    assert (finding.suggestion, finding.alarm) == ({"top_k": 0}, False)


def test_a_models_config_counts_as_hidden():
    model = toy(eos=None)
    model.generation_config["repetition_penalty"] = 3.0
    finding = cured(run(model, preset="transformers"), "hidden_default")
    assert "The model's config adds repetition_penalty=3.0" in finding.message


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "transformers"},
        {"preset": "transformers", "do_sample": True, "top_k": 50},
        {"preset": "transformers", "do_sample": True, "min_p": 0.8},
        {"preset": "llama.cpp", "temperature": 0},
    ],
)
def test_a_default_that_changes_nothing_or_was_passed_is_not_hidden(settings):
    assert find(run(toy(100), **settings), "hidden_default") is None


@pytest.mark.parametrize("preset", PRESETS)
def test_draws_from_the_far_tail_are_an_alarm_when_frequent(preset):
    model = constant([9.0, 8.5, 8.0] + [0.0] * 60)
    wide = {"min_p": 0, "top_p": 1} if preset == "llama.cpp" else {}
    trace = run(
        model, preset=preset, do_sample=True, temperature=2, top_k=0, **wide, max_new_tokens=40
    )
    finding = cured(trace, "tail_draw")
    assert finding.steps == tuple(t for t, i in enumerate(trace.token_ids) if i > 2)
    assert finding.alarm


def test_one_unlucky_draw_is_a_note():
    model = constant([0.0, math.log(0.005)])
    traces = (run(model, seed=seed) for seed in range(99))
    finding = cured(next(trace for trace in traces if 1 in trace.token_ids), "tail_draw")
    assert "choice number 2, with 0.5%" in finding.message
    assert not finding.alarm


def test_a_rare_token_that_a_ban_left_or_a_stage_forced_is_not_a_tail_draw():
    assert find(run(constant([20.0, 0, -99], eos=2), preset="internlm"), "tail_draw") is None
    assert find(run(constant([20.0, 0, 0]), suppress_tokens=0), "tail_draw") is None


@pytest.mark.parametrize(("gap", "lead"), [(0, "tied with “·1”"), (1e-3, "beat “·1” by 0.001")])
def test_pinning_a_near_tie_makes_the_text_survive_a_nudge(gap, lead):
    def model(nudge):
        return dk.FunctionModel(lambda ids: [gap, nudge if len(ids) == 3 else -5, -9], 3)

    trace = run(model(0), do_sample=False, max_new_tokens=4)
    finding = cured(trace, "near_tie")
    assert (finding.steps, finding.alarm, lead in finding.message) == ((2,), False, True)
    nudged = trace.with_model(model(0.01))
    assert nudged.rerun().text != trace.text == nudged.rerun(**finding.suggestion).text


def test_a_tie_does_not_matter_when_both_tokens_can_be_drawn():
    assert find(run(constant([0.0, 0.0])), "near_tie") is None


@pytest.mark.parametrize("preset", [None, "transformers"])
def test_beams_that_differ_only_at_the_end_have_collapsed(preset):
    model = dk.FunctionModel(lambda ids: [3.0, 0, 0, 0] if len(ids) < 11 else [0, 0.1, 0.2, 0.3], 4)
    trace = run(model, num_beams=3, num_return_sequences=3, preset=preset)
    finding = cured(trace, "beam_collapse")
    assert (finding.steps[:10], finding.alarm) == (tuple(range(10)), True)
    assert not find(trace.rerun(num_return_sequences=1), "beam_collapse").alarm
    assert find(run(constant([3.0, 0, 0]), num_beams=3, max_new_tokens=3), "beam_collapse") is None


def test_counts_of_one_and_two_read_as_english():
    model = dk.FunctionModel(lambda ids: [3.0, 0, 0, 0] if len(ids) < 11 else [0, 0.1, 0.2, 0.3], 4)
    for beams, words in ((2, "Both finished beams share"), (3, "All 3 finished beams share")):
        assert find(run(model, num_beams=beams), "beam_collapse").message.startswith(words)
    short = run(ends_after(3), do_sample=False, max_new_tokens=1)
    assert "after 1 token by" in find(short, "truncated").message
    text = dk.from_text(constant([5.0, 0]), [0], " 1", False, do_sample=False)
    assert "at step 0, yet it is in the text. The" in find(text, "ignored_setting").message


def test_more_room_for_a_constraint_leaves_no_idle_length_limit():
    pytest.importorskip("llguidance")
    model = constant([0, 1.0, 0], 2, tokens=["a", "b", "</s>"])
    trace = dk.generate(model, [0], regex="b{9}", max_length=4, do_sample=False)
    finding = cured(trace, "constraint_unfinished")
    assert finding.suggestion == {"max_new_tokens": 256, "max_length": None}
    assert find(trace.rerun(**finding.suggestion), "inert_setting") is None


def test_a_sampled_run_that_ends_by_itself_has_no_finding():
    for seed in range(20):
        assert dk.diagnose(run(toy(), seed=seed, top_p=0.95, max_new_tokens=200)) == []


def test_alarms_come_first_and_diagnosing_neither_warns_nor_runs_the_model():
    trace = run(cycle(), preset="transformers")
    trace.model.clear_cache()
    calls = trace.model.forward_calls
    with warnings.catch_warnings(action="error"):
        findings = dk.diagnose(trace)
    assert [(f.kind, f.alarm) for f in findings] == [("loop", True), ("no_variation", False)]
    assert str(findings[0]).endswith("Try no_repeat_ngram_size=4.")
    assert trace.model.forward_calls == calls


def test_a_run_with_no_steps_has_no_finding_and_a_text_is_not_a_trace():
    assert dk.diagnose(dk.stream(toy(), [1], preset="llama.cpp").trace) == []
    with pytest.raises(ValueError, match="Expected a Trace, not str"):
        dk.diagnose("some text")


def test_a_recorded_call_is_diagnosed_and_cured():
    hf_model = tiny("gpt2")
    with dk.record(hf_model) as recording:
        hf_model.generate(torch.tensor([[1, 5]]), do_sample=True, top_k=1, max_new_tokens=6)
    assert cured(recording.traces[0], "no_variation").alarm


def test_ordinary_runs_of_a_real_model_raise_no_alarm(distil):
    prompts = ["The keeper saw", "Once upon a time", "In 1990, the government"]
    for settings in ({}, {"temperature": 0.8, "top_p": 0.95}):
        for trace in dk.generate_batch(distil, prompts, seed=7, max_new_tokens=24, **settings):
            assert {(f.kind, f.alarm) for f in dk.diagnose(trace)} <= {("truncated", False)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("no_variation", {"top_k": 1, "max_new_tokens": 6}),
        ("loop", {"do_sample": False}),
        ("loop", {"preset": "llama.cpp", "temperature": 0}),
        ("tail_draw", {"temperature": 1.8, "max_new_tokens": 12}),
        ("truncated", {"top_k": 20, "max_new_tokens": 4}),
    ],
)
def test_suggestions_cure_a_real_model(distil, kind, settings):
    trace = dk.generate(distil, "The keeper saw", seed=0, **{"max_new_tokens": 24} | settings)
    assert cured(trace, kind).suggestion


def test_a_penalty_on_the_chat_templates_eos_is_found_in_a_real_model(real):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris"},
    ]
    trace = dk.generate(
        real(SMOL), messages, do_sample=False, repetition_penalty=1.5, max_new_tokens=3
    )
    assert "because the prompt contains it" in cured(trace, "eos_suppressed").message

"""json_schema and regex, against llguidance itself and against brute force."""

import json
import re
import sys
import warnings
from functools import partial
from itertools import product

import pytest
import torch
from helpers import FLAN, SMOL, constant, toy

import decodekit as dk
from decodekit.engines.snippets import snippet
from decodekit_widgets import show

llguidance = pytest.importorskip("llguidance")

WORDS = ["a", "b", "<eos>", "ab", " "]
PIECES = ["{", "}", "<eos>", '"', "n", ":", " ", "\n", "1", "2", ",", "x"]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 12}},
    "required": ["n"],
    "additionalProperties": False,
}
SEARCHES = [{}, {"top_k": 1}, {"num_beams": 3}, {"num_beams": 2, "stochastic_beams": True}]
PRESETS = [{"preset": name} for name in ("transformers", "vllm", "llama.cpp", "ctranslate2")]


@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES + PRESETS, ids=str)
def test_every_search_and_preset_keeps_to_the_rule(search):
    for seed in range(4):
        trace = dk.generate(
            toy(tokens=PIECES, salt=seed), [1], json_schema=SCHEMA, seed=seed, **search
        )
        assert trace.finish_reason == "eos"
        assert json.loads(trace.text)["n"] in (1, 2, 11, 12)
        trace = dk.generate(toy(5, tokens=WORDS), [1], regex="[ab]{2} [ab]", seed=seed, **search)
        assert re.fullmatch("[ab]{2} [ab]", trace.text)


def test_futures_under_a_pattern_are_as_worked_out_by_hand():
    model = constant([0.0] * 5, 2, tokens=WORDS)
    found = dk.futures(model, [0], top=99, regex=re.compile("[ab]{1,2}")).group(str)
    wanted = {"ab": 1 / 3 + 1 / 9} | dict.fromkeys(["a", "b", "aa", "ba", "bb"], 1 / 9)
    assert found.prob.to_dict() == pytest.approx(wanted)


def test_it_is_named_as_the_cause_with_the_mass_that_it_removed():
    d = (
        dk.generate(constant([0.0] * 5, 2, tokens=WORDS), [0], regex="[ab]+")
        .steps[0]
        .distribution()
    )
    assert [d.removed_by(i) for i in range(5)] == [None, None, "regex", None, "regex"]
    assert d.removed_mass("regex") == pytest.approx(0.4)


def test_whitespace_is_bounded_unless_the_schema_frees_it():
    spacey = constant([9.0 * piece.isspace() for piece in PIECES], 2, tokens=PIECES)
    trace = dk.generate(spacey, [0], json_schema=SCHEMA, do_sample=False)
    assert (trace.text, trace.finish_reason) == ('{"n": 1}', "eos")
    free = trace.rerun(json_schema=SCHEMA | {"x-guidance": {"whitespace_flexible": True}})
    assert free.finish_reason == "length"
    assert dk.diagnose(free)[0].kind == "constraint_unfinished"


def test_a_saved_trace_replays_with_no_llguidance_and_reruns_with_it(tmp_path, monkeypatch):
    model = toy(tokens=PIECES)
    trace = dk.generate(model, [1], json_schema=json.dumps(SCHEMA, indent=2), top_p=0.9, seed=0)
    trace.save(tmp_path / "trace")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "llguidance", None)
        loaded = dk.Trace.load(tmp_path / "trace")
        assert loaded.to_frame().equals(trace.to_frame())
        assert dk.diagnose(loaded) == dk.diagnose(trace)
        grid = [0.5, 0.8, 1.0]
        assert dk.stable_range(loaded, "top_p", grid) == dk.stable_range(trace, "top_p", grid)
    assert json.loads(loaded.settings.json_schema) == SCHEMA
    assert loaded.with_model(model).rerun().token_ids == trace.token_ids


def test_a_forced_token_and_a_cut_off_structure_are_found_and_a_willing_model_is_not():
    def kinds(logits, **settings):
        trace = dk.generate(constant(logits, 2, tokens=WORDS), [0], seed=0, **settings)
        return {f.kind: f for f in dk.diagnose(trace) if f.kind.startswith("constraint")}

    forced = kinds([9.0, 0, 9.0, 0, 0], regex="a b")["constraint_forced"]
    assert (forced.steps, forced.alarm) == ((1, 2), True)
    assert "regex forced “·”, to which the model gave under 0.01%" in forced.message
    assert kinds([0.0] * 5, regex="a b") == {}
    cut = kinds([0.0] * 5, regex="a{6}", max_new_tokens=3)["constraint_unfinished"]
    assert kinds([0.0] * 5, regex="a{6}", **cut.suggestion) == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": "[" * 100_000}, "not JSON"),
        ({"json_schema": {"type": "strin"}}, "Invalid type: strin"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "not supported: .*uniqueItems"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": re.compile("a", re.I)}, "flags"),
        ({"regex": "a" * 2**21}, "the limit is"),
        ({"regex": "a", "json_schema": SCHEMA}, "Give only one"),
        ({"regex": "a", "eos_token_id": None}, "needs an eos_token_id"),
        ({"regex": "abc"}, "No token is left at step 0: regex"),
        ({"regex": "a", "forced_token_ids": [0], "min_new_tokens": 2}, "step 1: regex and min_new"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_rule_is_refused_with_its_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        dk.generate(toy(5, tokens=WORDS), [1], **settings)


@pytest.mark.parametrize(
    "call",
    [dk.generate, dk.futures, partial(dk.generate, num_beams=2)],
    ids=["run", "tree", "beams"],
)
def test_a_forced_token_that_breaks_the_rule_is_named(call):
    named = "step 2: regex does not allow “b” (id 1), which was forced at step 1."
    with pytest.raises(ValueError, match=re.escape(named)):
        call(toy(5, tokens=WORDS), [1], regex="a+", forced_token_ids=[0, 1, 0])


def test_copied_code_and_the_table_carry_the_rule():
    trace = dk.generate(toy(tokens=PIECES), [1], json_schema=SCHEMA, seed=0)
    assert f"json_schema={SCHEMA}," in snippet(trace)
    assert f"'json_schema': {SCHEMA}," in snippet(trace, "llama.cpp")
    assert f"structured_outputs=StructuredOutputsParams(json={SCHEMA})," in snippet(trace, "vllm")
    assert "is left out" in snippet(trace, "transformers")
    assert "json_schema" not in snippet(trace.rerun(json_schema=None), "llama.cpp")
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    for request, engine in [
        ({"json_schema": SCHEMA}, "llama.cpp"),
        ({"response_format": wrapped}, "openai"),
        ({"extra_body": {"structured_outputs": {"json": SCHEMA}}}, "vllm"),
    ]:
        with warnings.catch_warnings(action="error"):
            assert dk.read_settings(request, engine).json_schema == trace.settings.json_schema
    share = 1 - trace.steps[0].distribution().raw.probs[0]
    assert f"JSON schema removed {share:.1%} of the" in show(trace)._inspector.detail.html


def test_the_masks_are_those_of_llguidance_on_a_real_tokenizer(real):
    from llguidance.hf import from_tokenizer
    from llguidance.torch import allocate_token_bitmask, fill_next_token_bitmask

    model, pattern = real(SMOL), r"The planet [A-Z][a-zé]{3,8} has \d{1,2} moons\."
    trace = dk.generate(model, "Tell me about a planet.", regex=pattern, seed=0)
    assert re.fullmatch(pattern, trace.text)
    grammar = llguidance.LLMatcher.grammar_from_regex(pattern)
    matcher = llguidance.LLMatcher(from_tokenizer(model.tokenizer), grammar)
    for step in trace.steps:
        fill_next_token_bitmask(matcher, bits := allocate_token_bitmask(1, model.vocab_size))
        allowed = (bits[0, :, None] >> torch.arange(32) & 1).flatten().bool()
        assert torch.equal(step.distribution().final.keep, allowed)
        matcher.consume_token(step.token_id)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "a{9}", "forced_eos_token_id": 2}, "the length ran out after 3 tokens."),
        ({"regex": "aba", "stop_strings": "b"}, "a stop string ended it first."),
        ({"regex": "aaa", "forced_token_ids": [0, 2]}, "a forced token broke it."),
        ({"regex": "aaa"}, None),
    ],
)
def test_a_text_is_unfinished_exactly_when_it_does_not_satisfy_its_rule(settings, cause):
    model = constant([1.0, 0, 0], 2, tokens=["a", "b", "<e>"])
    findings = dk.diagnose(dk.generate(model, [0], max_new_tokens=3, seed=0, **settings))
    messages = [f.message for f in findings if f.kind == "constraint_unfinished"]
    assert messages == ([f"The text does not satisfy regex: {cause}"] if cause else [])


def test_a_side_with_no_token_left_has_nothing_in_common_with_the_other():
    model = constant([1.0, 0, 0], 2, tokens=["a", "b", "<e>"])
    trace = dk.generate(model, [0], do_sample=False, max_new_tokens=3)
    assert [step.divergence for step in dk.compare(trace, {"regex": "b+"}).steps[1:]] == [1, 1]


def test_a_pattern_that_looks_like_a_list_is_reopened_as_text():
    model = constant([1.0, 0, 0], 2, tokens=["1", "2", "<e>"])
    rows = dk.sweep(model, ["1"], {"regex": ["[12]"]}, samples=1, progress=False)
    assert dk.reopen(model, rows.iloc[0]).settings.regex == "[12]"


@pytest.mark.parametrize("rule", [{"regex": "yes|no"}, {"json_schema": {"type": "boolean"}}])
def test_a_tokenizer_that_starts_every_text_with_a_space_can_spell_forced_text(rule):
    trace = dk.generate(dk.load(FLAN), "Is Paris in France?", seed=0, **rule)
    assert trace.text in ("yes", "no", "true", "false")


@pytest.mark.parametrize("pattern", [r"\b[ab ]{1,3}\b", r"^\ba ?|b? \b$", r"(?i)\bA[ b]\b"])
def test_a_word_boundary_at_either_end_means_what_it_does_to_python(pattern):
    model = constant([0.0] * 4, 2, tokens=["a", "b", "<eos>", " "])
    found = dk.futures(model, [0], top=99, regex=pattern).to_frame()
    texts = ("".join(t) for size in range(5) for t in product("ab ", repeat=size))
    assert set(found.text) == {text for text in texts if re.fullmatch(pattern, text)}

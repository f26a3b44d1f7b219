"""`infer_settings` on texts whose settings are known."""

import json
import math
from urllib.request import Request, urlopen

import pytest
import torch
from helpers import SMOL, constant

import decodekit as dk

SIZE = 300
TOKENS = [f" w{i}." for i in range(SIZE)]


def logits(ids):
    """Steps differ in how open they are, as a real model's do."""
    generator = torch.Generator().manual_seed(hash(ids) % 2**31)
    return 4 + (1.5 + 2 * torch.rand(1, generator=generator)) * torch.randn(
        SIZE, generator=generator
    )


MODEL = dk.FunctionModel(logits, SIZE, tokens=TOKENS)


def written(count=1000, **settings):
    options = {"do_sample": True, "seed": 0, "max_new_tokens": 50} | settings
    return dk.generate(MODEL, [1], num_return_sequences=count // 50, **options)


def missed(result, settings):
    truth = {"temperature": 1, "top_k": math.inf, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    truth |= settings
    return [name for name, (low, high) in result.ranges.items() if not low <= truth[name] <= high]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"temperature": 1.2, "top_k": 12},
        {"temperature": 0.9, "top_p": 0.85},
        {"temperature": 1.0, "min_p": 0.02, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_truth_is_in_the_ranges_and_is_the_first_explanation(settings):
    result = dk.infer_settings(written(**settings))
    low, high = result.ranges["temperature"]
    assert missed(result, settings) == [] and high - low <= 0.3 and result.findings == ()
    best = {name: getattr(result.settings, name) for name in settings}
    assert best == pytest.approx(settings, rel=0.15)
    assert result.to_frame().query("not may_be_off").index.difference(settings).empty


def texts(trace, **stated):
    return [dk.from_text(MODEL, [1], s.text, False, **stated) for s in trace.sequences]


@pytest.mark.slow
def test_stated_settings_that_the_text_rules_out_are_a_finding():
    trace = written(500, temperature=0.7, top_k=8)
    assert dk.infer_settings(texts(trace, temperature=0.7, top_k=8)).findings == ()
    [finding] = dk.infer_settings(texts(trace, temperature=1.4, top_k=8)).findings
    assert "temperature is 1.4" in finding.message and "top_k" not in finding.message


def test_a_greedy_text_cannot_tell_what_made_it_so():
    trace = dk.generate(MODEL, [1], do_sample=False, max_new_tokens=40)
    result = dk.infer_settings(texts(trace, temperature=1.0))
    assert result.settings.temperature == 0 and "cannot tell" in repr(result)
    assert "every token is the best one" in result.findings[0].message


def test_a_likely_draw_that_a_penalty_would_make_the_best_token_rules_nothing_out():
    model = constant([2.0, 1.9])  # the prompt's token leads, and the other has 47.5%

    def findings(**stated):
        return dk.infer_settings(dk.from_text(model, [0], " 1", False, **stated)).findings

    assert findings(temperature=1.0, repetition_penalty=1.0) == ()
    for cut in ({"top_k": 1}, {"top_p": 0.5}, {"min_p": 0.95}):
        [finding] = findings(temperature=1.0, repetition_penalty=1.0, **cut)
        assert "repetition_penalty is off" in finding.message


def test_a_few_tokens_cannot_tell_the_temperature():
    result = dk.infer_settings(written(50, temperature=1.0, top_k=3, max_new_tokens=8))
    assert missed(result, {"top_k": 3}) == [] and "cannot tell the temperature" in repr(result)


@pytest.mark.parametrize(
    ("traces", "words"),
    [
        ([], "no tokens"),
        ("a text", "from_text"),
        (dk.generate(MODEL, [1], num_beams=2, max_new_tokens=2), "Beam search"),
    ],
    ids=["none", "text", "beams"],
)
def test_bad_input_is_refused(traces, words):
    with pytest.raises(ValueError, match=words):
        dk.infer_settings(traces)


def test_a_real_servers_own_default_shows_in_its_texts(llama_server, real):
    """The request names only a temperature. llama-server adds top-k 40, top-p and min-p."""

    def text(prompt, seed):
        body = {"prompt": prompt, "temperature": 1.2, "n_predict": 100, "seed": seed}
        request = Request(f"{llama_server}/completion", json.dumps(body).encode())
        with urlopen(request) as reply:
            content = json.load(reply)["content"]
        return dk.from_text(real(SMOL), prompt, content, False, preset="vllm", temperature=1.2)

    prompts = ["Once upon a time, in a small", "The history of the bicycle begins"]
    result = dk.infer_settings(text(prompts[seed % 2], seed) for seed in range(8))
    assert missed(result, {"temperature": 1.2, "top_k": 40, "top_p": 0.95, "min_p": 0.05}) == []
    assert not result.to_frame().may_be_off[["top_k", "top_p", "min_p"]].all()
    assert result.findings and "temperature" not in result.findings[0].message

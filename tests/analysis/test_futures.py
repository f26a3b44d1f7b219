"""Futures, spellings and pivots against brute force, and against many seeds."""

import itertools
import math
import re
import tracemalloc
from collections import Counter

import pytest
import torch
from helpers import constant, tiny, toy, tree
from scipy import stats

import decodekit as dk
from decodekit import plots
from decodekit.analysis.futures.search import begin, finish, until_proven
from decodekit.analysis.futures.tree import Futures
from decodekit.stages.temperature import Temperature

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")

WORDS = ["a", "b", "<eos>", "ab", " "]
SETTINGS = [
    {},
    {"temperature": 0.6, "top_p": 0.8},
    {"repetition_penalty": 1.5, "min_new_tokens": 2},
    {"stop_strings": "ab"},
    {"mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 1.0, "forced_token_ids": [1]},
    {"preset": "llama.cpp", "xtc_probability": 0.4, "dry_multiplier": 1.0},
    {"preset": "internlm"},
    {"do_sample": False},
    {"stages": [lambda scores, history: scores * (1 + history.position)]},
]


def brute_force(model, length=3, **settings):
    """ids -> (probability, text, finish reason), by forcing and scoring every sequence."""
    found, settings = {}, {"max_new_tokens": length, "seed": 0} | settings
    for ids in itertools.product(range(model.vocab_size), repeat=length):
        trace = dk.generate(model, [1], **settings | {"forced_token_ids": ids})
        if (own := tuple(trace.token_ids)) not in found:
            prob = dk.score(model, [1], own, **settings).text_prob.iloc[-1]
            found[own] = prob, trace.text, trace.finish_reason
    return {ids: row for ids, row in found.items() if row[0]}


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=",".join)
def test_futures_and_spellings_match_brute_force(settings):
    model = toy(5, tokens=WORDS)
    true, settings = brute_force(model, **settings), settings | {"max_new_tokens": 3}
    whole = dk.futures(model, [1], top=1000, **settings)
    rows = {tuple(r.token_ids): r[1:] for r in whole.to_frame().itertuples(index=False)}
    assert {i: (r[1], r[2]) for i, r in rows.items()} == {
        i: (pytest.approx(r[0], rel=1e-5), r[2]) for i, r in true.items()
    }
    assert list(whole.to_frame().text) == [true[ids][1] for ids in rows]
    assert (whole.unexplored, whole.proven) == (0, len(true))
    best = sorted((row[0] for row in true.values()), reverse=True)
    for top, budget in [(1, 512), (3, 512), (3, 1), (3, 2), (10, 5)]:
        part = dk.futures(model, [1], top, budget, **settings)
        frame = part.to_frame()
        assert frame.prob.sum() + part.unexplored == pytest.approx(1)
        assert list(frame.prob[frame.proven]) == pytest.approx(best[: part.proven], rel=1e-5)
        assert len(part.expanded) <= budget
        assert part.proven >= min(top, len(true)) or budget < 512
        for answer, row in part.group(lambda text: "b" in text, samples=0).iterrows():
            mass = sum(p for p, text, _ in true.values() if ("b" in text) == answer)
            assert row.low - 1e-6 <= mass <= row.high + 1e-6
    for text in ("a", "ab", "ba", "aba", " a"):
        found = dk.spellings(model, [1], text, **settings)
        mass = sum(p for p, own, _ in true.values() if own.startswith(text))
        assert found.prob == pytest.approx(mass, rel=1e-5, abs=1e-12), text
        assert found.prob + found.excluded + found.unexplored == pytest.approx(1)


def test_probabilities_are_the_frequencies_of_many_seeds_on_a_real_model(distil):
    settings = {"top_k": 3, "temperature": 0.8, "repetition_penalty": 1.2, "max_new_tokens": 3}
    rows = dk.futures(distil, "The river", top=27, **settings).to_frame()
    runs = (
        dk.generate(distil, "The river", seed=s, num_return_sequences=50, **settings)
        for s in range(12)
    )
    seen = Counter(tuple(s.token_ids) for trace in runs for s in trace.sequences)
    counts = [seen[tuple(ids)] for ids in rows.token_ids]
    assert sum(counts) == 600
    assert stats.chisquare(counts, rows.prob * 600).pvalue > 0.001


def test_a_16_bit_model_gives_the_probabilities_of_its_real_runs():
    settings = {"top_k": 3, "max_new_tokens": 3}
    rows = dk.futures(dk.load(tiny("llama", torch.bfloat16)), [1, 5], **settings).to_frame()
    fresh = dk.load(tiny("llama", torch.bfloat16))
    scored = [dk.score(fresh, [1, 5], ids, **settings).text_prob.iloc[-1] for ids in rows.token_ids]
    assert list(rows.prob) == pytest.approx(scored, rel=1e-9)


def test_a_wide_tree_gets_an_estimate_that_is_marked_as_one():
    wide = dk.futures(
        constant([0.0] * 10, tokens=list("0123456789")), [0], budget=4, max_new_tokens=6, seed=0
    )
    assert (len(wide.rows), wide.unexplored) == (0, 1)
    assert list(wide.group(len, samples=0)) == ["prob", "low", "high"]
    row = wide.group(lambda text: text[-1] < "3", samples=400).loc[True]
    assert (row.low, row.high) == (0, 1)
    assert 0.2 < row.estimate_low < 0.3 < row.estimate_high < 0.4
    assert "estimate" in wide.group(len)


def test_a_flat_distribution_over_a_large_vocabulary_keeps_little():
    row = torch.zeros(150_000)
    model = dk.FunctionModel(lambda ids: row, len(row))
    tracemalloc.start()
    flat = dk.futures(model, [0], budget=40, max_new_tokens=2)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held - model.cache.nbytes < 2**20
    assert (len(flat.expanded), flat.unexplored) == (40, pytest.approx(1))
    ties = dk.futures(model, [0], max_new_tokens=1)
    assert ties.proven >= 10
    assert ties.rows[0].prob == pytest.approx(1 / 150_000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, "num_beams cannot be enumerated"),
        ({"mirostat": 2, "xtc_probability": 0.5}, "mirostat with xtc_probability"),
        ({"budget": 10**9}, "budget must be"),
        ({"top": 0}, "top must be"),
        ({"allowed_token_ids": [2], "min_new_tokens": 1}, "No token is left"),
    ],
)
def test_what_cannot_be_enumerated_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        dk.futures(toy(), [1], **arguments)


def test_an_interrupt_keeps_the_tree_so_far():
    def logits(ids):
        if len(ids) > 2:
            raise KeyboardInterrupt
        return [0.0, 0.0]

    with pytest.warns(UserWarning, match="Interrupted"):
        part = dk.futures(dk.FunctionModel(logits, 2, 0), [1])
    assert (list(part.to_frame().prob), part.unexplored) == ([0.5, 0.25], 0.25)


def test_a_banned_word_is_found_in_its_other_spellings(distil):
    prompt, banned = "The capital of France is", {"suppress_tokens": [6342]}
    found = dk.spellings(distil, prompt, " Paris", budget=30, **banned).to_frame()
    assert dk.score(distil, prompt, " Paris", **banned).text_prob.iloc[-1] == 0
    assert all(text.startswith(" Paris") for text in found.text)
    scored = dk.score(distil, prompt, found.token_ids[0], **banned).text_prob.iloc[-1]
    assert found.prob[0] == pytest.approx(scored, rel=1e-3)


FORK = {(): {1: 1.0}, (1,): {2: 0.3, 3: 0.7}, (1, 2): {1: 0.5, 3: 0.5}, (1, 3): {1: 1.0}}


def test_the_deciding_token_stands_out_and_sure_steps_cost_nothing():
    model, texts = tree(FORK, 4, eos=0), []
    trace = next(
        t for t in (dk.generate(model, [1], seed=s) for s in range(30)) if 2 in t.token_ids
    )
    table = dk.pivots(trace, lambda text: texts.append(text) or "2" in text, 200, progress=False)
    assert table.change.abs().idxmax() == 1
    assert list(table.prob_after[1:]) == [1, 1, 1]
    assert table.prob_before_low[1] < 0.3 < table.prob_before_high[1]
    assert (table.change[0], len(texts)) == (0, 1 + 3 * 200)
    by_value = dk.pivots(trace, lambda text: text[:4], 200, progress=False)
    assert list(by_value.prob_before) == list(table.prob_before)


def test_pivots_keeps_what_is_done_on_an_interrupt():
    calls = itertools.count()

    def outcome(text):
        if next(calls) > 8:
            raise KeyboardInterrupt
        return True

    trace = dk.generate(toy(eos=None), [1], seed=0, max_new_tokens=4)
    with pytest.warns(UserWarning, match="Returning 1 of 4 steps"):
        table = dk.pivots(trace, outcome, 4, progress=False)
    assert [math.isnan(p) for p in table.prob_after] == [False, True, True, True]
    assert table.attrs["interrupted"]
    with pytest.raises(ValueError, match="needs a sampled text"):
        dk.pivots(trace.rerun(do_sample=False), outcome)


@pytest.mark.filterwarnings("error")
def test_the_icicle_merges_sure_runs_and_its_widths_are_probabilities():
    model = tree(FORK, 4, eos=0)
    axes = plots.futures(dk.futures(model, [1])).axes[0]
    boxes = sorted((p.get_y(), round(p.get_x(), 6), round(p.get_width(), 6)) for p in axes.patches)
    assert boxes == [(0, 0, 1), (1, 0, 0.7), (1, 0.7, 0.3), (2, 0.7, 0.15), (2, 0.85, 0.15)]
    assert "·3·1·0" in [text.get_text() for text in axes.texts]
    partial = plots.futures(dk.futures(model, [1], budget=2))
    assert "unexplored" in [text.get_text() for text in partial.legends[0].get_texts()]
    table = dk.pivots(dk.generate(model, [1], seed=0), lambda text: "2" in text, progress=False)
    assert list(plots.pivots(table).axes[0].lines[0].get_ydata()[1:]) == list(table.prob_after)


@pytest.mark.parametrize("key", [lambda text: re.search("", text), lambda text: math.nan])
def test_answers_that_equal_no_other_are_refused(key):
    model, settings = constant([0.0, 0.0]), {"max_new_tokens": 2, "seed": 0}
    with pytest.raises(ValueError, match=r"outcome returned .* equals no other answer"):
        dk.pivots(dk.generate(model, [0], **settings), key, progress=False)
    with pytest.raises(ValueError, match=r"key returned .* equals no other answer"):
        dk.futures(model, [0], **settings).group(key)


def test_a_random_stage_is_refused_by_name():
    def jitter(scores):
        return scores + torch.randn_like(scores)

    with pytest.raises(ValueError, match="'jitter' cannot be enumerated"):
        dk.futures(constant([0.0, 0.0]), [0], stages=[jitter], max_new_tokens=2)


def stage_calls(monkeypatch):
    """Collects how many rows each pass through the stages has."""
    calls, divide = [], Temperature.__call__

    def counting(self, scores, history):
        calls.append(len(scores))
        return divide(self, scores, history)

    monkeypatch.setattr(Temperature, "__call__", counting)
    return calls


@pytest.mark.parametrize(
    ("size", "settings", "passes"),
    [
        (1000, {"top_k": 4, "top_p": 0.99}, [1, 4]),
        (152_000, {"top_k": 4}, [1, 3, 1]),
        (1000, {"top_p": 0.99}, [1] * 5),
        (1000, {"top_k": 4, "stages": [torch.clone]}, [1] * 10),  # each twice, to see it repeat
    ],
)
def test_prefixes_of_one_length_share_the_stages(monkeypatch, size, settings, passes):
    row, calls = torch.full((size,), -50.0), stage_calls(monkeypatch)
    row[:4] = 0
    model = dk.FunctionModel(lambda ids: row, size)
    found = dk.futures(model, [0], top=16, max_new_tokens=2, temperature=0.5, **settings)
    assert calls == passes
    assert list(found.to_frame().prob) == pytest.approx([1 / 16] * 16)


def test_a_restart_grows_the_same_tree_with_no_pass_through_the_stages(monkeypatch):
    calls = stage_calls(monkeypatch)
    growth = begin(toy(), [1], dk.Settings(temperature=0.7, max_new_tokens=4), 50, 20)
    finish(until_proven(growth, 50, 20))
    first = Futures.of(growth)
    growth.restart()
    assert (len(growth.nodes), growth.finished) == (1, [])
    finish(until_proven(growth, 50, 20))
    assert Futures.of(growth).nodes == first.nodes
    assert sum(calls) == len(first.expanded) == 20

"""A step past the budget says what a whole one does, or says that it does not know."""

import math
import random
from collections import Counter
from dataclasses import asdict

import pandas as pd
import pytest
import torch

import decodekit as dk
from decodekit import plots

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")

SIZE = 2_000


def long_tailed(slope=1.0, salt=0, period=0, eos=None):
    """Zipf's law over a shuffled vocabulary. With `period`, it falls into a loop."""

    def logits(ids):
        key = len(ids) % period if period else hash(ids)
        order = torch.randperm(SIZE, generator=torch.Generator().manual_seed((key + salt) % 2**32))
        row = 3 - slope * (order + 1).float().log()
        if eos is not None and len(ids) > 3:
            row[eos] = 3.5
        return row

    return dk.FunctionModel(logits, SIZE, eos)


def both(model, **settings):
    settings = {"seed": 0, "max_new_tokens": 12} | settings
    return [dk.generate(model, [1], max_trace_bytes=size, **settings) for size in (2**29, 0)]


SETTINGS = [
    {},
    {"temperature": 2.0},
    {"top_k": 200},
    {"top_k": 1},
    {"top_k": 900, "top_p": 0.95, "temperature": 1.3},
    {"do_sample": False, "repetition_penalty": 1.3},
    {"typical_p": 0.5, "presence_penalty": -1.0},
    {"logit_bias": {7: 9.0}, "top_n_sigma": 3.0},
    {"mirostat": 2},
    {"forced_token_ids": [5, 6], "min_p": 0.1},
    {"stages": [lambda scores: scores + torch.rand_like(scores[0]) * 0], "top_p": 0.7},
    {"num_return_sequences": 3, "min_new_tokens": 8},
    {"num_beams": 3, "num_return_sequences": 2},
    {"preset": "transformers", "do_sample": True, "temperature": 0.7},
    {"preset": "llama.cpp", "xtc_probability": 0.5},
    {"preset": "vllm", "temperature": 0},
]
MODELS = {"open": {}, "looping": {"slope": 2.5, "period": 2}, "ending": {"eos": 3}}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_the_frame_and_the_findings_agree_with_a_whole_traces(settings, kind, tmp_path):
    whole, partial = both(long_tailed(**MODELS[kind]), **settings)
    assert partial.approximate_steps == list(range(len(whole.steps)))
    partial.save(tmp_path / "partial")
    whole.save(tmp_path / "compact", compact=True)
    for trace in (partial, *(dk.Trace.load(tmp_path / name) for name in ("partial", "compact"))):
        frames = (t.to_frame().drop(columns="approximate", errors="ignore") for t in (trace, whole))
        pd.testing.assert_frame_equal(*frames, check_exact=True)
        assert dk.diagnose(trace) == dk.diagnose(whole)
        assert trace.summaries() == whole.summaries()
        for other in (trace, whole, {}):
            comparison = dk.compare(trace, other)
            assert (comparison.first_flip, comparison.unknown_from) == (None, None)
            assert max(step.divergence for step in comparison.steps) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_torchs_default_dtype_changes_no_figure(settings, change_default_dtype, tmp_path):
    def figures():
        whole, partial = both(long_tailed(2.5, period=2), **settings)
        whole.save(tmp_path / "compact", compact=True)
        return [
            (trace.to_frame().to_csv(), dk.diagnose(trace), repr(dk.compare(trace, changes).steps))
            for trace in (whole, partial, dk.Trace.load(tmp_path / "compact"))
            for changes in ({"temperature": 0.9, "top_p": 0.8}, {"min_p": 0.1})
        ]

    expected = figures()
    change_default_dtype()
    assert figures() == expected


def assert_right_or_unknown(partial, whole):
    """Returns how many of the stages' survivor counts are known."""
    pairs = list(zip((partial.raw, *partial.stages), (whole.raw, *whole.stages), strict=True))
    for ours, true in pairs:
        assert torch.equal(ours.keep, true.keep & ~ours.unknown), ours.name
        known = ~ours.probs.isnan()
        torch.testing.assert_close(ours.probs[known], true.probs[known], atol=1e-6, rtol=1e-3)
        assert ours.survivors in (None, true.survivors)
        assert math.isnan(ours.entropy) or ours.entropy == pytest.approx(true.entropy, abs=1e-3)
    for token_id in [*whole.raw.best(3), *range(0, SIZE, 250)]:
        assert partial.rank(token_id) in (None, whole.rank(token_id))
        said, true = partial.removed_by(token_id), whole.removed_by(token_id)
        assert said in ("unknown", true) or true in said.split(" or ")
    return partial.final.survivors is not None


def random_changes(rng):
    choices = {
        "temperature": [0, 0.3, 0.8, 1.5],
        "top_k": [1, 40, 128, 200, 1500],
        "top_p": [0.3, 0.7, 0.99],
        "min_p": [0.001, 0.1],
        "typical_p": [0.2, 0.9],
        "epsilon_cutoff": [1e-4, 1e-2],
        "eta_cutoff": [1e-3],
        "top_h": [0.5],
        "top_n_sigma": [1.0, 4.0],
        "repetition_penalty": [0.5, 1.4],
        "frequency_penalty": [-2.0, 1.0],
        "no_repeat_ngram_size": [1],
        "logit_bias": [{250: 8.0}, {500: -3.0}],
        "allowed_token_ids": [list(range(0, SIZE, 10))],
        "xtc_probability": [0.5],
        "mirostat": [2],
        "seed": [5],
    }
    return {
        name: rng.choice(choices[name]) for name in rng.sample(list(choices), rng.randint(1, 3))
    }


@pytest.mark.slow
def test_under_any_other_settings_every_figure_is_right_or_unknown():
    rng, known, figures = random.Random(0), 0, Counter()
    for trial in range(120):
        model = long_tailed(rng.choice([0.6, 1.2, 2.5]), trial)
        whole, partial = both(model, max_new_tokens=4, **random_changes(rng))
        changes = random_changes(rng)
        ours, true = dk.compare(partial, changes), dk.compare(whole, changes)
        for mine, real in zip(ours.steps, true.steps, strict=True):
            for name, value in asdict(mine).items():
                unknown = value is None or value != value or (not mine.known and "gap" in name)
                if not unknown and name != "known":
                    figures[name] += 1
                    assert value == pytest.approx(getattr(real, name), abs=2e-4), (trial, name)
        assert ours.first_flip == true.first_flip or ours.unknown_from is not None
        assert ours.first_flip in (None, true.first_flip)
        own, other = zip(ours.distributions(3), true.distributions(3), strict=True)
        assert assert_right_or_unknown(*own)
        known += assert_right_or_unknown(*other)
    # Or calling everything unknown would pass. There are 120 trials of 4 steps.
    assert known > 40
    assert all(figures[name] > 100 for name in asdict(mine) if name != "known"), figures


def test_removed_tokens_stay_removed_and_the_rest_is_marked_unknown():
    whole, partial = (t.steps[0].distribution() for t in both(long_tailed(), top_k=200))
    assert torch.equal(partial.final.keep, whole.final.keep)
    assert partial.removed_by(whole.raw.best(201)[-1]) == partial.removed_by(0) == "top_k"
    whole, partial = (t.steps[0].distribution() for t in both(long_tailed(), top_k=900))
    far = whole.raw.best(600)[-1]
    assert (partial.final.survivors, partial.removed_by(far), partial.rank(far)) == (
        900,
        "unknown",
        None,
    )
    assert partial.probs[far].isnan()
    assert int(partial.final.unknown.sum()) > SIZE - 140


def test_an_unknown_pick_hides_later_flips_and_the_summary_says_so():
    _, partial = both(long_tailed(0.6))
    comparison = dk.compare(partial, {"temperature": 2.0})
    assert (comparison.first_flip, comparison.unknown_from) == (None, 0)
    assert "no flip before step 0; the rest is unknown" in repr(comparison)


def test_the_winner_of_more_beams_than_top_entries_is_kept():
    whole, partial = both(long_tailed(0.3), num_beams=150, max_new_tokens=2)
    assert partial.summaries() == whole.summaries()
    for c in partial.steps[0].candidates[::30]:
        assert partial.steps[0].distribution().final.scores[c.token_id] == c.logprob


def test_a_compact_file_holds_only_the_tokens_that_it_can_show(tmp_path):
    words = [f" word{i}" for i in range(50_000)]
    model = dk.FunctionModel(lambda ids: torch.randn(50_000), 50_000, tokens=words)
    trace = dk.generate(model, [1], top_k=50, max_new_tokens=8)
    trace.save(tmp_path / "small", compact=True)
    assert (tmp_path / "small").stat().st_size < 60_000
    loaded = dk.Trace.load(tmp_path / "small")
    frames = (t.steps[5].distribution().to_frame(100) for t in (loaded, trace))
    pd.testing.assert_frame_equal(*frames)
    again = loaded.with_model(model)
    assert again.steps[0].distribution().vocabulary.label(49_999) == "·word49999"


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_plots_mark_what_is_unknown():
    _, partial = both(long_tailed(0.6), top_k=900, max_new_tokens=2)
    for d in dk.compare(partial, {"temperature": 2.0, "top_p": 0.9}).distributions(0):
        cuts, bars = plots.cuts(d), plots.stages(d, tokens=[0, 1])
        assert any("known" in axes.get_title("left") for axes in cuts.axes)
        assert "unknown" in [text.get_text() for axes in bars.axes for text in axes.texts]
        assert cuts._repr_png_() and bars._repr_png_()

"""A run on a server's top entries against the same run on whole logits."""

import math

import pytest
import torch

import decodekit as dk
from decodekit.backends.server.client import Client
from decodekit.backends.server.model import ServerModel
from decodekit.results.partial_row import PartialRow
from decodekit.tokens.vocabulary import Vocabulary

SIZE = 6000
PROMPT = [5, 6, 7]


def logits(ids):
    """A long tail, and a liking for what has been seen."""
    generator = torch.Generator().manual_seed(hash(tuple(ids)) % 2**31)
    row = 4 - 1.6 * (torch.randperm(SIZE, generator=generator) + 1.0).log()
    row[list(ids[-3:])] = 3 + torch.rand(len(ids[-3:]), generator=generator)
    return row


class Served(ServerModel):
    """In this process. With `jitter`, it rounds otherwise each time that it is asked."""

    def __init__(self, jitter=0.0):
        config, client = {"eos_token_id": 2}, Client("http://unused.invalid", None, 1)
        super().__init__(client, "toy", Vocabulary(SIZE), config, None)
        self.asked, self.jitter = [], jitter

    def top(self, ids, entries, afresh=False):
        self.asked += [] if afresh else [entries]
        best = (logits(ids) + self.jitter * torch.randn(SIZE)).log_softmax(-1).topk(entries)
        listed = dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        return PartialRow.of_logprobs(SIZE, listed, min(listed.values()))

    def offset(self, ids, row):
        return float(logits(ids).logsumexp(0))


def both(**settings):
    models = Served(), dk.FunctionModel(logits, SIZE, 2)
    return [dk.generate(m, PROMPT, **{"max_new_tokens": 5, "seed": 3} | settings) for m in models]


SETTINGS = [
    {},
    {"do_sample": False},
    {"temperature": 1.8},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_k": 500},
    {"min_p": 0.001, "num_return_sequences": 3},
    {"typical_p": 0.8},
    {"top_n_sigma": 2.0},
    {"mirostat": 2},
    {"repetition_penalty": 1.6, "do_sample": False},
    {"presence_penalty": -3.0, "top_k": 10},
    {"logit_bias": {4000: 18.0}, "top_k": 3},
    {"allowed_token_ids": [10, 20, 30]},
    {"forced_token_ids": [4000], "top_k": 5},
    {"stages": [lambda scores: scores.abs()], "top_k": 4},
    {"preset": "llama.cpp", "xtc_probability": 0.5, "dry_multiplier": 2.0},
    {"preset": "internlm", "length_penalty": 0.5, "repetition_penalty": 1.2},
    {"num_beams": 3, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    {"num_beams": 3, "do_sample": True},
    {"num_beams": 3, "stochastic_beams": True, "num_return_sequences": 3, "top_p": 0.8},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings))
def test_the_tokens_and_every_known_figure_are_those_of_whole_logits(settings, tmp_path):
    served, whole = both(**settings)
    served.save(tmp_path / "trace")
    for own, other in zip(
        dk.Trace.load(tmp_path / "trace").sequences, whole.sequences, strict=True
    ):
        assert own.token_ids == other.token_ids
        assert own.score == pytest.approx(other.score, abs=1e-3)
        assert own.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    for own, other in zip(served.steps, whole.steps, strict=True):
        a, b = own.distribution().final, other.distribution().final
        known = ~a.probs.isnan()
        # Beam search needs only scores, so it does not ask for what would normalise them.
        figures = a.scores if served.settings.has_beams else a.probs
        assert float(b.probs[~figures.isnan()].sum()) > 0.2
        if served.settings.ranks_beams:  # their stages start from log-probabilities
            listed = ~a.scores.isnan()
            torch.testing.assert_close(a.scores[listed], b.scores[listed], atol=2e-3, rtol=0)
        torch.testing.assert_close(a.probs[known], b.probs[known], atol=2e-4, rtol=0)
        assert a.survivors == b.survivors or served.settings.has_beams
        assert math.isnan(a.entropy) or a.entropy == pytest.approx(b.entropy, abs=1e-3)


def test_more_entries_are_asked_for_only_when_the_survivors_reach_past_them():
    assert both(top_k=40, temperature=0.8)[0].model.asked == [128] * 5
    assert both(top_k=500)[0].model.asked == [128] + [2048] * 5


def test_a_penalty_is_unknown_on_log_probabilities_until_the_server_is_asked():
    served, whole = both(do_sample=False)
    changes = {"repetition_penalty": 0.7}
    plan = whole.rerun(**changes).plan
    assert served.steps[1].distribution(plan=plan).probs.isnan().all()
    picks = [[step.pick_b for step in dk.compare(t, changes).steps] for t in (served, whole)]
    assert picks[0] == picks[1] != served.token_ids


def test_a_text_does_not_depend_on_what_was_asked_in_between():
    model = Served(jitter=1.0)
    first = dk.generate(model, PROMPT, top_k=20, seed=0, max_new_tokens=8)
    for ids in (first.token_ids[:n] for n in range(1, 8, 2)):
        first.rerun(forced_token_ids=ids, top_k=3000, repetition_penalty=1.2)
    assert first.rerun().sequences[0].logprobs == first.sequences[0].logprobs


def test_stable_ranges_are_those_of_whole_logits_or_are_refused():
    served, whole = both(top_k=20)
    values = [0.2 * n for n in range(1, 11)]
    spans = [dk.stable_range(trace, "temperature", values) for trace in (served, whole)]
    assert spans[0] == spans[1] != (0.2, 2.0)
    with pytest.raises(ValueError, match="do not show what repetition_penalty"):
        dk.stable_range(served, "repetition_penalty", [1.0001])


def test_long_rows_are_compacted_past_the_budget():
    served, whole = both(temperature=1.8, max_trace_bytes=0)
    assert max(step.nbytes for step in served.steps) < 5000
    assert served.steps[1].stored[0].is_logprobs
    for own, other in zip(served.summaries(), whole.summaries(), strict=True):
        assert (own.rank, own.prob) == (other.rank, pytest.approx(other.prob, abs=1e-5))


def test_no_token_left_is_blamed_on_its_stages():
    with pytest.raises(ValueError, match="No token is left at step 0"):
        dk.generate(Served(), PROMPT, allowed_token_ids=[9], suppress_tokens=[9])

"""A user's stage: its numbers are settings, and its state belongs to each text."""

import math
import pickle
import random
import re
import threading
import warnings
from dataclasses import dataclass

import pytest
import torch
import transformers as tf
from helpers import constant, tiny, toy

import decodekit as dk
from decodekit.engines.snippets import snippet

RUN = {"seed": 0, "max_new_tokens": 8}


@dataclass(frozen=True)
class Recency(dk.Stage):
    alpha: float = 1.0
    window: int = 3

    def __call__(self, scores, history):
        ids = history.ids[:, -self.window :]
        return scores.scatter(1, ids, scores.gather(1, ids) - self.alpha)


class Lift(tf.LogitsProcessor):
    def __init__(self, odds):
        if odds <= 0:
            raise ValueError("odds must be positive")
        self.odds, self.bonus = odds, math.log(odds)

    def __call__(self, input_ids, scores):
        return scores.index_add(1, torch.tensor([5]), torch.full((len(scores), 1), self.bonus))


class Remembering(tf.LogitsProcessor):
    """It counts its calls, and remembers the last token of its first row."""

    def __init__(self, alpha=4.0):
        self.alpha, self.calls, self.seen = alpha, 0, torch.zeros(12)

    def __call__(self, input_ids, scores):
        self.seen[input_ids[0, -1]] += 1
        self.calls += 1
        return scores - self.alpha * self.seen + 2.0 * (torch.arange(12) == self.calls % 12)


def remembering(scores, history):
    """The same, with no state."""
    seen = torch.nn.functional.one_hot(history.ids[:, history.prompt_length - 1 :], 12).sum(1)
    return scores - 4.0 * seen + 2.0 * (torch.arange(12) == (history.position + 1) % 12)


class Smoothing:
    """Its state comes from earlier scores."""

    last = None

    def __call__(self, scores):
        self.last = scores if self.last is None else (scores + self.last) / 2
        return self.last


def test_a_number_is_a_setting_and_the_users_object_is_never_changed():
    model, stage = toy(eos=None), Lift(1.0)
    trace = dk.generate(model, [1], stages=[stage], **RUN)
    again = trace.rerun(**{"Lift.odds": 1e9})
    assert (again.token_ids, stage.odds) == ([5] * 8, 1)  # what the constructor derives follows
    assert (getattr(trace.settings, "Lift.odds"), getattr(again.settings, "Lift.odds")) == (1, 1e9)
    assert again.settings.to_frame().value["Lift.odds"] == 1e9
    assert again.rerun(**{"Lift.odds": 1}).settings == trace.settings
    direct = dk.generate(model, [1], stages=[Recency()], **RUN | {"Recency.alpha": 5})
    assert direct.settings == dk.generate(model, [1], stages=[Recency(5.0)], **RUN).settings
    for changes, message in [
        ({"Lift.odd": 2}, "Did you mean 'Lift.odds'"),
        ({"Lift.odds": "high"}, "Lift.odds"),
        ({"Lift.odds": -1}, "must be positive"),
        ({"Lift.odds": 2, "stages": None}, "stages="),
    ]:
        with pytest.raises(ValueError, match=message):
            trace.rerun(**changes)


def test_transformers_own_processors_and_class_attributes_and_twins_have_numbers():
    class Bare:
        strength = 2

        def __call__(self, scores):
            return scores * self.strength

    settings = dk.Settings(stages=[tf.TopKLogitsWarper(3), Bare(), Bare()])
    assert settings.own_numbers == {
        "TopKLogitsWarper.top_k": 3,
        "TopKLogitsWarper.min_tokens_to_keep": 1,
        "Bare.strength": 2,
        "Bare_2.strength": 2,
    }
    changed = settings.replace(**{"TopKLogitsWarper.top_k": 2.0, "Bare_2.strength": 0.5})
    assert dk.distribution([1.0, 2, 3], settings=changed).final.scores.tolist() == [-math.inf, 2, 3]


def test_a_trace_keeps_the_stage_as_it_was_and_compare_names_the_number():
    model, stage = toy(eos=None), Remembering(0.0)
    before = dk.generate(model, [1], stages=[stage], **RUN)
    stage.alpha = 9.0
    after = dk.generate(model, [1], stages=[stage], **RUN)
    assert before.rerun().text == before.text != after.text
    for other in (after, {"Remembering.alpha": 9}):
        comparison = dk.compare(before, other)
        assert (comparison.cause, comparison.first_flip) == ("settings", comparison.parts_at)
        assert "Remembering.alpha is 0 in a and 9 in b" in comparison.evidence[0]


@pytest.mark.parametrize(
    "search",
    [{}, {"num_return_sequences": 4}, {"num_beams": 3}, {"num_beams": 3, "stochastic_beams": True}],
)
def test_state_belongs_to_each_text_in_any_search(search):
    model, stage = toy(eos=None), Remembering()
    own, pure = (
        dk.generate_batch(model, [[1], [3, 4]], stages=[s], **RUN | search)
        for s in (stage, remembering)
    )
    for a, b in zip(own, pure, strict=True):
        for x, y in ((a, b), (a.rerun(), b), (a.fork(3, 7), b.fork(3, 7))):
            assert [s.token_ids for s in x.sequences] == [s.token_ids for s in y.sequences]
            assert [s.score for s in x.sequences] == pytest.approx([s.score for s in y.sequences])
    assert (stage.calls, stage.seen.sum()) == (0, 0)


def test_futures_scores_and_a_single_step_are_right_for_state(monkeypatch):
    model = toy()
    for budget in (2**26, 0):  # states that were let go are worked out again
        monkeypatch.setattr("decodekit.stages.own.states._BUDGET", budget)
        own, pure = (
            dk.futures(model, [1], stages=[s], top_k=3, max_new_tokens=4).to_frame()
            for s in (Remembering(), remembering)
        )
        assert (list(own.text), list(own.prob)) == (list(pure.text), pytest.approx(list(pure.prob)))
    own, pure = (
        dk.score(model, [1], [4, 4, 5], stages=[s]).prob for s in (Remembering(), remembering)
    )
    assert list(own) == pytest.approx(list(pure))
    own, pure = (
        dk.distribution([0.0] * 12, [4, 4, 5], prompt=[1], stages=[s]).probs
        for s in (Remembering(), remembering)
    )
    torch.testing.assert_close(own, pure)


def test_a_state_from_earlier_scores_reruns_and_says_where_it_cannot_start():
    trace = dk.generate(toy(eos=None), [1], stages=[Smoothing()], **RUN)
    first, second = (step.logits[0] for step in trace.steps[:2])
    torch.testing.assert_close(trace.steps[1].distribution().final.scores, (first + second) / 2)
    assert trace.rerun().text == trace.text
    with pytest.raises(ValueError, match="depends on earlier steps' scores"):
        dk.distribution([0.0, 1.0], [1, 1], prompt=[0], stages=[Smoothing()])


def test_random_generators_start_afresh_and_a_model_inside_is_shared():
    class Noisy:
        def __init__(self):
            self.rng, self.other = torch.Generator().manual_seed(1), random.Random(1)
            self.helper, self.pattern = torch.nn.Linear(2, 2), re.compile("a")

        def __call__(self, scores):
            return scores + 5 * self.other.random() * torch.rand(12, generator=self.rng)

    stage = Noisy()
    with warnings.catch_warnings(action="error"):
        trace = dk.generate(toy(eos=None), [1], stages=[stage], **RUN)
    assert trace.rerun().text == trace.text
    assert trace.settings.stages[0].fresh().helper is stage.helper
    stage.lock = threading.Lock()
    with pytest.warns(UserWarning, match="holds a lock, which cannot be copied"):
        assert dk.generate(toy(eos=None), [1], stages=[stage], **RUN).text == trace.text


def test_an_object_that_refuses_to_be_copied_is_called_as_it_is_with_a_warning():
    class Stubborn:
        factor = 2

        def __reduce_ex__(self, protocol):
            raise RuntimeError

        def __call__(self, scores):
            return scores * self.factor

    with pytest.warns(UserWarning, match="'Stubborn' cannot be copied"):
        settings = dk.Settings(stages=[Stubborn()])
    assert settings.own_numbers == {}
    assert dk.distribution([1.0], settings=settings).final.scores.tolist() == [2]


class Derived(tf.LogitsProcessor):
    floor = 0.0

    def __init__(self, tokens, bias, lift=0.0):
        self.bias, self.lift, self.table = bias, lift, torch.zeros(1, 3)
        self.row = self.table[0]
        self.row[tokens] = bias
        self.lifted = lambda x: x + torch.tensor([self.floor, self.lift, 0])

    def __call__(self, ids, x):
        self.row[ids[0, -1]] -= 1
        return self.lifted(x) + self.table


def test_views_lambdas_class_numbers_and_methods_are_copied_with_the_object(monkeypatch):
    model, stage, run = constant([2.1, 1.0, 0.0]), Derived([2], 0.0), {"top_k": 1, **RUN}
    trace = dk.generate(model, [2], stages=[stage], **run)
    assert trace.token_ids[:3] == [0, 0, 1]  # the view's counts reach the table
    stage.lift = 50.0
    monkeypatch.setattr(Derived, "floor", -50.0)
    assert trace.rerun().text == trace.text
    assert trace.rerun(**{"Derived.lift": 40}).token_ids == [1] * 8
    with pytest.raises(ValueError, match="Only the constructor of Derived reads bias"):
        trace.rerun(**{"Derived.bias": 9})
    owner = Remembering()
    method = dk.generate(toy(eos=None), [1], stages=[owner.__call__], **RUN)
    assert (method.rerun().text, owner.calls) == (method.text, 0)
    eta = dk.Settings(stages=[tf.EtaLogitsWarper(0.25)]).replace(**{"EtaLogitsWarper.epsilon": 0.5})
    assert eta.own_numbers["EtaLogitsWarper.epsilon"] == 0.5


def test_check_stage_looks_at_a_second_step_and_allows_a_generator():
    class Change:
        last = 0

        def __call__(self, scores):
            result, self.last = scores - self.last, scores
            return result

    class Noise:
        def __init__(self):
            self.rng = torch.Generator().manual_seed(0)

        def __call__(self, scores):
            return scores + torch.randn(scores.shape, generator=self.rng)

    assert dk.check_stage(Change()) == ["The stage Change returns NaN or +inf."]
    assert dk.check_stage(Noise()) == []


def test_a_class_that_is_defined_again_is_another_stage():
    def defined(token_id):
        class Only:
            def __call__(self, scores):
                return scores.masked_fill(torch.arange(12) != token_id, -math.inf)

        return Only()

    model = toy(eos=None)
    a, b = (dk.generate(model, [1], stages=[defined(i)], **RUN) for i in (4, 5))
    assert (a.rerun().token_ids, b.token_ids, a.settings == b.settings) == ([4] * 8, [5] * 8, False)
    assert dk.compare(a, b).cause == "settings"


@pytest.mark.parametrize("kind", [Recency, Remembering])
def test_a_stable_range_is_where_the_text_stays(kind):
    trace = dk.generate(toy(eos=None), [1], stages=[kind(1.0)], seed=2, max_new_tokens=12)
    name, values = f"{kind.__name__}.alpha", [i / 4 for i in range(-24, 25)]
    low, high = dk.stable_range(trace, name, values)
    same = {v for v in values if trace.rerun(**{name: v}).text == trace.text}
    assert {v for v in values if low <= v <= high} <= same
    assert not {low - 0.25, high + 0.25} & same
    assert -6 < low < high


def test_a_sweep_has_readable_labels_and_a_column_for_each_number():
    model, quiet = toy(eos=None), {"progress": False, "max_new_tokens": 5}
    rows = dk.sweep(model, [[1]], {"Recency.alpha": [0.0, 5.0]}, 3, stages=[Recency()], **quiet)
    assert list(rows.cell.unique()) == ["Recency.alpha=0", "Recency.alpha=5"]
    assert list(rows["Recency.alpha"]) == [0] * 3 + [5] * 3
    assert dk.reopen(model, rows.iloc[4]).text == rows.text[4]
    assert "Recency.alpha" not in dk.summarize(rows)
    best = dk.recommend(rows.assign(ok=rows["Recency.alpha"]), "ok")
    assert best.settings.own_numbers["Recency.alpha"] == 5
    rows = dk.sweep(model, [[1]], {"stages": [[Recency(1.0)], [Recency(2.0)]]}, 1, **quiet)
    assert list(rows.cell) == [f"stages=Recency(alpha={a}, window=3)" for a in (1, 2)]


def test_the_numbers_are_saved_and_pickled_and_copied_as_code(tmp_path):
    model = toy(eos=None)
    trace = dk.generate(model, [1], stages=[Recency(), Lift(2.0), remembering], **RUN)
    trace = trace.rerun(**{"Recency.alpha": 2.5})
    trace.save(tmp_path / "run")
    loaded = dk.Trace.load(tmp_path / "run").with_model(model)
    assert loaded.settings.own_numbers == trace.settings.own_numbers
    with pytest.raises(ValueError, match="Pass it again"):
        loaded.rerun(**{"Recency.alpha": 1})
    assert dk.generate(model, [1], pickle.loads(pickle.dumps(trace.settings))).text == trace.text
    code, names = snippet(trace), {**globals(), "model": model}
    assert "stages=[Recency(alpha=2.5, window=3), Lift(odds=2.0), remembering]" in code
    exec(code, names)
    assert names["trace"].text == trace.text
    code = snippet(trace, "transformers")
    assert "logits_processor=[Lift(odds=2.0)]" in code
    assert "'Recency' is left out" in code


def test_an_error_names_the_users_own_line():
    class Broken:
        def __call__(self, scores):
            return scores.log_softmax(dim=7)

    with pytest.raises(IndexError, match=r"In your stage Broken, line \d+: return scores.log_s"):
        dk.generate(toy(), [1], stages=[Broken()])


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        (lambda scores: scores.div_(2), "writes to its input"),
        (lambda scores: scores.masked_fill(scores < scores.max() - 30, 0) - scores.max(), "mixes"),
        (lambda input_ids, scores: scores.index_fill(1, input_ids[0], -math.inf), "mixes"),
        (lambda scores: scores * (scores > 0), "NaN"),
        (lambda scores: scores.masked_fill(scores.softmax(-1) < 1.1, -math.inf), "every token"),
        (lambda scores: scores + torch.rand_like(scores), "two answers"),
    ],
)
def test_check_stage_finds_each_fault_and_no_other(stage, fault):
    for trace in (None, dk.generate(toy(eos=None), [1], **RUN)):
        [found] = dk.check_stage(stage, trace)
        assert fault in found


def test_check_stage_is_quiet_on_sound_stages():
    for stage in (
        Recency(),
        Lift(2.0),
        tf.TopPLogitsWarper(0.5),
        tf.MinPLogitsWarper(0.1),
        Smoothing(),
    ):
        assert dk.check_stage(stage) == []
    assert dk.check_stage(remembering, dk.generate(constant([0.0] * 12), [1])) == []


@pytest.mark.slow
def test_a_recorded_processor_reruns_from_the_state_that_it_had():
    class Counter(tf.LogitsProcessor):
        def __init__(self, lift):
            self.lift, self.calls = lift, 0

        def __call__(self, input_ids, scores):
            self.calls += 1
            return scores + self.lift * (torch.arange(40) == self.calls + 2)

    hf, counter = tiny("gpt2"), Counter(100.0)
    with dk.record(hf) as recording:
        hf.generate(torch.tensor([[1, 4]]), logits_processor=[counter], max_new_tokens=4)
    [trace] = recording.traces
    assert trace.token_ids == trace.rerun().token_ids == [3, 4, 5, 6]
    assert trace.rerun(**{"Counter.lift": 0}).token_ids != [3, 4, 5, 6]
    assert counter.calls == 4

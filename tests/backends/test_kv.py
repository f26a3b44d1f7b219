"""The KV store: no token is read twice, and every answer is that of a fresh pass."""

import random
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from backend_helpers import logits, uncached
from helpers import TINY, reference, tiny

import decodekit as dk
from decodekit.backends.kv import store, tree
from decodekit.backends.kv.store import CHUNK, KvStore
from decodekit.backends.pytorch.passes import Passes
from decodekit.backends.pytorch.unpooled import OwnCaches
from decodekit.models.lock import Preempted
from decodekit.tokens.prefix import Prefix

LENGTH = {"max_new_tokens": 8, "min_new_tokens": 8, "seed": 0}
DECODERS = [kind for kind in TINY if kind != "t5"]


def words(count, seed=0):
    rng = random.Random(seed)
    return [1, *(rng.randrange(3, 40) for _ in range(count - 1))]


@pytest.fixture
def fed(monkeypatch):
    """The shape (rows, new tokens, columns) of each pass. A hook would keep nothing cached."""
    shapes, run = [], KvStore._pass

    def counted(self, how, texts, new, keep):
        shapes.append((len(texts), new, max(len(text.ids) for text in texts)))
        return run(self, how, texts, new, keep)

    monkeypatch.setattr(KvStore, "_pass", counted)
    return shapes


def tokens(fed):
    return sum(rows * new for rows, new, _ in fed)


def loaded(kind, fed, dtype=torch.float32, **options):
    model = dk.load(tiny(kind, dtype), **options)
    model._can_chunk()  # a recurrent model's trial is not part of any count
    fed.clear()
    return model


def other(trace, step):
    return 3 + (trace.token_ids[step] == 3)


def test_the_tree_shares_starts_and_evicts_the_end_of_the_oldest_text():
    slots = tree.SlotTree()

    def add(text):
        held = slots.find(tuple(text))
        slots.add(tuple(text), np.concatenate([held, slots.spare(len(text) - len(held))]))
        slots.unpin()

    for text in ("abcd", "abxy", "q"):
        add(text)
    assert slots.find(tuple("abxz")).tolist() == [1, 2, 5]
    assert slots.evict(7) == [4]
    assert slots.evict(0) == [3, 6, 7]  # "abx" is pinned
    assert slots.spare(5).tolist() == [3, 4, 6, 7, 8]
    slots.unpin()
    assert (slots.evict(0), slots.used) == ([5, 1, 2], 1)


@pytest.mark.parametrize("kind", ["llama", "gemma", "neo", "hybrid", "mamba", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_futures_read_the_prompt_and_each_prefix_once(fed, kind, dtype):
    model, prompt = loaded(kind, fed, dtype), words(30)  # far past Gemma's window
    found = dk.futures(model, prompt, top=1000, budget=60, max_new_tokens=6, temperature=0.7)
    assert len(found.expanded) == 60
    assert tokens(fed) == (1 if kind == "t5" else 30) + 59
    assert len(fed) == model.forward_calls <= 60


@pytest.mark.parametrize("kind", ["llama", "gemma", "hybrid"])
def test_futures_in_16_bits_do_not_depend_on_what_came_before(kind):
    def probabilities(model):
        found = dk.futures(model, words(9), top=1000, budget=30, max_new_tokens=4)
        return found.to_frame().to_dict()

    used = dk.load(tiny(kind, torch.bfloat16))
    dk.generate(used, words(9), num_beams=3, **LENGTH)
    dk.generate(used, words(9)[:5], forced_token_ids=words(9)[5:], **LENGTH)
    dk.futures(used, words(9), budget=12, temperature=2.0)
    assert probabilities(used) == probabilities(dk.load(tiny(kind, torch.bfloat16)))


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fork_after_another_long_prompt_reads_only_its_new_tokens(fed, monkeypatch, kind, dtype):
    model = loaded(kind, fed, dtype)
    first = dk.generate(model, words(300), **LENGTH)
    dk.generate(model, words(300, seed=1), num_beams=2, **LENGTH)
    fed.clear()
    monkeypatch.setattr(Passes, "_encode", None)
    first.fork(3, other(first, 3))
    assert tokens(fed) == 4


@pytest.mark.parametrize("kind", DECODERS)
def test_a_new_turn_reads_only_what_was_added(fed, kind):
    model = loaded(kind, fed)
    first = dk.generate(model, words(300), **LENGTH)
    dk.generate(model, words(300, seed=1), **LENGTH)
    fed.clear()
    turn = dk.generate(model, first.prompt_ids + first.token_ids + words(20), max_new_tokens=1)
    assert tokens(fed) == (1 + 20 if model._can_chunk() else 328)
    expected = uncached(model.module, turn.steps[0].prefixes[0])
    torch.testing.assert_close(turn.steps[0].logits[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_a_long_prompt_goes_in_chunks_and_a_short_one_is_not_padded_to_it(fed, kind):
    model, long = loaded(kind, fed), words(1000)
    dk.generate(model, [1, 5], **LENGTH)
    fed.clear()
    traces = dk.generate_batch(model, [long, [1, 7, 7], [*long[:900], 4, 4]], max_new_tokens=2)
    assert max(rows * new for rows, new, _ in fed) == CHUNK
    assert tokens(fed) == 999 + 2 + 2 + 3
    for step in (trace.steps[-1] for trace in traces):
        expected = uncached(model.module, step.prefixes[0])
        torch.testing.assert_close(step.logits[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", TINY)
def test_a_long_prompt_in_16_bits_has_the_bits_of_generate_also_as_a_new_turn(kind):
    hf, prompt = tiny(kind, torch.bfloat16), words(CHUNK + 40)
    model, settings = dk.load(hf), {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
    dk.generate(model, prompt[:-9], forced_token_ids=prompt[-9:-5], **settings)
    _, output = reference(hf, prompt, output_logits=True, **settings)
    assert torch.equal(logits(dk.generate(model, prompt, **settings)), torch.cat(output.logits))


@pytest.mark.parametrize("kind", ["llama", "hybrid", "t5"])
def test_the_store_keeps_its_budget_and_a_text_over_it_is_still_read_once(fed, kind):
    model = loaded(kind, fed, kv_bytes=300_000)
    for seed in range(12):
        dk.generate(model, words(100, seed), **LENGTH)
        assert model._kv().nbytes <= 300_000
    model.kv_bytes = 0
    fed.clear()
    dk.generate(model, [5, *words(99)], **LENGTH)
    assert tokens(fed) == (8 if kind == "t5" else 107)
    model.kv_bytes = 30_000
    dk.generate(model, words(5, seed=99), **LENGTH)
    assert kind == "t5" or model._kv().nbytes <= 30_000


class Interrupts:
    """Raises KeyboardInterrupt at a chosen line of the store's code, or of a pass."""

    def __init__(self, line):
        self.left = line

    def __call__(self, frame, event, _):
        if "decodekit/backends/kv" not in frame.f_code.co_filename:
            return None
        self.left -= event == "line"
        if self.left == 0:
            raise KeyboardInterrupt
        return self

    def __enter__(self):
        self.before = sys.gettrace()
        sys.settrace(self)

    def __exit__(self, kind, *_):
        sys.settrace(self.before)
        return kind is KeyboardInterrupt


def wander(model, rng, moves):
    """Traces from random runs, forks and turns, between interrupts and changes of budget."""
    prompts, traces = [words(3), words(20), words(45), words(45, seed=1)], []
    for _ in range(moves):
        model.kv_bytes = rng.choice([0, 20_000, 60_000, 10**9])
        model.cache.max_bytes = rng.choice([0, 10**6])
        search = rng.choice([{}, {}, {"num_return_sequences": 3}, {"num_beams": 3}])
        settings = LENGTH | search | {"seed": rng.randrange(3)}
        with Interrupts(rng.randrange(1, 4000) if rng.random() < 0.4 else -1):
            if traces and rng.random() < 0.4 and not (old := rng.choice(traces)).settings.has_beams:
                traces.append(old.fork(rng.randrange(7), rng.randrange(3, 40)))
                prompts.append(old.prompt_ids[:60] + old.token_ids + words(4))
            else:
                chosen = rng.sample(prompts, rng.choice([1, 1, 3]))
                traces += dk.generate_batch(model, chosen, **settings)
    return traces


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*TINY, "fused", "own cache"])
def test_random_forks_interrupts_and_evictions_give_the_logits_of_a_fresh_pass(
    kind, monkeypatch, tmp_path
):
    monkeypatch.setattr(store, "CHUNK", 16)
    monkeypatch.setattr(store, "_MAX_REFED", 8)
    monkeypatch.setattr("decodekit.backends.pytorch.attention._WORTH_SHARING", 8)
    hf = tiny(kind if kind in TINY else "llama")
    hf.save_pretrained(tmp_path)
    model = dk.load(tmp_path if kind == "fused" else hf)
    model._passes.is_cache_supported = kind != "own cache"
    for trace in wander(model, random.Random(0), 30):
        for step in trace.steps[::3]:
            expected = uncached(hf, step.prefixes[-1])
            torch.testing.assert_close(step.logits[-1], expected, atol=1e-3, rtol=0)
    assert bool(model._tuning.decoder) == (kind == "fused")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*TINY, "own cache"])
def test_in_16_bits_they_give_the_very_bits_of_a_fresh_model(kind):
    hf = tiny(kind if kind in TINY else "llama", torch.bfloat16)
    model, untouched = dk.load(hf), dk.load(hf)
    model._passes.is_cache_supported = kind != "own cache"
    for trace in wander(model, random.Random(1), 16):
        untouched.clear_cache()
        assert torch.equal(logits(trace), logits(trace.with_model(untouched).rerun()))


def test_an_interrupt_inside_a_pass_keeps_what_was_read(fed, monkeypatch):
    model = loaded("llama", fed)
    first = dk.generate(model, words(300), **LENGTH)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(type(model.module.model.norm), "forward", interrupt)
        model.forward([first.sequences[0].prefix], 1)
    fed.clear()
    model.forward([first.sequences[0].prefix], 1)
    assert tokens(fed) == 1


def test_background_work_gives_way_between_the_chunks_of_a_prompt(fed):
    model = loaded("llama", fed)
    with pytest.raises(Preempted), model.cache.lock.in_background(lambda: len(fed) > 2):
        dk.generate(model, words(5 * CHUNK), max_new_tokens=1)
    fed.clear()
    dk.generate(model, words(5 * CHUNK), max_new_tokens=1)
    assert tokens(fed) == 3 * CHUNK


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_model_that_uses_its_cache_otherwise_falls_back_and_stays_right():
    def peek(module, inputs, output):  # as no stock decoder does
        keys = (output.get("cache") or output["past_key_values"]).layers[0].keys
        output.logits = output.logits + keys[:, 0, :, 0].sum(-1)[:, None, None]

    hf = tiny("llama")
    hf.register_forward_hook(peek)
    model = dk.load(hf)
    trace = dk.generate(model, words(9), num_beams=2, **LENGTH)
    assert isinstance(model._kv(), OwnCaches)
    with torch.no_grad():
        expected = hf(torch.tensor([trace.steps[-1].prefixes[0].ids()])).logits[0, -1]
    torch.testing.assert_close(trace.steps[-1].logits[0], expected, atol=1e-4, rtol=0)


def test_a_window_that_is_widened_after_loading_is_followed():
    hf = tiny("gemma")
    model = dk.load(hf)
    dk.generate(model, words(20), **LENGTH)
    hf.config.sliding_window = 12
    step = dk.generate(model, words(20), **LENGTH).steps[-1]
    torch.testing.assert_close(step.logits[0], uncached(hf, step.prefixes[0]), atol=1e-3, rtol=0)


def test_logits_along_a_long_text_come_in_chunks(fed):
    model, ids = loaded("gemma", fed), words(600)
    last = Prefix.root(dk.generate(model, [1, 4], max_new_tokens=1).prompt).extend_by(ids)
    rows = [row.scores() for row in model.cache.rows_along(last)]
    assert max(new for _, new, _ in fed) == CHUNK
    with torch.no_grad():
        expected = model.module(torch.tensor([last.ids()])).logits[0, 1:-1]
    torch.testing.assert_close(torch.stack(rows), expected, atol=1e-3, rtol=0)

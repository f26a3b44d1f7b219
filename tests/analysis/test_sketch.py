"""A sketch proves only what the whole row shows, and spares most passes over that row."""

import random

import pytest
import torch

import decodekit as dk
from decodekit.analysis import stable
from decodekit.analysis.replay import replan
from decodekit.analysis.sketch import PENALTIES, Sketch
from decodekit_widgets.session.knobs import SLIDERS, notches

SIZE = 5000
SHAPES = {
    "flat": lambda row: row,
    "wide": lambda row: 4 * row,
    "peaked": lambda row: row.index_add(0, row.argmax()[None], torch.tensor([14.0])),
    "16 bits": lambda row: (3 * row + 20).bfloat16().float(),
    "masked": lambda row: torch.where(row > 1.5, 2 * row, -torch.inf),
}
NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def model_of(shape):
    """Some tokens are always likely, so that the text repeats them and penalties matter."""

    def logits(ids):
        row = torch.randn(SIZE, generator=torch.Generator().manual_seed(hash(ids) % 2**31))
        return SHAPES[shape](row + 2.5 * (torch.arange(SIZE) < 6))

    return dk.FunctionModel(logits, SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_what_a_sketch_proves_holds_on_the_whole_row(shape):
    rng, model, proved = random.Random(0), model_of(shape), 0
    for seed in range(12):
        settings = {name: rng.choice(notches(SLIDERS[name])[1:]) for name in rng.sample(NAMES, 3)}
        preset = rng.choice([None, "llama.cpp", "vllm"])
        if preset:
            settings.pop("no_repeat_ngram_size", None)
        trace = dk.generate(
            model, [0, 1, 2], preset=preset, seed=seed, max_new_tokens=4, **settings
        )
        for step, row, token_id in trace.route():
            sketch = Sketch(trace.plan, step, row, token_id)
            for name in NAMES[: 5 if preset else 6] * 2:
                values = sorted(rng.sample(notches(SLIDERS[name])[1:], 3))
                plans = [replan(trace, {name: value}) for value in values]
                ends = plans[::2] if name in PENALTIES else plans[:1]
                if sketch.proves(name, *ends):
                    proved += 1
                    for plan in plans if ends[1:] else ends:
                        scores = step.distribution(row, plan).final.scores
                        assert stable.pick(plan, step.index, scores) == token_id
    assert proved > 100


@pytest.mark.parametrize("shape", ["flat", "peaked"])
def test_bands_take_few_passes_over_whole_rows_and_are_those_without_sketches(shape, monkeypatch):
    trace = dk.generate(model_of(shape), [1], top_p=0.9, seed=0, max_new_tokens=30)
    passes, run = [], stable.run_stages
    monkeypatch.setattr(stable, "run_stages", lambda *given: passes.append(1) or run(*given))

    def bands():
        passes.clear()
        return [dk.stable_range(trace, name, notches(SLIDERS[name])) for name in NAMES]

    quick, few = bands(), len(passes)
    monkeypatch.setattr(Sketch, "proves", lambda *_: False)
    assert bands() == quick
    assert few < len(passes) / 10

"""The tuned CPU path gives the plain path's results, and stays away from users' models."""

import pytest
import torch
from helpers import DISTILGPT2, TINY, tiny

import decodekit as dk
from decodekit.backends.pytorch import packing, products

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN"),
]


@pytest.fixture(autouse=True)
def always_tune(monkeypatch):
    """Whether packing wins is decided by a clock, which a test must not depend on."""
    monkeypatch.setattr(
        products, "best_packing", lambda *_: products.Packing(products.panels, products.onednn)
    )


def is_tuned(hf_model):
    return any("forward" in vars(module) for module in hf_model.modules())


def assert_same_runs(tuned, plain, prompts):
    assert is_tuned(tuned.hf_model) != bool(tuned._tuning.decoder)
    assert not (is_tuned(plain.hf_model) or plain._tuning.decoder)
    for beams in (1, 4):
        settings = {"do_sample": False, "num_beams": beams, "num_return_sequences": beams}
        runs = (
            dk.generate_batch(m, prompts, max_new_tokens=10, **settings) for m in (tuned, plain)
        )
        for a, b in zip(*runs, strict=True):
            assert [s.token_ids for s in a.sequences] == [s.token_ids for s in b.sequences]
            for step, other in zip(a.steps, b.steps, strict=True):
                torch.testing.assert_close(step.logits, other.logits, atol=1e-3, rtol=0)


def test_distilgpt2_gives_the_plain_paths_greedy_and_beam_ids(distil):
    prompts = ["The lighthouse keeper opened the door and saw", "Today is"]
    assert_same_runs(dk.load(DISTILGPT2), distil, prompts)


@pytest.mark.parametrize("kind", TINY)
def test_every_architecture_gives_the_plain_paths_ids(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    assert_same_runs(dk.load(tmp_path), dk.load(tmp_path, tune=False), [[1, 7, 9, 11], [4, 8]])


def test_a_users_model_is_unchanged_by_loading_and_generating():
    hf = tiny("gpt2")

    def snapshot():
        weights = {name: (w.data_ptr(), w.tolist()) for name, w in hf.state_dict().items()}
        modules = [(m, set(vars(m)), m.training, len(m._forward_hooks)) for m in hf.modules()]
        return weights, modules, hf.config.to_dict(), hf.generation_config.to_dict()

    with torch.no_grad():
        hf(torch.tensor([[1]]))  # transformers sets some attributes on the first pass
    before, model = snapshot(), dk.load(hf, tune=True)
    dk.generate(model, [1, 7], num_beams=3, max_new_tokens=4)
    assert model.hf_model is hf
    assert snapshot() == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_precisions_are_left_as_they_are(dtype):
    hf = tiny("llama", dtype)
    assert (packing.pack(hf), is_tuned(hf), hf.dtype) == (False, False, dtype)


@pytest.mark.parametrize(
    ("on_several", "on_one", "kernels"),
    [
        ((2, 3), (2, 2, 3), ["addmm", "addmm"]),
        ((2, 3), (2, 2, 1), ["bmm", "addmm"]),
        ((2, 1), (2, 1, 3), ["addmm", "_linear_pointwise"]),
        ((2, 1), (2, 3, 1.95), ["_linear_pointwise", "_linear_pointwise"]),
    ],
)
def test_the_trial_decides_which_passes_are_packed(monkeypatch, on_several, on_one, kernels):
    """The times are those of the plain layout and oneDNN's; then of that winner, plain, panels."""
    monkeypatch.undo()
    monkeypatch.setattr(products, "_TRIAL_BYTES", 2**12)
    clock = [tick for time in on_several * 5 + on_one * 5 for tick in (0, time)]
    monkeypatch.setattr(products, "perf_counter", iter(clock).__next__)
    hf = tiny("gpt2")
    assert packing.pack(hf) == is_tuned(hf) == (kernels != ["addmm", "addmm"])
    for rows, kernel in zip((1, 3), kernels, strict=True):
        with torch.inference_mode(), torch.profiler.profile() as profile:
            hf.transformer.h[0].mlp.c_fc(torch.ones(rows, 1, 32))
        assert kernel in {event.name.partition("::")[2] for event in profile.events()}

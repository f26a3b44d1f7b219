"""Input that once hung, or failed obscurely, gets a quick ValueError that names it."""

from itertools import count, repeat

import pytest
from helpers import toy

import decodekit as dk
from decodekit.config.options import OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")

LONE = "a\ud800"


def beams(model):
    return dk.generate(model, [1], num_beams=2, max_new_tokens=4)


@pytest.mark.parametrize("kind", ["toy", pytest.param("real", marks=pytest.mark.download)])
def test_a_lone_surrogate_and_a_foreign_id_are_named(kind, request):
    model = toy() if kind == "toy" else request.getfixturevalue("distil")
    for call in (
        lambda: dk.generate(model, LONE),
        lambda: dk.generate(model, [1], stop_strings=LONE),
        lambda: dk.generate(model, [1], dry_multiplier=1, dry_sequence_breakers=[LONE]),
        lambda: dk.score(model, [1], LONE),
        lambda: beams(model).follow(LONE),
        lambda: model.vocabulary.encode(LONE),
        lambda: model.vocabulary.find(LONE),
        lambda: toy(1, None, tokens=[LONE]),
        lambda: toy(name=LONE),
    ):
        with pytest.raises(ValueError, match="lone surrogate"):
            call()
    for token_id in (-1, model.vocab_size, 2**70):
        for call in (model.vocabulary.label, lambda i: model.vocabulary.decode([1, i])):
            with pytest.raises(ValueError, match="outside the vocabulary"):
                call(token_id)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: dk.Settings(logit_bias=zip(count(), repeat(1.0))),
        lambda: dk.generate_batch(toy(), repeat([1])),
        lambda: dk.generate(toy(), range(10**30)),
        lambda: dk.stable_range(dk.generate(toy(), [1]), "top_k", range(10**9)),
        lambda: dk.stable_range(dk.generate(toy(), [1]), "top_k", count()),
        lambda: dk.sweep(toy(), [[1]], {"top_k": range(10**9)}),
        lambda: dk.distribution(range(10**9)),
        lambda: dk.multinomial(range(10**9), 1),
        lambda: dk.top_k_mask(range(10**9), 1),
    ],
)
def test_endless_and_huge_collections_are_refused(call):
    with pytest.raises(ValueError, match="the limit is"):
        call()


@pytest.mark.parametrize("value", [2**62, 2**63, 2**64 - 1])
@pytest.mark.parametrize("name", [name for name, o in OPTIONS.items() if type(o.default) is int])
def test_a_huge_count_works_or_is_refused(name, value, tmp_path):
    active = {"top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "eta_cutoff": 0.1, "xtc_probability": 1}
    active |= {"dry_multiplier": 1.0, "repetition_penalty": 1.1, "max_new_tokens": 2, "seed": 0}
    try:
        trace = dk.generate(toy(), [1], **active | {name: value})
    except ValueError as error:
        assert name in str(error)
    else:
        assert (name, value) != ("min_keep", 2**63)
        trace.save(tmp_path / "trace")
        assert dk.Trace.load(tmp_path / "trace").settings == trace.settings

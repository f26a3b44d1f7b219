"""The two promises: a released version's programs keep working, and its traces still open."""

import json
import pickle
from pathlib import Path

import pytest
from helpers import pages_with_examples, run_examples
from mock_server import WORDS, tokenizer

import decodekit as dk
from decodekit.models.tokenizer import TokenizerVocabulary

RELEASE = Path(__file__).parent / "5421adb"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.mark.parametrize("page", pages_with_examples(sorted(RELEASE.glob("examples/*.md"))))
def test_its_documented_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_its_documented_imports_work():
    from decodekit.presets import PRESETS, Preset
    from decodekit.vocabulary import Vocabulary

    from decodekit.analysis.stable import stable_spans

    assert dk.presets.PRESETS is PRESETS
    assert isinstance(dk.Settings("vllm").engine, Preset)
    trace = dk.Trace.load(RELEASE / "beams.safetensors")
    assert isinstance(trace.vocabulary, Vocabulary)
    assert next(stable_spans(trace, "length_penalty", [0.5])) == (1.0, 1.0)


@pytest.mark.parametrize("form", ["safetensors", "pickle"])
@pytest.mark.parametrize("name", EXPECTED)
def test_its_traces_open_whole(name, form):
    path = RELEASE / f"{name}.{form}"
    trace = pickle.loads(path.read_bytes()) if form == "pickle" else dk.Trace.load(path)
    assert EXPECTED[name] == {
        "texts": [s.text for s in trace.sequences],
        "token_ids": [s.token_ids for s in trace.sequences],
        "scores": [s.score for s in trace.sequences],
        "stages": [stage.name for stage in trace.stages],
        "engine": trace.engine,
        "seed": trace.settings.seed,
        "approximate_steps": trace.approximate_steps,
        "probs": pytest.approx([s.prob for s in trace.summaries()], abs=1e-6),
        "survivors": [s.survivors for s in trace.summaries()],
    }


def test_the_pickled_parts_of_a_trace_open():
    trace = dk.Trace.load(RELEASE / "beams.safetensors")
    settings, sequences, findings, vocabulary = pickle.loads(
        (RELEASE / "parts.pickle").read_bytes()
    )
    assert (settings, sequences) == (trace.settings, trace.sequences)
    assert [type(finding) for finding in findings] == [dk.Finding]
    assert vocabulary.decode(trace.token_ids) == trace.text


def test_a_tokenizers_vocabulary_works_with_only_the_attributes_that_it_pickled():
    vocabulary = TokenizerVocabulary(tokenizer(), len(WORDS))
    then = (
        "size",
        "special_ids",
        "_table",
        "_containing",
        "tokenizer",
        "has_chat_template",
        "_known",
    )
    vocabulary.__dict__ = {name: getattr(vocabulary, name) for name in then}
    assert vocabulary.piece(3) == f" {WORDS[3]}".encode()
    assert vocabulary.conventions({}).twins is None

"""The two promises: the release's programs keep working, and every release's traces still open."""

import json
import pickle
from pathlib import Path

import pytest
from helpers import pages_with_examples, run_examples

import decodekit as dk

HERE = Path(__file__).parent
RELEASE = HERE / "5011a82"
FILES = sorted([*HERE.glob("*/*.safetensors"), *HERE.glob("*/*.pickle")])
# Results that an example asserts and that were wrong. CHANGELOG.md lists each.
CORRECTED = {"presets.md": {'== (1.1, "imported")': '== (1.0, "default")'}}  # Ollama's penalty


@pytest.mark.parametrize("page", pages_with_examples(sorted(RELEASE.glob("examples/*.md"))))
def test_its_documented_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for wrong, right in CORRECTED.get(page.name, {}).items():
        assert wrong in text
        text = text.replace(wrong, right)
    (tmp_path / page.name).write_text(text, "utf-8")
    run_examples(tmp_path / page.name)


def test_its_documented_imports_work():
    from decodekit.analysis.stable import stable_spans
    from decodekit.config.presets import Preset
    from decodekit.engines.reading import import_settings
    from decodekit.engines.snippets import snippet
    from decodekit.tokens.vocabulary import Vocabulary

    trace = dk.Trace.load(RELEASE / "beams.safetensors")
    assert isinstance(dk.Settings("vllm").engine, Preset)
    assert isinstance(trace.vocabulary, Vocabulary)
    assert next(stable_spans(trace, "length_penalty", [0.5])) == (1.0, 1.0)
    assert import_settings({"num_beams": 3}).settings.num_beams == 3
    assert "num_beams=3" in snippet(trace)


def opened(path):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else dk.Trace.load(path)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_trace_opens_whole_and_again_once_it_is_saved_anew(path, tmp_path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    opened(path).save(tmp_path / "again")
    for trace in (opened(path), dk.Trace.load(tmp_path / "again")):
        found = {
            "texts": [s.text for s in trace.sequences],
            "token_ids": [s.token_ids for s in trace.sequences],
            "scores": [s.score for s in trace.sequences],
            "stages": [stage.name for stage in trace.stages],
            "engine": trace.engine,
            "seed": trace.settings.seed,
            "approximate_steps": trace.approximate_steps,
            "probs": pytest.approx([s.prob for s in trace.summaries()], abs=1e-6),
            "survivors": [s.survivors for s in trace.summaries()],
            "model_name": trace.model_name,
            "notes": list(trace.notes),
        }
        assert expected == {name: found[name] for name in expected}


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("compact", ("model", None, True, True, None, False)),
        ("served", ("server", "toy", True, True, None, True)),
        ("reply", ("reply", "SmolLM2-135M-Instruct-F32.gguf", False, False, 37, True)),
        ("reply_with_request", ("reply", "SmolLM2-135M-Instruct-F32.gguf", True, False, 37, True)),
    ],
)
def test_what_format_2_said_in_names_and_notes_becomes_fields(name, facts):
    trace = dk.Trace.load(RELEASE / f"{name}.safetensors")
    origin = trace.logits_from, trace.served_name, trace.has_settings, trace.has_vocabulary
    assert (*origin, trace.prompt_count, trace.steps[1].stored[0].is_logprobs) == facts

import copy
import json
import math
import os
import pickle
import random
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import DATA, constant, tiny, toy
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import decodekit as dk
from decodekit.checks import limits
from decodekit.config import presets
from decodekit.config.options import OPTIONS
from decodekit.results.drafts import DraftRound
from decodekit.stages.own.custom import Custom
from decodekit.storage import container, pack

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")

VERSION_1 = DATA / "trace_v1.safetensors"


def jitter(scores, history):
    """A stage that never does the same thing twice."""
    return scores + torch.rand_like(scores)


def contents(trace):
    """Everything that a trace holds or can replay, as plain values."""

    def node(prefix):
        return [(p.key, p.token_id, p.row, p.raw_logprob, p.total) for p in prefix.path()]

    def outcome(s):
        return node(s.prefix), s.text, s.score, s.finish_reason, s.length

    def stage(s):
        return replace(s, function=None) if isinstance(s, Custom) else s

    known = [(~step.logits.isnan()).any(0) for step in trace.steps]
    shown = [*trace.prompt_ids, *(i for mask in known for i in mask.nonzero()[:, 0].tolist())]
    values = {name: getattr(trace.settings, name) for name in OPTIONS}
    values["stages"] = [stage(Custom.wrap(s)) for s in values["stages"]]
    return {
        "about": (type(trace), trace.model_name, trace.engine, trace.notes, repr(trace)),
        "settings": (trace.settings.preset, values, [trace.settings.origin(n) for n in OPTIONS]),
        "plan": ([stage(s) for s in trace.stages], trace.plan.max_steps, trace.plan.limit_reason),
        "prompt": (trace.prompt, trace.prompt.given),
        "vocabulary": ([trace.vocabulary.piece(i) for i in shown], trace.vocabulary.special_ids),
        "weights": (trace.dtype, trace.identity.weights),
        "sequences": [outcome(s) for s in trace.sequences],
        "steps": [
            (
                (step.index, step.samples, dict(step.texts), step.line, step.approximate),
                [node(prefix) for prefix in step.prefixes],
                [(node(c.prefix), c.logprob, c.fate, c.margin) for c in step.candidates],
                [[outcome(s) for s in group] for group in (step.pool, step.evicted)],
                [
                    result.scores.numpy().tobytes()
                    for d in map(step.distribution, range(len(step.prefixes)))
                    for result in (d.raw, *d.stages)
                ],
            )
            for step in trace.steps
        ],
    }


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.safetensors"


def reloaded(trace, file):
    trace.save(file)
    loaded = dk.Trace.load(file)
    assert loaded.model is None
    assert contents(loaded) == contents(trace)
    return loaded


SEARCHES = [
    {},
    {"do_sample": False},
    {"num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.3},
    {"num_beams": 2, "do_sample": True},
    {"num_beams": 3, "stochastic_beams": True},
    {"mirostat": 2, "mirostat_tau": 3.0},
    {"preset": "llama.cpp", "dry_multiplier": 0.8, "xtc_probability": 0.5},
    {"preset": "internlm", "num_beams": 2},
    {"preset": "transformers", "bad_words_ids": [[1, 3]], "forced_eos_token_id": 2},
    {"preset": "ctranslate2", "top_k": 4, "no_repeat_ngram_size": 2},
    {"preset": "vllm", "top_k": -1, "logit_bias": {0: -math.inf, 4: 1.5}},
]


@pytest.mark.slow
@hypothesis_settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    search=st.sampled_from(SEARCHES),
    size=st.sampled_from([7, 400]),
    words=st.lists(st.text(max_size=3), min_size=1, max_size=4),
    steps=st.integers(0, 6),
    values=st.fixed_dictionaries(
        {"seed": st.integers(0, 2**64 - 1)},
        optional={
            "temperature": st.floats(0.1, 2),
            "top_p": st.floats(0.1, 1),
            "repetition_penalty": st.floats(0.5, 2),
            "stop_strings": st.text(min_size=1, max_size=2),
            "forced_token_ids": st.lists(st.integers(0, 6), max_size=2),
            "stages": st.just([jitter]),
            "order": st.just(["top_p", "temperature"]),
            "max_input_length": st.integers(1, 3),
            "max_trace_bytes": st.sampled_from([0, 20_000]),
        },
    ),
)
def test_a_saved_trace_loads_equal(tmp_path_factory, search, size, words, steps, values):
    model = toy(size, tokens=[words[i % len(words)] for i in range(size)], name=words[0])
    with dk.stream(model, [1, 4, 5], max_new_tokens=5, **search | values) as stream:
        list(zip(range(steps), stream, strict=False))
    reloaded(stream.trace, tmp_path_factory.getbasetemp() / "any.safetensors")


def test_a_real_trace_keeps_its_labels_and_reruns_once_it_has_its_model(distil, file):
    trace = dk.generate(distil, "Ünï 😀", max_new_tokens=4, top_k=20)
    loaded = reloaded(trace, file)
    assert loaded.vocabulary.label(47249) == distil.vocabulary.label(47249) == r"\xf0\x9f\x98"
    assert loaded.to_frame().equals(trace.to_frame())
    assert dk.diagnose(loaded) == dk.diagnose(trace)
    with pytest.raises(ValueError, match="with_model"):
        loaded.rerun()
    assert loaded.with_model(distil).rerun().token_ids == trace.token_ids


def test_an_encoder_decoder_trace_and_chat_messages_are_kept(file):
    trace = dk.generate(dk.load(tiny("t5")), [5, 6, 7], max_new_tokens=4, num_beams=2)
    messages = [{"role": "user", "content": [{"type": "text", "text": "<b>"}]}]
    reloaded(replace(trace, prompt=replace(trace.prompt, given=messages), notes=("a", "b")), file)


@pytest.mark.filterwarnings("ignore:transformers' repetition_penalty differs")
@pytest.mark.parametrize("search", [{"do_sample": True}, {"num_beams": 3}])
def test_a_recorded_trace_keeps_the_scores_that_its_engine_gave(file, search):
    hf_model, ids = tiny("llama"), torch.tensor([[0, 0, 1, 5], [1, 6, 7, 8]])
    with dk.record(hf_model) as recording:
        hf_model.generate(
            ids,
            attention_mask=(ids > 0).long(),
            max_new_tokens=5,
            repetition_penalty=1.5,
            logits_processor=[lambda input_ids, scores: scores.roll(1, -1)],
            **search,
        )
    assert [reloaded(trace, file).engine for trace in recording.traces] == ["transformers"] * 2


def test_a_custom_stage_keeps_its_effect_but_cannot_run_again(file):
    model = toy()
    loaded = reloaded(dk.generate(model, [1], stages=[jitter], max_new_tokens=3), file)
    assert loaded.stages == (Custom("jitter", None),)
    with pytest.raises(ValueError, match="recorded effect"):
        loaded.with_model(model).rerun()
    assert loaded.with_model(model).rerun(stages=None).stages == ()


def test_a_compact_file_can_spell_a_rejected_draft(file):
    model = toy(400, tokens=[f"w{i}" for i in range(400)])
    trace = dk.generate(model, [1], top_k=2, max_new_tokens=1, seed=0)
    worst = int(trace.steps[0].logits[0].argmin())
    trace = replace(trace, draft_rounds=(DraftRound(0, (worst,), 0, (0.0,), (0.5,)),))
    trace.save(file, compact=True)
    assert dk.Trace.load(file).vocabulary.piece(worst) == f"w{worst}".encode()


def test_the_version_1_file_of_beams_still_opens_whole():
    trace = dk.Trace.load(VERSION_1)
    assert [(s.text, round(s.score, 4), s.finish_reason) for s in trace.sequences] == [
        (" saw dog\n saw", -1.0991, "length"),
        (" cat é\n é", -1.3054, "length"),
        (" saw dog saw <b>", -1.3691, "length"),
    ]
    assert [stage.name for stage in trace.stages] == [
        "log_softmax",
        "repetition_penalty",
        "dislike_cats",
        "temperature",
        "top_k",
    ]
    assert (trace.settings.top_k, trace.settings.origin("top_k")) == (50, "preset")
    assert trace.settings.origin("eos_token_id") == "model config"
    assert (trace.prompt.given, trace.model_name) == ("the", "animals")
    for step in trace.steps:
        for c in step.candidates:
            replayed = step.distribution(c.parent).final.scores[c.token_id]
            assert float(replayed) == pytest.approx(c.logprob, abs=1e-5)


def test_the_version_1_file_of_samples_still_opens_whole():
    trace = dk.Trace.load(DATA / "trace_v1_samples.safetensors")
    assert [s.token_ids for s in trace.sequences] == [[210, 331, 274, 383], [106, 72, 352, 6]]
    assert (trace.settings.preset, trace.approximate_steps) == ("llama.cpp", [1, 2, 3])
    for step in trace.steps:
        for c in step.candidates:
            replayed = step.distribution(c.parent).probs[c.token_id]
            assert float(replayed) == pytest.approx(math.exp(c.logprob), abs=1e-5)


def test_a_later_change_to_a_preset_does_not_change_a_saved_trace(file, monkeypatch):
    trace = dk.generate(toy(), [1], preset="llama.cpp", max_new_tokens=3)
    before = contents(trace)
    trace.save(file)
    changed = replace(presets.PRESETS["llama.cpp"], defaults={"top_k": 2, "typical_p": 0.5})
    monkeypatch.setitem(presets.PRESETS, "llama.cpp", changed)
    assert contents(dk.Trace.load(file)) == before


@pytest.mark.parametrize("search", [{"top_k": -1}, {"top_p": 0.8}, {"num_beams": 2}], ids=str)
def test_a_file_opens_without_the_users_own_preset(file, search):
    rules = presets.Preset(
        order=("stages", "top_k", "top_p", "temperature"),
        beam_order=("log_softmax",),
        settings=frozenset({"num_beams"}),
        defaults={"temperature": 0.7, "top_k": 3},
        checks=presets.PRESETS["vllm"].checks,
        options={"top_k": {"keep_ties": False}},
    )
    with mock.patch.dict(presets.PRESETS, mine=rules):
        trace = dk.generate(toy(), [1], preset="mine", max_new_tokens=4, **search)
        before, settings = contents(trace), trace.settings.effective()
        trace.save(file)
    loaded = pickle.loads(pickle.dumps(dk.Trace.load(file)))
    assert contents(loaded) | {"about": None} == before | {"about": None}
    assert (loaded.settings.preset, loaded.settings.effective()) == ("mine", settings)
    assert ["not registered" in note for note in loaded.notes] == [True]
    again = loaded.with_model(toy()).rerun()
    assert (again.stages, again.token_ids) == (trace.stages, trace.token_ids)
    assert "mine" not in presets.PRESETS


def test_a_file_opens_when_options_have_come_or_gone(file):
    trace = dk.generate(toy(), [1], preset="llama.cpp", min_p=0, max_new_tokens=3)
    trace.save(file)
    document, tensors = container.read(file)
    del document["settings"]["min_p"]
    document["settings"]["idle"] = {"value": 0, "origin": "default"}
    document["settings"]["used"] = {"value": 1, "origin": "argument"}
    rewrite(file, document, tensors)
    loaded = dk.Trace.load(file)
    assert (loaded.settings.min_p, loaded.stages) == (0, trace.stages)
    assert ["'used'" in note for note in loaded.notes] == [True]


@pytest.mark.parametrize("name", [None, Path("a") / "b", 7])
def test_a_model_with_any_name_saves_a_file_that_loads(file, name):
    loaded = reloaded(dk.generate(toy(name=name), [1]), file)
    assert loaded.model_name == ("function" if name is None else str(name))


def test_a_version_1_file_of_a_nameless_model_opens(file):
    document, tensors = container.read(VERSION_1)
    rewrite(file, document | {"model_name": None}, tensors)
    assert dk.Trace.load(file).text == " saw dog\n saw"


def test_a_path_that_is_read_only_or_unreadable_gets_a_plain_error(file, monkeypatch):
    trace = reloaded(dk.generate(toy(), [1]), file)
    before = file.read_bytes()

    def refuse(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:  # permissions do not bind root
        patch.setattr(Path, "open", refuse)
        for action, verb in ((trace.save, "save"), (dk.Trace.load, "open")):
            with pytest.raises(
                PermissionError, match=f"^Cannot {verb} {file}: Permission denied.$"
            ):
                action(file)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="it is read-only"):
        trace.save(file)
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


def test_a_loaded_trace_drops_its_presets_defaults_with_the_preset(file):
    loaded = reloaded(dk.generate(toy(), [1], preset="llama.cpp", max_new_tokens=3), file)
    assert loaded.with_model(toy()).rerun(preset=None).stages == ()


@pytest.mark.slow
def test_opening_a_trace_imports_no_model_library():
    code = (
        "import sys, decodekit as dk; trace = dk.Trace.load(sys.argv[1]); dk.diagnose(trace); "
        "trace.to_frame(); print('transformers' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, VERSION_1], text=True)
    assert output.strip() == "False"


def test_a_failed_save_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    dk.generate(toy(), [1]).save(file)
    before = file.read_bytes()

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        dk.generate(toy(), [3]).save(file)
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


def test_a_file_gets_normal_permissions_and_keeps_its_own(file, tmp_path):
    trace, plain = dk.generate(toy(), [1]), tmp_path / "plain"
    plain.touch()
    trace.save(file)
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o640)
    trace.save(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_the_home_folder_links_and_any_name_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trace, link = dk.generate(toy(), [1]), tmp_path / "link"
    reloaded(trace, "~/läuft (1).trace")
    link.symlink_to(tmp_path / "läuft (1).trace")
    reloaded(trace.rerun(seed=5), link)
    assert link.is_symlink()


def test_a_loaded_trace_outlives_its_file(file):
    trace = dk.generate(toy(), [1])
    loaded = reloaded(trace, file)
    file.write_bytes(bytes(file.stat().st_size))
    assert contents(loaded) == contents(trace)


def test_folders_and_missing_paths_are_named(tmp_path):
    trace = dk.generate(toy(), [1])
    for action in (trace.save, dk.Trace.load):
        with pytest.raises(ValueError, match="is a folder"):
            action(tmp_path)
        with pytest.raises(FileNotFoundError, match="nowhere"):
            action(tmp_path / "nowhere" / "run")
        with pytest.raises(ValueError, match="Expected the path"):
            action(None)


def test_a_file_that_is_cut_short_or_changed_anywhere_is_refused(file):
    data = VERSION_1.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    broken = [data[:size] for size in (0, 4, header - 9, header, len(data) - 1)]
    broken += [data + b"\n", b"\xef\xbb\xbf" + data, data.replace(b"\n", b"\r\n") + b"\r\n"]
    for at in [*range(0, header - 8, 7), *range(header, len(data), 97)]:
        broken.append(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
    for content in broken:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|not a trace|newer"):
            dk.Trace.load(file)


def test_other_files_are_refused(file):
    for write in (lambda: torch.save({"a": 1}, file), lambda: file.write_text("version 1\n" * 9)):
        write()
        with pytest.raises(ValueError, match="not a trace file"):
            dk.Trace.load(file)
    save_file({"weight": torch.zeros(2)}, file, {"format": "pt"})
    with pytest.raises(ValueError, match="a safetensors file, but not a trace"):
        dk.Trace.load(file)


def test_a_newer_file_asks_for_an_upgrade(file):
    with safe_open(VERSION_1, "pt") as opened:
        save_file(load_file(VERSION_1), file, opened.metadata() | {"version": "4"})
    with pytest.raises(ValueError, match=r"version 4, which is newer.*Upgrade"):
        dk.Trace.load(file)


def test_sizes_are_refused_before_anything_is_allocated(file, monkeypatch):
    tensor = {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}
    header = json.dumps({"logits": tensor}).encode()
    for content in (len(header).to_bytes(8, "little") + header, (2**60).to_bytes(8, "little")):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            dk.Trace.load(file)
    monkeypatch.setattr(limits, "TRACE_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        dk.Trace.load(VERSION_1)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        dk.generate(toy(), [1]).save(file)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["model_name"], 3, r"model_name cannot be 3"),
        (["steps", 1, "candidates", 0, "token_id"], 99, "outside the vocabulary"),
        (["steps", 1, "candidates", 0, "fate"], "<b>", "fate cannot be"),
        (["steps", 1, "rows"], [0, 0, 0], "does not continue"),
        (["steps", 0, "logits"], [999], "row of logits that is missing"),
        (["steps", 0, "effects"], [], "do not match the stages"),
        (["sequences"], [], "0 sequences"),
        (["settings", "top_p", "value"], 7, "top_p must be"),
        (["stages", 1, "name"], "eval", "no stage called"),
        (["stages", 2, "parameters", "numbers"], None, "numbers cannot be None"),
        (["stages", 4, "parameters", "top_k"], -1, "top_k must be"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_on_loading(file, path, value, message):
    document, tensors = container.read(VERSION_1)
    rewrite(file, changed(document, path, value), tensors)
    with pytest.raises(ValueError, match=f"not a valid trace: .*{message}"):
        dk.Trace.load(file)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("logits", torch.zeros(1, 3), "as wide as the vocabulary"),
        ("logits", torch.full((1, 2), math.nan), "NaN"),
        ("logits", torch.zeros(1, 2, dtype=torch.int64), "not those of a trace"),
        ("piece_ends", torch.tensor([4, 2]), "pieces do not fit"),
        ("partial_values", torch.zeros(1), "do not line up"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(file, name, tensor, message):
    document, tensors = pack(dk.generate(constant([0.0, 1.0]), [0], max_new_tokens=1))
    container.write(file, document, tensors | {name: [tensor]})
    with pytest.raises(ValueError, match=message):
        dk.Trace.load(file)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trace_v1.safetensors", "trace_v1_samples.safetensors", "new"])
def test_whatever_a_field_holds_the_file_is_refused_or_works(file, name):
    dk.generate(toy(400), [1], top_p=0.9, max_new_tokens=2, seed=0).save(file, compact=True)
    document, tensors = container.read(file if name == "new" else DATA / name)
    rng, paths, refused = random.Random(0), list(paths_in(document)), 0
    odd = [None, True, -1, 0, 1, 2**70, 0.5, math.nan, "", "<b>", [], [[]], [0], {}]
    for _ in range(200):
        rewrite(file, changed(document, rng.choice(paths), rng.choice(odd)), tensors)
        try:
            trace = dk.Trace.load(file)
        except ValueError:
            refused += 1
            continue
        contents(trace), trace.to_frame(), dk.diagnose(trace), dk.compare(trace, trace)
    assert refused > 100


@pytest.mark.parametrize("search", [{"num_return_sequences": 2}, {"num_beams": 3}], ids=str)
def test_a_pickle_holds_what_a_file_does_and_a_copy_keeps_the_model(search):
    trace = dk.generate(toy(), [1], stages=[lambda s: s * 2], max_new_tokens=5, seed=0, **search)
    unpickled = pickle.loads(pickle.dumps(trace))
    assert (type(unpickled), unpickled.model) == (dk.Trace, None)
    assert contents(unpickled) == contents(trace)
    for other in (copy.copy(trace), copy.deepcopy(trace)):
        assert other.model is trace.model
        assert other.rerun().sequences == trace.sequences


def rewrite(file, document, tensors):
    """In the version that the tensors belong to."""
    with mock.patch.object(container, "VERSION", 1 if "top_ids" in tensors else container.VERSION):
        container.write(file, document, {name: [tensor] for name, tensor in tensors.items()})


def changed(document, path, value):
    result = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return result


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths_in(inner, (*path, key))

"""Copied code, run on the engine that it was written for, prints the trace's text."""

import json
import string
from urllib.request import urlopen

import pytest
import torch
import transformers as tf
from copied import arguments, executed, notes, printed
from helpers import SMOL, tiny

import decodekit as dk
from decodekit.engines.reading import import_settings
from decodekit.engines.snippets import ENGINES, snippet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")]
PROMPT = "the cat sat"
GREEDY = {"do_sample": False, "max_new_tokens": 12}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }} {% if m.content is string %}{{ m.content }}"
    "{% elif m.content %}{{ m.content[0].text }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}</s>{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}"
    "{% if enable_thinking is false %}no{% endif %}{% if add_generation_prompt %}a{% endif %}"
)
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]},
    {"role": "tool", "content": "sun"},
]


def letters():
    names = ["<pad>", "<s>", "</s>", "Ġ", *string.ascii_lowercase, *string.digits]
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>", "pad_token": "<pad>"}
    vocab = {name: token_id for token_id, name in enumerate(names)}
    return tf.GPT2Tokenizer(vocab=vocab, merges=[], chat_template=TEMPLATE, **special)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("gpt2", "t5")}
    for kind, folder in folders.items():
        tiny(kind).save_pretrained(folder)
        letters().save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def models(folders):
    return {kind: dk.load(folder, tune=False) for kind, folder in folders.items()}


@pytest.fixture(scope="module")
def converted(folders):
    converters = pytest.importorskip("ctranslate2").converters
    for folder in folders.values():
        converters.TransformersConverter(str(folder)).convert(str(folder / "ct2-model"))
    return folders


def cases(model, prompt=PROMPT, **base):
    """Each setting changes the text of the plain greedy run."""
    plain = dk.generate(model, prompt, **GREEDY | base)
    ids = plain.token_ids
    other = next(i for i in range(4, 40) if i not in ids)
    end = next(i for i in ids if i != ids[0]) if len(set(ids)) > 1 else ids[0]
    changes = [
        {"eos_token_id": [end]},
        {"eos_token_id": [end], "min_new_tokens": 9},
        {"suppress_tokens": [ids[0]]},
        {"bad_words_ids": [ids[1:3]]},
        {"repetition_penalty": 3},
        {"no_repeat_ngram_size": 1},
        {"forced_token_ids": [ids[0], other]},
        {"forced_token_ids": [ids[0], other], "repetition_penalty": 3},
        {"forced_token_ids": [other], "eos_token_id": [end], "min_new_tokens": 9},
    ]
    traces = [plain.rerun(**change) for change in changes]
    assert sum(trace.token_ids != ids for trace in traces) >= len(traces) - 1
    return [plain, *traces]


@pytest.mark.parametrize(
    ("kind", "prompt", "base"),
    [
        ("gpt2", PROMPT, {"preset": "ctranslate2"}),
        ("gpt2", [1, 9, 2, 7], {"preset": "ctranslate2", "penalize_prompt": True}),
        ("gpt2", PROMPT, {"preset": "ctranslate2", "penalize_prompt": True}),
        ("gpt2", CHAT, {"preset": "ctranslate2", "eos_token_id": None}),
        ("t5", PROMPT, {"preset": "ctranslate2"}),
    ],
)
def test_ctranslate2(kind, prompt, base, models, converted, monkeypatch):
    monkeypatch.chdir(converted[kind])
    for trace in cases(models[kind], prompt, **base):
        code = snippet(trace, "ctranslate2")
        assert (printed(code), notes(code)) == (trace.text, []), code


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_ctranslate2_searches_with_beams(kind, models, converted, monkeypatch):
    monkeypatch.chdir(converted[kind])
    runs = (dk.generate(models[kind], [i, 5], eos_token_id=None, **GREEDY) for i in range(4, 40))
    pairs = (
        (run, run.rerun(num_beams=4, num_return_sequences=2, length_penalty=0.5)) for run in runs
    )
    trace = next(beams for greedy, beams in pairs if beams.text != greedy.text)
    assert printed(snippet(trace, "ctranslate2")) == trace.text


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_transformers(kind, models):
    for trace in cases(models[kind]):
        code = snippet(trace, "transformers")
        assert (printed(code), notes(code)) == (trace.text, []), code


def test_llama_cpp(llama_server, real, monkeypatch):
    monkeypatch.setenv("LLAMA_SERVER_URL", llama_server)
    chat = [{"role": "user", "content": "Say yes."}]
    plain = dk.generate(real(SMOL), "one, one, one,", do_sample=False, max_new_tokens=6)
    traces = [
        plain.rerun(repetition_penalty=2, stop_strings="\n"),
        plain.rerun(suppress_tokens=plain.token_ids[:1]),
        plain.rerun(dry_multiplier=9, dry_sequence_breakers=None),
        plain.rerun(preset="llama.cpp", xtc_probability=1, xtc_threshold=0.02, min_p=0),
        plain.fork(1, 253),
        dk.generate(real(SMOL), chat, do_sample=False, max_new_tokens=6, min_new_tokens=6),
    ]
    assert plain.text not in [trace.text for trace in traces]
    for trace in (plain, *traces):
        code = snippet(trace, "llama.cpp")
        assert "http://" not in code
        assert (printed(code), notes(code)) == (trace.text, []), code


@pytest.mark.download
def test_code_for_a_connected_server_names_it_and_not_its_key(llama_server):
    model = dk.connect(f"{llama_server}/v1", api_key="sk-very-secret")
    trace = dk.generate(model, "The sky is", do_sample=False, max_new_tokens=3)
    assert not any("very-secret" in snippet(trace, engine) for engine in ENGINES)
    assert printed(snippet(trace, "llama.cpp")) == printed(snippet(trace)) == trace.text
    assert "the server's name" in snippet(trace, "transformers")


@pytest.mark.download
def test_the_settings_that_llama_server_reports_are_all_read(llama_server):
    with urlopen(f"{llama_server}/props") as reply:
        found = import_settings(json.load(reply)["default_generation_settings"]["params"])
    assert (found.engine, found.left_out) == ("llama.cpp", {})
    assert (found.settings.top_k, found.settings.seed, found.settings.order) == (40, None, ())


def test_a_checkpoints_place_is_kept_and_its_token_is_not(folders):
    folder = folders["gpt2"]
    model = dk.load(folder.parent, subfolder=folder.name, revision="v2", token="hf_secret")
    trace = dk.generate(model, PROMPT, **GREEDY)
    for engine in ENGINES:
        assert "hf_secret" not in snippet(trace, engine)
    for engine in ("decodekit", "transformers"):
        assert "revision='v2'" in snippet(trace, engine)
        assert printed(snippet(trace, engine)) == trace.text
    assert arguments(snippet(trace, "vllm"), "LLM")["revision"] == "v2"


def test_an_adapter_is_loaded_or_named(folders, models, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=20, lora_alpha=80, init_lora_weights=False, fan_in_fan_out=True)
        hf = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folders["gpt2"]), config)
    unsaved = dk.generate(dk.load(hf.eval(), models["gpt2"].tokenizer), PROMPT, **GREEDY)
    assert unsaved.text != dk.generate(models["gpt2"], PROMPT, **GREEDY).text
    assert all("'default'" in notes(snippet(unsaved, engine))[0] for engine in ENGINES)
    hf.save_pretrained("peft-adapter")
    hf.save_pretrained("mine")
    saved = dk.generate(dk.load("mine"), PROMPT, **GREEDY)
    for trace in (unsaved, saved):
        assert printed(snippet(trace)) == printed(snippet(trace, "transformers")) == unsaved.text
    assert all("'mine'" in snippet(saved, engine) for engine in ENGINES)
    assert arguments(snippet(saved, "vllm"), "LLM")["max_lora_rank"] == 32


def test_a_chat_appears_whole_in_every_engines_code(models):
    options = {"enable_thinking": False, "tools": [{"name": "look"}]}
    trace = dk.generate(models["gpt2"], CHAT, chat_template_kwargs=options, **GREEDY)
    for engine in ENGINES:
        assert repr(CHAT) in snippet(trace, engine)
        assert repr(options)[1:-1] in snippet(trace, engine)
    names = executed(snippet(trace, "transformers"))
    assert names["output"][0].tolist() == trace.prompt_ids + trace.token_ids
    assert printed(snippet(trace)) == trace.text

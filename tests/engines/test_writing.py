"""`write_settings`: what is written reads back the same, and the engines agree."""

import json
import math
import os
import random
import warnings

import pytest
import torch
from helpers import tiny, toy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_round_trip import VALUES

import decodekit as dk
from decodekit.config.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
TARGETS = {
    "transformers": "generation_config.json",
    "ollama": "Modelfile",
    "llama.cpp": "request.json",
    "vllm": "request.json",
    "openai": "request.json",
}
STOPS = ['say "hi"', "\n\n", 'a"\nb', " x ", "\nUser:", '"', '""', "#", "é\t漢", "true", "\\n"]
STOPS += ['"\nFROM other\nSYSTEM "', 'x"""']


def same_distributions(wanted, read):
    rng = random.Random(0)
    for _ in range(4):
        logits = [rng.gauss(0, 2) for _ in range(12)]
        prompt, history = ([rng.randrange(3, 8) for _ in range(n)] for n in (4, rng.randrange(9)))
        a, b = (dk.distribution(logits, history, s, prompt=prompt, seed=1) for s in (wanted, read))
        torch.testing.assert_close(a.probs, b.probs)


@st.composite
def some_settings(draw, engine):
    own = "vllm" if engine == "openai" else engine
    preset = draw(st.sampled_from([own, own, None, None, "llama.cpp", "vllm", "ctranslate2"]))
    names = [n for n in VALUES if PRESETS[preset].has(n) and n != "eos_token_id"]
    chosen = draw(st.lists(st.sampled_from(names), max_size=5, unique=True))
    return dk.Settings(preset, **{name: draw(VALUES[name]) for name in chosen})


@pytest.mark.parametrize("engine", TARGETS)
def test_a_file_reads_back_as_the_same_distribution_whatever_it_held(engine, tmp_path):
    outcomes, file = [], tmp_path / TARGETS[engine]

    @settings(
        max_examples=60, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck]
    )
    @given(some_settings(engine))
    def check(wanted):
        before = file.read_bytes() if file.exists() else None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* which is removed")
                dk.write_settings(wanted, file, engine)
        except ValueError as error:
            assert f"cannot be written for {engine}" in str(error)
            assert before == (file.read_bytes() if file.exists() else None)
            # An engine can be given whatever its own preset runs, but for bans and orders.
            assert wanted.preset != engine or wanted.given.keys() & {"order", "penalize_prompt"}
            return
        with warnings.catch_warnings(action="error"):
            read = dk.read_settings(file, engine)
        same_distributions(wanted, read)
        outcomes.append(wanted)

    check()
    assert len(outcomes) >= 12


@pytest.mark.parametrize(
    ("engine", "values", "named"),
    [
        ("ollama", {"temperature": 0.7, "top_p": 0.9}, "top_p before temperature"),
        ("ollama", {"no_repeat_ngram_size": 3, "dry_multiplier": 1}, "dry_multiplier and no_rep"),
        ("ollama", {"frequency_penalty": 0.5}, "frequency_penalty also sees the prompt"),
        ("ollama", {"json_schema": {"type": "object"}}, "cannot hold json_schema"),
        ("ollama", {"eos_token_id": 13}, "eos_token_id"),
        ("vllm", {"top_p": 0.9, "min_p": 0.1}, "min_p before top_p"),
        ("vllm", {"temperature": 3}, "temperature"),
        ("vllm", {"stop_strings": list("abcde")}, "more than 4"),
        ("vllm", {"logit_bias": {3: 500}}, "logit_bias"),
        ("vllm", {"bad_words_ids": [[3, 4]]}, "bad_words_ids"),
        ("vllm", {"num_beams": 4}, "num_beams"),
        ("openai", {"top_k": 5, "repetition_penalty": 1.1}, "top_k and repetition_penalty"),
        ("transformers", {"presence_penalty": 1}, "presence_penalty"),
        ("transformers", {"preset": "ollama", "repetition_penalty": 1.2}, "repeat_last_n=-1"),
        ("transformers", {"stages": [lambda scores: scores]}, "stages"),
        ("transformers", {"eos_token_id": None}, "switched off"),
        ("llama.cpp", {"mirostat": 2, "repetition_penalty": 1.2}, "skip repetition_penalty"),
        ("llama.cpp", {"forced_token_ids": [3]}, "forced_token_ids"),
    ],
)
def test_what_an_engine_would_not_follow_is_refused_by_name(engine, values, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        dk.write_settings(dk.Settings(**values), tmp_path / TARGETS[engine], engine)
    assert not list(tmp_path.iterdir())


def written(tmp_path, engine, old=None, **values):
    file = tmp_path / TARGETS[engine]
    if old is not None:
        file.write_text(json.dumps(old))
    assert dk.write_settings(dk.Settings(**values), file, engine) == file
    return json.loads(file.read_text("utf-8"), parse_constant=pytest.fail)


def test_neutral_values_are_spelled_out_and_no_length_or_seed_is_made_up(tmp_path):
    trace = dk.generate(toy(), [1], temperature=0.7, top_k=5)
    text = dk.write_settings(trace.settings, tmp_path / "Modelfile").read_text()
    assert text.splitlines()[1:] == [
        f"PARAMETER {line}"
        for line in (
            *("temperature 0.7", "top_k 5", "top_p 1.0", "min_p 0.0", "frequency_penalty 0.0"),
            *("presence_penalty 0.0", "repeat_penalty 1.0", "repeat_last_n 64", "num_predict -1"),
        )
    ]
    assert written(tmp_path, "transformers", temperature=0.7)["top_k"] == 0
    assert written(tmp_path, "openai", temperature=0) == dict.fromkeys(
        ("temperature", "frequency_penalty", "presence_penalty"), 0
    ) | {"top_p": 1}
    samplers = written(tmp_path, "llama.cpp", {}, temperature=0.7, top_p=0.9)["samplers"]
    assert samplers.index("temperature") < samplers.index("top_p")


def test_a_ban_takes_each_engines_form(tmp_path):
    bans = {"suppress_tokens": [3], "logit_bias": {4: -math.inf, 5: 1.5}}
    config = written(tmp_path, "transformers", **bans)
    assert (config["suppress_tokens"], config["sequence_bias"]) == ([3, 4], [[[5], 1.5]])
    assert written(tmp_path, "llama.cpp", **bans)["logit_bias"] == [
        [3, False],
        [4, False],
        [5, 1.5],
    ]
    assert written(tmp_path, "openai", {}, **bans)["logit_bias"] == {"3": -100, "4": -100, "5": 1.5}


def test_a_config_keeps_what_is_the_models_and_loses_its_old_settings(tmp_path):
    own = {"bos_token_id": 1, "eos_token_id": [2, 7], "note": "é", "max_new_tokens": 512}
    old = own | {"do_sample": True, "temperature": 0.6, "top_k": 20, "no_repeat_ngram_size": 3}
    new = written(tmp_path, "transformers", old, temperature=0)
    assert new == own | {"do_sample": False, "repetition_penalty": 1.0}
    assert list(new)[:4] == list(own)
    with pytest.warns(UserWarning, match="keeps its guidance_scale"):
        assert written(tmp_path, "transformers", {"guidance_scale": 2})["guidance_scale"] == 2


def test_a_request_keeps_its_messages_its_spelling_and_its_extra_body(tmp_path):
    old = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stop": ["x"]}
    more = {"max_completion_tokens": 9, "extra_body": {"top_k": 3, "min_tokens": 2, "priority": 1}}
    new = written(tmp_path, "vllm", old | more, top_k=7, max_new_tokens=20)
    assert new.items() >= (old | {"max_completion_tokens": 20}).items()
    assert new["extra_body"] == {"top_k": 7, "priority": 1, "min_p": 0, "repetition_penalty": 1}
    assert not {"max_tokens", "top_k"} & set(new)
    file = tmp_path / "ollama.json"
    file.write_text(json.dumps({"model": "m", "options": {"num_ctx": 8192, "top_k": 3}}))
    dk.write_settings(dk.Settings("ollama", top_k=9), file)
    assert json.loads(file.read_text())["options"].items() >= {"num_ctx": 8192, "top_k": 9}.items()


def test_a_request_that_is_read_changed_and_written_back_changes_only_there(tmp_path):
    schema = {"name": "person", "strict": True, "schema": {"type": "object"}}
    old = {"messages": [], "tools": [{"type": "function"}], "max_tokens": 512, "temperature": 1}
    old |= {"response_format": {"type": "json_schema", "json_schema": schema}}
    for engine in ("openai", "vllm"):
        (file := tmp_path / f"{engine}.json").write_text(json.dumps(old))
        changed = dk.read_settings(file, engine).replace(temperature=0.3)
        new = json.loads(dk.write_settings(changed, file, engine).read_text())
        assert new.items() >= (old | {"temperature": 0.3}).items()
        assert "chat_template_kwargs" not in new
        unlimited = dk.read_settings({"messages": []}, engine).replace(
            json_schema={"type": "array"}
        )
        new = json.loads(dk.write_settings(unlimited, file, engine).read_text())
        assert new["response_format"]["json_schema"] == schema | {"schema": {"type": "array"}}
        assert new["max_tokens"] == 512


def test_a_request_for_ollama_gets_options_even_beside_a_stray_setting(tmp_path):
    (file := tmp_path / "a.json").write_text('{"model": "m", "messages": [], "temperature": 1}')
    dk.write_settings(dk.Settings("ollama", temperature=0.3), file)
    assert dk.read_settings(file, "ollama").temperature == 0.3


def test_what_a_model_needs_stays_and_a_removed_list_is_named(tmp_path):
    old = {"forced_bos_token_id": 7, "suppress_tokens": [3], "num_return_sequences": 3}
    with pytest.warns(UserWarning, match=r"had suppress_tokens=\(3,\)"):
        new = written(tmp_path, "transformers", old | {"do_sample": True}, temperature=0)
    assert new == {"forced_bos_token_id": 7, "do_sample": False, "repetition_penalty": 1}


def test_settings_that_run_until_eos_are_not_cut_at_transformers_default(tmp_path):
    values = {"preset": "ollama", "top_p": 1}
    assert written(tmp_path, "transformers", **values)["max_new_tokens"] == 65_536
    assert (
        written(tmp_path, "transformers", {"max_length": 99}, **values).get("max_new_tokens")
        is None
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_modelfile_keeps_every_other_line_as_it_was(tmp_path, newline, encoding):
    kept = [
        "# mine\nFROM ./m.gguf\n",
        'TEMPLATE """{{ .Prompt }}\nPARAMETER top_k 1\n"""\n',
        "PARAMETER num_ctx 8192\nPARAMETER stop <|im_end|>\nSYSTEM Sé breve",
    ]
    old = kept[0] + "parameter top_k 3\n" + kept[1] + "PARAMETER typical_p 0.5\n" + kept[2]
    file = tmp_path / "smol.Modelfile"
    file.write_bytes(old.replace("\n", newline).encode(encoding))
    dk.write_settings(dk.Settings("ollama", top_k=9), file)
    text = file.read_bytes().decode()
    start = kept[0] + "PARAMETER top_k 9\n" + kept[1] + kept[2] + "\nPARAMETER temperature 0.8\n"
    assert text.startswith(start.replace("\n", newline))
    dk.write_settings(dk.Settings("ollama", top_k=9), file)
    assert file.read_bytes().decode() == text


@pytest.mark.parametrize("engine", TARGETS)
def test_stop_strings_stay_text(engine, tmp_path):
    for start in range(0, len(STOPS), 4):
        stops, file = tuple(STOPS[start : start + 4]), tmp_path / TARGETS[engine]
        dk.write_settings(dk.Settings(stop_strings=stops), file, engine)
        assert dk.read_settings(file, engine).stop_strings == stops


@pytest.mark.parametrize("stop", ['"""\nFROM other', "a\rb", "\x00", "\u00a0"])
def test_a_stop_string_that_ollama_would_misread_is_refused(stop, tmp_path):
    with pytest.raises(ValueError, match="cannot spell the stop string"):
        dk.write_settings(dk.Settings(stop_strings=stop), tmp_path / "Modelfile")


@pytest.mark.parametrize(
    ("name", "old", "message"),
    [
        ("generation_config.json", '{"top_k": 3,', "not valid JSON"),
        ("generation_config.json", "[1]", "JSON object"),
        ("config.json", '{"model_type": "gpt2"}', "architecture"),
        ("Modelfile", 'FROM m\nSYSTEM "open', "Line 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_whole(name, old, message, tmp_path):
    (file := tmp_path / name).write_text(old)
    with pytest.raises(ValueError, match=f"left as it was.*{message}"):
        dk.write_settings(dk.Settings("transformers"), file)
    assert file.read_text() == old


def test_a_write_that_fails_leaves_the_file_whole(tmp_path, monkeypatch):
    (file := tmp_path / "Modelfile").write_text("FROM m\n")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        dk.write_settings(dk.Settings(), file)
    assert ([*tmp_path.iterdir()], file.read_text()) == ([file], "FROM m\n")


def test_bad_arguments_are_named(tmp_path):
    for arguments, message in [
        ((dk.Settings(), tmp_path / "a.json"), "Say which engine"),
        ((dk.Settings(), tmp_path / "a.json", "olama"), "ollama"),
        ((dk.Settings(), tmp_path / "Modelfile", "vllm"), "a file of ollama"),
        ((dk.Settings(), tmp_path), "folder"),
        (({"top_k": 3}, tmp_path / "Modelfile"), "Settings"),
        ((dk.from_text(toy(), [1], " 4 5").settings, tmp_path / "Modelfile"), "unknown"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.write_settings(*arguments)


def test_a_models_own_config_converts_without_its_eos_ids(tmp_path):
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 7]}
    config["max_length"] = 4096
    wanted = dk.read_settings(config, "transformers")
    with pytest.warns(UserWarning, match="takes it from the model's file"):
        file = dk.write_settings(wanted, tmp_path / "request.json", "llama.cpp")
    same_distributions(wanted, dk.read_settings(file))


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1.4, "top_p": 0.9, "repetition_penalty": 1.3, "logit_bias": {5: 2}},
        {"do_sample": False, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "length_penalty": 0.5},
    ],
)
def test_transformers_loads_the_file_and_follows_it(values, tmp_path):
    import transformers as tf

    hf = tiny("llama")
    hf.generation_config.update(do_sample=True, top_k=3, min_p=0.2)
    hf.save_pretrained(tmp_path)
    wanted = dk.Settings(**values, max_new_tokens=6)
    dk.write_settings(wanted, tmp_path / "generation_config.json")
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded.generation_config.validate(strict=True)
    assert loaded.generation_config.eos_token_id == 2
    output = loaded.generate(
        torch.tensor([[1, 4, 5]]), output_scores=True, return_dict_in_generate=True
    )
    ids = output.sequences[0, 3:].tolist()
    ours = dk.generate(dk.load(hf), [1, 4, 5], wanted, forced_token_ids=ids * wanted.sampling)
    assert ours.token_ids == ids
    for step, scores in zip(ours.steps, output.scores * wanted.sampling, strict=False):
        torch.testing.assert_close(step.distribution().probs, scores[0].softmax(-1))


def test_llama_server_reports_the_values_of_the_request(llama_server, tmp_path):
    from ollama_server import post

    values = {"temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25, "max_new_tokens": 2}
    wanted = dk.Settings(**values, stop_strings=STOPS, suppress_tokens=[5])
    body = json.loads(dk.write_settings(wanted, tmp_path / "a.json", "llama.cpp").read_text())
    status, reply = post(llama_server, "/completion", body | {"prompt": "The sea"})
    reported = json.loads(reply)["generation_settings"]
    assert status == 200
    for key in body.keys() - {"logit_bias"}:
        assert reported[key] == pytest.approx(body[key]), key
    same_distributions(wanted, dk.read_settings(reported, "llama.cpp"))


def test_ollama_loads_the_modelfile_and_reports_its_values(ollama, tmp_path):
    import subprocess

    from llama_server import gguf_file
    from ollama_server import post, program

    (file := tmp_path / "Modelfile").write_text(
        f"FROM {gguf_file()}\nPARAMETER num_thread 1\nPARAMETER num_ctx 512\nSYSTEM Be brief.\n"
    )
    values = {"temperature": 0.5, "top_k": 7, "repetition_penalty": 1.25, "max_new_tokens": 3}
    dk.write_settings(dk.Settings(**values, stop_strings=STOPS), file)
    env = os.environ | {"OLLAMA_HOST": ollama, "HOME": str(tmp_path)}
    subprocess.run(
        [program(), "create", "ours", "-f", file], env=env, check=True, capture_output=True
    )
    shown = json.loads(post(ollama, "/api/show", {"model": "ours"})[1])
    pairs = [line.split(maxsplit=1) for line in shown["parameters"].splitlines()]
    assert [json.loads(value) for name, value in pairs if name == "stop"] == STOPS
    numbers = {name: float(value) for name, value in pairs if name != "stop"}
    wanted = {"temperature": 0.5, "top_k": 7, "top_p": 1, "repeat_penalty": 1.25, "num_predict": 3}
    assert numbers.items() >= wanted.items()
    assert shown["system"] == "Be brief."
    request = {"model": "ours", "prompt": "Count to ten.", "stream": False}
    assert json.loads(post(ollama, "/api/generate", request)[1])["eval_count"] <= 3

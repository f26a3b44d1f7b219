import json
import math
import pickle
import time
import warnings

import pytest
import transformers as tf
from helpers import DATA, constant, reference, tiny, toy

import decodekit as dk
from decodekit.checks import limits
from decodekit.engines.reading import import_settings, read_settings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLES = DATA / "settings"
PROMPT_PARTS = ["SYSTEM", "MESSAGE", "TEMPLATE"]
ENGINE_OF = {
    "generation_config.json": "transformers",
    "llama_request.json": "llama.cpp",
    "openai_request.json": "vllm",
    "Modelfile": "ollama",
    "sillytavern.json": "sillytavern",
    "webui.yaml": "text-generation-webui",
}


def stages(settings, model=None):
    trace = dk.generate(model or toy(size=50), [1], settings, max_new_tokens=2)
    return [stage.name for stage in trace.stages]


def assert_holds(settings, **expected):
    assert {name: getattr(settings, name) for name in expected} == expected


def sample(name):
    return json.loads((SAMPLES / name).read_bytes())


@pytest.mark.parametrize(("name", "engine"), ENGINE_OF.items())
def test_a_source_is_recognised_in_every_form_and_runs_quietly(name, engine, tmp_path):
    path = SAMPLES / name
    text, found = path.read_text("utf-8"), import_settings(path.read_bytes())
    assert (found.engine, list(found.left_out)) == (engine, PROMPT_PARTS * (name == "Modelfile"))
    warnings.filterwarnings("ignore", f"({'|'.join(PROMPT_PARTS)}) is left out")
    from_windows = text.replace("\n", "\r\n").encode("utf-8-sig")
    pasted = (f"```json\n{text}```\n", text.replace("\n", "\r"))
    for form in (path, str(path), text, from_windows, memoryview(from_windows), *pasted):
        assert read_settings(form) == found.settings
    assert pickle.loads(pickle.dumps(found.settings)) == found.settings
    trace = dk.generate(toy(size=50), [1], found.settings, max_new_tokens=3)
    trace.save(tmp_path / "trace")
    assert dk.Trace.load(tmp_path / "trace").settings == trace.settings
    assert "inert_setting" not in [finding.kind for finding in dk.diagnose(trace)]


def test_a_generation_config_gives_what_transformers_does_with_it():
    hf = tiny("gpt2")
    values = {"num_beams": 2, "max_new_tokens": 8, "repetition_penalty": 1.4}
    config = tf.GenerationConfig(**values, sequence_bias=[[[5], 1.5]], pad_token_id=0)
    trace = dk.generate(dk.load(hf), [3, 4], read_settings(config))
    assert [trace.token_ids] == reference(hf, [3, 4], **values, sequence_bias=[[[5], 1.5]])[0]
    settings = read_settings(SAMPLES / "generation_config.json")
    assert_holds(settings, preset="transformers", top_k=50, eos_token_id=(2, 7), temperature=0.6)


def test_a_llama_server_request_keeps_its_order_and_runs_only_the_listed_samplers():
    settings = read_settings(sample("llama_request.json"))
    assert stages(settings) == ["logit_bias", "repetition_penalty", "temperature", "top_k"]
    assert_holds(settings, max_new_tokens=24, seed=None, repeat_last_n=64, stop_strings=("Café",))
    assert settings.logit_bias == ((3, -math.inf), (4, 1.5))
    assert stages(read_settings({"samplers": "mk", "temperature": 0})) == ["min_p", "top_k"]
    after_zero = {"samplers": "tx", "temperature": 0, "xtc_probability": 1}
    assert stages(read_settings(after_zero)) == ["greedy"]
    assert read_settings({"n_predict": -1}).max_new_tokens == limits.OPEN_ENDED_STEPS


def test_an_openai_request_has_its_extra_body_and_clamped_biases():
    settings = read_settings(sample("openai_request.json"))
    assert_holds(settings, preset="vllm", max_new_tokens=12, num_return_sequences=2, top_k=5)
    assert_holds(settings, min_new_tokens=2, stop_strings=("Café",), logit_bias=((3, -100), (4, 2)))


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_tools_join_the_chat_templates_arguments(engine):
    request = {"tools": [{"type": "function"}], "chat_template_kwargs": {"enable_thinking": False}}
    arguments = read_settings(request, engine).chat_template_kwargs
    assert arguments == {"tools": request["tools"], "enable_thinking": False}


def test_ctranslate2s_arguments_are_read_as_far_as_they_name_ids():
    found = import_settings({"sampling_topk": 5, "max_length": 9, "beam_size": 2, "end_token": "."})
    assert_holds(found.settings, preset="ctranslate2", top_k=5, max_new_tokens=9)
    assert set(found.left_out) == {"beam_size", "end_token"}


def test_a_chat_has_no_default_length_and_a_completion_has_16():
    model = constant([0.0, 1], context_length=30)
    lengths = [
        len(dk.generate(model, [0], read_settings({"model": "m", key: []})).steps)
        for key in ("messages", "prompt")
    ]
    assert lengths == [30, 16]


@pytest.mark.parametrize(
    ("source", "ids"),
    [
        ({"stop_token_ids": [7]}, (0, 7)),
        ({"stop_token_ids": []}, (0,)),
        ({"stop_token_ids": [7], "ignore_eos": True}, (7,)),
        ({"ignore_eos": True}, ()),
    ],
)
def test_vllms_stop_ids_add_to_the_models_unless_eos_is_ignored(source, ids):
    trace = dk.generate(toy(eos=0), [1], read_settings(source, "vllm"))
    assert trace.settings.eos_token_id == trace.rerun().settings.eos_token_id == ids


@pytest.mark.parametrize(
    "source", [{"n_predict": 3, "ignore_eos": True}, {"temp": 1, "ban_eos_token": True}]
)
def test_the_others_ban_eos(source):
    trace = dk.generate(constant([0.0, 99], eos=1), [0], read_settings(source), max_new_tokens=5)
    assert trace.token_ids == [0] * 5


@pytest.mark.parametrize(("engine", "top_k"), [("vllm", 3), ("openai", 0), ("ollama", 40)])
def test_the_models_config_fills_gaps_only_where_the_engine_lets_it(engine, top_k):
    model = toy()
    model.generation_config["top_k"] = 3
    settings = read_settings({"temperature": 0.5}, engine)
    assert dk.generate(model, [1], settings, max_new_tokens=1).settings.top_k == top_k


def test_a_modelfile_has_ollamas_defaults_and_its_blocks_are_only_text():
    with pytest.warns(UserWarning, match="changes the text") as caught:
        settings = read_settings(SAMPLES / "Modelfile")
    assert [str(warning.message).split()[0] for warning in caught] == PROMPT_PARTS
    assert_holds(settings, temperature=0.4, top_k=40, top_p=0.9, min_p=0, repetition_penalty=1)
    assert_holds(settings, max_new_tokens=48, stop_strings=("<|im_end|>", "Frage für dich:"))
    assert (settings.origin("temperature"), settings.origin("top_p")) == ("argument", "preset")
    options = {"temperature": 0.4, "num_predict": 48, "stop": list(settings.stop_strings)}
    assert read_settings({"model": "m", "prompt": "Hi", "options": options}) == settings
    assert read_settings(options) == settings
    assert read_settings(f"PARAMETER seed {2**60 + 1}").seed == 2**60 + 1


def test_a_webui_preset_has_its_units_defaults_and_order():
    settings = read_settings(SAMPLES / "webui.yaml")
    assert_holds(settings, epsilon_cutoff=3e-4, eta_cutoff=9.5e-4, top_k=0, penalize_prompt=True)
    assert_holds(settings, repeat_last_n=1024, dry_penalty_last_n=1024)
    assert settings.dry_sequence_breakers == ("\n", "»")
    assert stages(settings)[2:] == ["epsilon_cutoff", "eta_cutoff", "min_p", "temperature"]
    plain = read_settings("temperature: 2\nmin_p: 1e-2\ntop_k: 3\nno_repeat_ngram_size: 2")
    assert stages(plain) == ["temperature", "top_k", "min_p", "no_repeat_ngram_size"]
    listed = read_settings("top_k: 3\ntop_p: 0.5\nmin_p: 0.1\nsampler_priority: |\n top_p\n top_k")
    assert stages(listed) == ["min_p", "top_p", "top_k"]


def test_a_sillytavern_preset_is_read_for_a_back_end():
    settings = read_settings(SAMPLES / "sillytavern.json")
    assert_holds(settings, temperature=1.3, repeat_last_n=-1, dry_penalty_last_n=-1)
    assert_holds(settings, epsilon_cutoff=2e-4, max_new_tokens=30, max_length=None)
    assert_holds(settings, dry_sequence_breakers=("\n", "»"), suppress_tokens=(5, 6))
    assert_holds(settings, xtc_threshold=0.15)  # kept for when XTC is switched on
    assert stages(settings)[4:] == ["min_p", "temperature", "top_p", "epsilon_cutoff"]
    last = read_settings(sample("sillytavern.json") | {"temperature_last": True})
    assert stages(last)[4:] == ["min_p", "top_p", "epsilon_cutoff", "temperature"]
    assert read_settings({"preset": sample("sillytavern.json"), "instruct": {}}) == settings

    ranges = {"rep_pen_range": 64, "dry_penalty_last_n": 64}
    llama = read_settings(sample("sillytavern.json") | ranges, "llama.cpp")
    assert stages(llama)[1:3] == ["dry_multiplier", "repetition_penalty"]
    assert stages(llama)[4:] == ["top_p", "min_p", "temperature"]
    assert llama.logit_bias == ((5, -math.inf), (6, -math.inf))


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ({"temp": 1, "top_a": 0.2, "tfs": 1}, "top_a"),
        ({"temp": 1, "dynatemp": True, "max_temp": 3}, "dynatemp"),
        ({"temp": 1, "mirostat_mode": 1}, "mirostat_mode"),
        ({"temp": 1, "banned_tokens": "[4]\nshivers"}, "banned_tokens"),
        ({"temp": 1, "logit_bias": [{"text": "42", "value": 1}]}, "logit_bias"),
        ({"n_predict": 1, "grammar": 'root ::= "a"'}, "grammar"),
        ({"n_predict": 1, "logit_bias": [["42", 1]]}, "logit_bias"),
        ({"n_predict": 1, "samplers": ["top_k", "infill"]}, "samplers.*infill"),
        ({"n_predict": 1, "n_probs": 1, "repetition_penalty": 2}, "repetition_p.*repeat_penalty"),
        ({"max_tokens": 1, "bad_words": ["cat"]}, "bad_words"),
        ({"max_tokens": 1, "temprature": 0}, "temprature"),
        ({"do_sample": True, "guidance_scale": 1.5, "penalty_alpha": 0}, "guidance_scale"),
        ({"sequence_bias": [[[1, 2], 1.0]]}, "sequence_bias"),
        ({"options": {"top_k": 1}, "temperature": 0}, "temperature .outside options"),
        ("FROM x\nPARAMETER tfs_z 0.9", "tfs_z"),
    ],
)
def test_a_key_that_changes_the_text_and_is_not_carried_over_is_named(source, key):
    with pytest.warns(UserWarning, match=f"^{key}") as caught:
        read_settings(source)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_fields_of_an_unused_stage_may_hold_anything():
    source = {"temp": 1, "top_k": -1, "dry_multiplier": 0, "dry_base": 0, "dry_allowed_length": 0}
    assert stages(read_settings(source)) == []


def test_the_report_says_what_was_taken_and_what_was_not():
    found = import_settings('{"temp": 0.5, "top_a": 0.2, "tfs": 1, "banned_tokens": "[4]\\nno"}')
    assert found.taken == {"temp": "temperature", "banned_tokens": "suppress_tokens"}
    assert (set(found.left_out), found.ignored) == ({"top_a", "banned_tokens"}, ("tfs",))
    assert found.settings.suppress_tokens == (4,)
    with pytest.raises(ValueError, match="Expected settings by name"):
        import_settings(str(SAMPLES / "Modelfile"))


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ({"do_sample": True, "temperature": 0.5}, "transformers"),
        ({"do_sample": True, "repetition_penalty_range": 5}, "text-generation-webui"),
        ("temperature: 0.5\ndo_sample: true\nfrequency_penalty: 1", "text-generation-webui"),
        ("do_sample: false", "text-generation-webui"),
        ("top_k: 7  # as llama-server has it", "text-generation-webui"),
        ({"model": "m", "messages": [], "temperature": 0.5}, "vllm"),
        ({"model": "m", "messages": [], "repeat_penalty": 1.2}, "llama.cpp"),
        ({"prompt": "Hi", "repeat_penalty": 1.2}, "llama.cpp"),
        ({"temperature": 1, "num_ctx": 512}, "ollama"),
    ],
)
def test_the_keys_tell_the_source(source, engine):
    assert import_settings(source).engine == engine


@pytest.mark.parametrize("source", [{"temperature": 0.5, "top_p": 0.9}, {"repeat_penalty": 1.2}])
def test_keys_that_fit_several_engines_ask_for_one(source):
    with pytest.raises(ValueError, match=r"engine=.*'llama\.cpp', 'ollama'"):
        read_settings(source)
    assert read_settings(source, engine="llama.cpp").min_p == 0.05
    assert read_settings(source, engine="ollama").min_p == 0
    with pytest.raises(ValueError, match=r"Did you mean 'llama\.cpp'"):
        read_settings(source, engine="llamacpp")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (7, "not int"),
        (b"[1]", "not list"),
        ({"colour": 1}, "no decoding setting.*colour"),
        ('{"temp": 1,}', "not valid JSON.*line 1"),
        ("top_k: 1\n top_p: [", "YAML.*line 2"),
        ("stop: é".encode("cp1252"), "not UTF-8"),
        ('FROM x\nSYSTEM """a\nPARAMETER top_k 1', "Line 2"),
        ("FROM x\nPARAMETER top_k", "Line 2"),
        ("PARAMETER temperature 0,7", "temperature must be a number.*'0,7'"),
        ({"temp": -1}, "read temp.*at least 0"),
        ('{"temp": NaN}', "read temp"),
        ('// mine\n{"temp": 1}', "not valid JSON.*line 1"),
        ({"temp": 1, "temperature_last": "false"}, "temperature_last must be False or True"),
        ({"temp": 1, "dry_multiplier": 1, "dry_base": 0}, "read dry_base"),
        ({"n_predict": 1, "logit_bias": [3]}, "read logit_bias"),
        ({"n_predict": 1, "samplers": [3]}, "read samplers"),
        ({"max_tokens": 1, "extra_body": 3}, "extra_body"),
        (SAMPLES, "folder"),
    ],
)
def test_bad_input_is_refused_with_its_cause(source, message):
    with pytest.raises(ValueError, match=message):
        read_settings(source)


def test_nothing_in_a_file_is_executed(tmp_path):
    made = tmp_path / "made"
    with pytest.raises(ValueError, match="plain YAML"):
        read_settings(f"top_k: !!python/object/apply:os.mkdir [{str(made)!r}]")
    assert not made.exists()


@pytest.mark.slow
def test_huge_and_deeply_nested_input_is_refused_quickly(tmp_path):
    huge, endless = tmp_path / "huge.json", []
    with huge.open("wb") as file:
        file.truncate(2**32)
    endless += [endless, endless]
    cases = [
        (huge, "too large"),
        ('{"temp": ' + "[" * 10**6, "too deeply"),
        ('{"temp": ' + "[" * 100 + "]" * 100 + "}", "too deeply"),
        ("temp: " + "[" * 10**4, "too deeply"),
        ("temp: 1\n" * 10**5, "limit"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        ({"temp": endless}, "limit"),
        ("FROM x\n" + " " * 10**6 + '\nSYSTEM "' + '" x' * 10**5, "Line 3"),
    ]
    for source, message in cases:
        start = time.process_time()
        with pytest.raises(ValueError, match=message):
            read_settings(source)
        assert time.process_time() - start < 3, message


@pytest.mark.parametrize(
    "command",
    [
        'llama-server --temp 0.3 --top-k 7 -n 9 -r "User:" --api-key secret',
        "./llama-cli \\\n --temperature 0.3 --top_k 7 \\\r\n  --n-predict 9 -r User: | tee log",
        '#!/bin/sh\n# --temp 2\nexec llama-server --temp=0.3 --top-k 7 --predict 9 -r "User:"',
        'C:\\llama\\llama-server.exe ^\n --temp 0.3 `\n --top-k 7 -n 9 --reverse-prompt "User:"',
        "--temp 0.3 --top-k 7 -n 9 -r User:",
        "llama-cli --temp 0.3 --top-k 7 -n 9 -r User: | head -n 20",
        """ssh -l me host "bash -c 'llama-server --temp 0.3 --top-k 7 -n 9 -r User:'" -n""",
        "cmake --build . -j 8 && srun -s x ./llama-server --temp 0.3 --top-k 7 -n 9 -r User:",
        "llama-server -r User: -n 9 --top-k 7 --temp 0.3; python eval.py --temperature 1",
        "llama-server --temp 0.3 --top-k 7 -n 9 -r User: &\ncurl -s localhost",
        "BIN=bin/llama-server\ncd build && $BIN --temp 0.3 --top-k 7 -n 9 -r User:",
        "llama-server -m a#1.gguf --temp 0.3 --top-k 7 -n 9 -r User:  # it's --temp 0.9 elsewhere",
        'llama-cli -p "Hi; you & I\n### Answer:" --temp 0.3 --top-k 7 -n 9 -r User:',
    ],
)
def test_a_command_line_is_a_request_to_llama_server(command):
    settings = read_settings(command)
    assert settings == read_settings(
        {"temperature": 0.3, "top_k": 7, "n_predict": 9, "stop": "User:"}
    )
    assert "secret" not in repr(import_settings(command))


def test_a_command_lines_lists_and_faults():
    settings = read_settings(
        "llama-server --samplers 'temp;top-k' -l 5+1.5 -l 6-inf --ignore-eos -s -1 "
        "--dry-sequence-breaker '\\n' --dry-sequence-breaker x"
    )
    assert_holds(settings, order=("temperature", "top_k"), top_p=1, seed=None, min_length=2**31)
    assert_holds(settings, dry_sequence_breakers=("\n", "x"))
    assert dict(settings.logit_bias) == {5: 1.5, 6: float("-inf")}
    assert read_settings("llama-server -m a.gguf") == dk.Settings("llama.cpp")
    assert list(import_settings("llama-server --grammar-file a.gbnf").left_out) == ["grammar"]
    for command, message in (
        ("llama-server --temp", "needs a value"),
        ("--temp hot", "temperature"),
    ):
        with pytest.raises(ValueError, match=message):
            read_settings(command)


def test_lm_studios_presets_old_and_new():
    older = {"temp": 0.2, "antiprompt": ["[Q]"], "pre_prompt": "Be brief.", "input_prefix": ""}
    found = import_settings(
        {"name": "Brief", "load_params": {"n_ctx": 9}, "inference_params": older}
    )
    assert (found.engine, list(found.left_out)) == ("lm-studio", ["pre_prompt"])
    assert_holds(found.settings, temperature=0.2, stop_strings=("[Q]",), repetition_penalty=1.1)
    values = {"temperature": 0.2, "minPSampling": {"checked": False, "value": 0.3}}
    values["maxPredictedTokens"] = {"checked": True, "value": 9}
    fields = [{"key": f"llm.prediction.{key}", "value": value} for key, value in values.items()]
    newer = read_settings({"name": "Brief", "operation": {"fields": fields}})
    assert_holds(newer, temperature=0.2, min_p=0, max_new_tokens=9, top_k=40)


def test_a_sillytavern_range_of_0_is_off_on_llama_server():
    preset = {"temp": 1, "rep_pen": 1.3, "rep_pen_range": 0, "dry_penalty_last_n": 0}
    assert_holds(read_settings(preset), repeat_last_n=-1)
    assert_holds(read_settings(preset, "llama.cpp"), repeat_last_n=0, dry_penalty_last_n=0)
    with pytest.raises(ValueError, match="chat completion preset"):
        read_settings({"chat_completion_source": "openai", "temperature": 1})


def test_ollama_ignores_mirostat():
    found = import_settings("PARAMETER mirostat 2\nPARAMETER mirostat_tau 3")
    assert (found.settings.mirostat, list(found.left_out)) == (0, ["mirostat"])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig", "utf-32"])
@pytest.mark.parametrize("name", ["webui.yaml", "llama_request.json", "Modelfile"])
def test_a_file_from_powershell_reads_like_a_clean_one(name, encoding):
    text = (SAMPLES / name).read_text("utf-8")
    saved = text.replace("\n", "\r\n").encode(encoding)
    assert import_settings(saved) == import_settings(text)


def test_a_line_of_words_is_not_taken_for_a_path():
    with pytest.raises(ValueError, match="not the text 'make it less random'"):
        read_settings("make it less random")
    with pytest.raises(FileNotFoundError):
        read_settings("My presets/none.json")

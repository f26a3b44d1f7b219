"""`dk.load`: names, folders and objects, and what it says when it cannot."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from helpers import DISTILGPT2, TINY, reference, tiny

import decodekit as dk
from decodekit.backends import hub

PROMPT = [1, 7, 9]


@pytest.fixture
def folder(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def greedy(model):
    return dk.generate(model, PROMPT, do_sample=False, max_new_tokens=6).token_ids


def test_a_hub_name_gives_a_float32_model_with_its_tokenizer(distil):
    assert (distil.name, distil.backend, distil.context_length) == (DISTILGPT2, "torch", 1024)
    assert (distil.hf_model.dtype, distil.vocab_size) == (torch.float32, 50257)
    assert distil.vocabulary.encode(" New York") == [968, 1971]


def test_a_folder_and_an_object_give_transformers_ids(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("USERPROFILE", str(folder.parent))
    expected = reference(tiny("gpt2"), PROMPT, max_new_tokens=6)[0][0]
    for source in (folder, f" {folder} ", f"~/{folder.name}", tiny("gpt2")):
        assert greedy(dk.load(source)) == expected


def test_a_loaded_model_passes_through(distil):
    assert dk.load(distil) is distil


def test_a_folders_tokenizer_is_used_and_without_one_text_is_refused(folder):
    with pytest.raises(ValueError, match="no tokenizer"):
        dk.generate(dk.load(folder), "ab")
    tf.GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained(folder)
    assert dk.generate(dk.load(folder), "ab", max_new_tokens=1).prompt_ids == [0, 1]


def test_the_cpu_default_is_float32_whatever_the_checkpoint_holds(tmp_path):
    tiny("llama", torch.bfloat16).save_pretrained(tmp_path)
    dtypes = [dk.load(tmp_path, dtype=d).hf_model.dtype for d in (None, "auto", torch.float64)]
    assert dtypes == [torch.float32, torch.bfloat16, torch.float64]


def test_a_missing_name_gets_one_line_that_names_it(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"'nobody/no-model'\. Check the spelling") as error:
        dk.load("nobody/no-model")
    assert "\n" not in str(error.value)


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"gone'\. There is no such folder"):
        dk.load(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        dk.load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_a_plain_error(folder, file):
    (folder / file).write_text("{}" if "token" in file else "cut short")
    with pytest.raises(ValueError, match="Could not load the model"):
        dk.load(folder)


def test_weights_that_do_not_fit_the_config_are_a_plain_error(folder):
    edit_config(folder, vocab_size=41)
    with pytest.raises(ValueError, match="do not fit"):
        dk.load(folder)


def test_a_checkpoint_with_no_language_head_is_refused(tmp_path):
    tf.LlamaModel(TINY["llama"]()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weights for lm_head"):
        dk.load(tmp_path)


def test_a_repositorys_code_runs_only_when_asked(folder, monkeypatch, capfd):
    marker = folder / "ran"
    (folder / "own.py").write_text(
        f"import transformers as tf\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(tf.GPT2Config):\n    model_type = 'own'\n"
        "class Own(tf.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own", auto_map=classes)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "code"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    capfd.readouterr()
    with pytest.raises(ValueError, match="pass trust_remote_code=True"):
        dk.load(folder)
    with pytest.raises(ValueError, match="trust_remote_code must be True or False"):
        dk.load(folder, trust_remote_code="no")
    assert (marker.exists(), *capfd.readouterr()) == (False, "", "")
    assert type(dk.load(folder, trust_remote_code=True).hf_model).__name__ == "Own"
    assert marker.exists()


def test_progress_names_each_phase(folder):
    reports = []
    dk.load(folder, progress=lambda *report: reports.append(report))
    phases = ["Fetching the tokenizer", "Loading the weights", "Preparing the weights"]
    assert reports == [(phase, None) for phase in phases]


def test_a_download_reports_its_fraction_and_prints_nothing(capfd):
    reports = []
    bar = hub._download_bar(lambda *report: reports.append(report))
    with bar(total=4_000_000, unit="B", mininterval=0) as download:
        download.update(1_000_000)
    assert reports[-1] == ("Downloading 4 MB", 0.25)
    assert capfd.readouterr() == ("", "")


def test_loading_prints_nothing_in_a_fresh_process():
    code = f"import decodekit as dk; dk.load({DISTILGPT2!r}, tune=False, progress=lambda *_: 0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_loads_in_threads_leave_transformers_logging_as_it_was(folder):
    level = tf.logging.get_verbosity()
    with ThreadPoolExecutor(3) as pool:
        outputs = [greedy(model) for model in pool.map(dk.load, [folder] * 3)]
    assert outputs == [greedy(dk.load(folder))] * 3
    assert tf.logging.get_verbosity() == level


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("onnxruntime", lambda: dk.load(backend="onnx")),
        ("ctranslate2", lambda: dk.record_ctranslate2(None, None, "")),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, package, call):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install (\w+ )*{package}( \w+)*$"):
        call()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (" ", {}, "name is empty"),
        (42, {}, "not int"),
        ("any", {"backend": "onxx"}, "Did you mean 'onnx'"),
        ("any", {"dtype": "int8"}, "Unknown dtype"),
        ("any", {"device": "cuda:99"}, "'cuda:99' is not available"),
        ("any", {"device": "abacus"}, "'abacus' is not available"),
        ("any", {"cache_bytes": -1}, "cache_bytes must be"),
        ("any", {"progress": True}, "progress must be"),
        ("any", {"tokenizer": "gpt2"}, "tokenizer, not str"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        dk.load(model, **options)


@pytest.mark.parametrize("options", [{"backend": "onnx"}, {"dtype": "float16"}, {"device": "cpu"}])
def test_options_that_would_alter_a_loaded_model_are_refused(options):
    for model in (tiny("gpt2"), dk.load(tiny("gpt2"))):
        with pytest.raises(ValueError, match="apply to a name or a folder"):
            dk.load(model, **options)


def test_an_address_is_not_taken_for_a_hub_name():
    with pytest.raises(ValueError, match="Put http:// in front"):
        dk.load("127.0.0.1:8080")

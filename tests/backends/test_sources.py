"""The arguments of `dk.load` that go to transformers, and GGUF files."""

import pickle
import sys
import traceback
from importlib.util import find_spec

import pytest
import torch
import transformers as tf
from helpers import reference, tiny

import decodekit as dk
from decodekit.analysis import workers

pytestmark = pytest.mark.slow

PROMPT = [1, 7, 9]
TOKEN = "hf_" + "madeup" * 4


def greedy(model):
    return dk.generate(model, PROMPT, do_sample=False, max_new_tokens=6).token_ids


def expected(hf):
    return reference(hf, PROMPT, max_new_tokens=6)[0][0]


def in_worker(model):
    workers._held.clear()
    return pickle.loads(pickle.dumps(workers._Handle([model])))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """(repository, revision) -> its folder in an offline hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def folder(name, revision):
        root, commit = tmp_path / f"models--someone--{name}", revision.encode().hex().ljust(40, "0")
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        return root / "snapshots" / commit

    return folder


def save(folder, hf, letters="ab"):
    hf.save_pretrained(folder)
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    tf.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


def test_a_revision_and_a_subfolder_choose_every_file_in_a_worker_too(snapshot):
    save(snapshot("model", "main"), tiny("gpt2"))
    other = tiny("llama", seed=1)
    other.generation_config.max_new_tokens = 3
    save(snapshot("model", "v2") / "inner", other, "ba")
    assert greedy(dk.load("someone/model")) == expected(tiny("gpt2"))
    loaded = dk.load("someone/model", revision="v2", subfolder="inner")
    for model in (loaded, in_worker(loaded).models[0]):
        assert (greedy(model), model.vocabulary.encode("ab")) == (expected(other), [1, 0])
        assert model.generation_config["max_new_tokens"] == 3


def test_an_adapter_on_the_hub_has_its_own_revision_and_names_its_bases(snapshot):
    peft = pytest.importorskip("peft")
    save(snapshot("model", "v1"), tiny("llama"))
    hf = peft.get_peft_model(tiny("llama"), peft.LoraConfig(init_lora_weights=False), revision="v1")
    hf.peft_config["default"].base_model_name_or_path = "someone/model"
    hf.save_pretrained(snapshot("lora", "v2"), save_embedding_layers=False)
    model = dk.load("someone/lora", revision="v2")
    assert (greedy(model), model.vocabulary.encode("ab")) == (expected(hf), [0, 1])


def test_a_local_subfolder_is_part_of_the_name(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "inner")
    assert dk.load(tmp_path, subfolder="inner").name == str(tmp_path / "inner")
    with pytest.raises(ValueError, match=r"gone'\. There is no such folder"):
        dk.load(tmp_path, subfolder="gone")


def spy(monkeypatch, *classes):
    """Grows by the keywords of each `from_pretrained`."""
    calls = []
    for kind in classes:

        def call(name, original=kind.from_pretrained, **options):
            calls.append(dict(options))
            options.pop("quantization_config", None)  # the quantisers are other packages
            return original(name, **options)

        monkeypatch.setattr(kind, "from_pretrained", call)
    return calls


def test_the_token_reaches_transformers_and_nothing_that_is_shown_or_saved(tmp_path, monkeypatch):
    save(tmp_path, tiny("gpt2"))
    calls = spy(monkeypatch, tf.AutoConfig, tf.AutoTokenizer, tf.AutoModelForCausalLM)
    model = dk.load(tmp_path, token=TOKEN)
    recipe = in_worker(model)
    assert recipe.models
    assert len(calls) >= 6
    assert {options["token"] for options in calls} == {TOKEN}
    trace = dk.generate(model, "ab", max_new_tokens=2)
    trace.save(tmp_path / "saved.dktrace")
    assert TOKEN not in repr([vars(model), model.tokenizer, trace, recipe])
    assert TOKEN.encode() not in pickle.dumps(trace) + (tmp_path / "saved.dktrace").read_bytes()


def test_an_error_that_quotes_the_token_loses_it(tmp_path, monkeypatch):
    def refuse(name, token, **options):
        raise OSError(f"{token} has expired")

    save(tmp_path, tiny("gpt2"))
    monkeypatch.setattr(tf.AutoConfig, "from_pretrained", refuse)
    for token, cause in [(TOKEN, "<token> has expired"), (TOKEN + "\n", "token must be")]:
        with pytest.raises(ValueError, match=cause) as error:
            dk.load(tmp_path, token=token)
        assert TOKEN not in "".join(traceback.format_exception(error.value))


def test_a_quantization_config_reaches_the_weights(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    save(tmp_path, tiny("llama"))
    calls, config = spy(monkeypatch, tf.AutoModelForCausalLM), tf.QuantoConfig()
    assert in_worker(dk.load(tmp_path, quantization_config=config)).models[0]
    assert [options["quantization_config"] for options in calls] == [config] * 2


@pytest.fixture
def gguf_path(tmp_path):
    """The tiny Llama, with its matrices in 8 bits where their width allows."""
    gguf, hf = pytest.importorskip("gguf"), tiny("llama")
    writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama")
    sizes = {"context_length": 64, "embedding_length": 32, "block_count": 2, "vocab_size": 40}
    sizes |= {"feed_forward_length": 48, "head_count": 4, "head_count_kv": 2, "file_type": 7}
    sizes |= {"rope_dimension_count": 8, "layer_norm_rms_eps": 1e-6, "tokenizer_model": "gpt2"}
    sizes |= {"token_list": ["<u>", "<s>", "</s>", "AB", *map(chr, range(65, 100)), "CD"]}
    sizes |= {"token_types": [3] * 3 + [1] * 37, "token_merges": ["A B", "C D"]}
    for name, value in (sizes | {"bos_token_id": 1, "eos_token_id": 2}).items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in hf.state_dict().items():
        types = gguf.GGMLQuantizationType
        kind = types.Q8_0 if weight.shape[1:] == (32,) else types.F32
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "tiny.gguf"


def test_a_gguf_file_loads_by_path_or_by_name(gguf_path, monkeypatch, capfd):
    folder = gguf_path.parent
    hf = tf.AutoModelForCausalLM.from_pretrained(folder, gguf_file="tiny.gguf", dtype=torch.float32)
    capfd.readouterr()
    by_path = dk.load(gguf_path)
    assert capfd.readouterr() == ("", "")
    for model in (by_path, dk.load(folder, gguf_file="tiny.gguf"), in_worker(by_path).models[0]):
        assert (model.name, model.context_length) == (str(gguf_path), 64)
        assert (greedy(model), model.vocabulary.decode([3, 6])) == (expected(hf), "ABC")
    assert by_path.in_dtype("bfloat16").dtype == "bfloat16"
    monkeypatch.chdir(folder)
    assert greedy(dk.load("tiny.gguf")) == expected(hf)


def test_gguf_mistakes_are_named(gguf_path, monkeypatch):
    with pytest.raises(ValueError, match=r"Name one of its \.gguf files"):
        dk.load(gguf_path.parent)
    with pytest.raises(ValueError, match="no such file"):
        dk.load(gguf_path.with_name("gone.gguf"))
    with pytest.raises(ValueError, match="takes no GGUF file"):
        dk.load(gguf_path, backend="onnx")
    whole = gguf_path.read_bytes()
    for size in (0, 2, 100, len(whole) // 2):
        gguf_path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="Could not load the model"):
            dk.load(gguf_path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"pip install gguf$"):
        dk.load(gguf_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"revision": 3}, "revision must be a string"),
        ({"token": 3}, "token must be"),
        ({"device_map": ["cpu"]}, "device_map must be"),
        ({"device_map": "abacus"}, "'abacus' is not available"),
        ({"device_map": "cuda:99"}, "not available"),
        ({"device_map": "auto", "device": "cpu"}, "not both"),
        ({"device_map": "cpu", "backend": "onnx"}, "takes no device_map"),
        ({"quantization_config": "int8"}, "quantization_config must be"),
        ({"quantization_config": {"quant_method": "abacus"}}, "abacus"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(tmp_path, options, cause):
    pytest.importorskip("accelerate")
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        dk.load(tmp_path, **options)


def test_they_are_refused_with_a_model_object():
    with pytest.raises(ValueError, match=r"revision, .* apply to a name or a folder"):
        dk.load(tiny("gpt2"), revision="main")


def test_onnx_reads_the_same_files_and_casts_through_torch(snapshot, tmp_path, monkeypatch):
    if not all(map(find_spec, ["onnxruntime", "onnxscript"])):
        pytest.skip("needs the onnx extra")
    monkeypatch.setenv("DECODEKIT_CACHE", str(tmp_path / "exports"))
    config = tiny("llama").config
    config.max_position_embeddings, config.num_hidden_layers = 4, 1
    config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0}
    config.rope_parameters["original_max_position_embeddings"] = 4
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf = tf.AutoModelForCausalLM.from_config(config).eval()
    hf.generation_config.max_new_tokens = 3
    save(snapshot("model", "v2") / "inner", hf)
    files = {"revision": "v2", "subfolder": "inner"}
    model = dk.load("someone/model", backend="onnx", **files)
    assert (model.dtype, model.context_length, greedy(model)) == ("float32", 16, expected(hf))
    assert in_worker(model).models[0].generation_config["max_new_tokens"] == 3
    narrow = dk.load("someone/model", dtype="bfloat16", **files)
    assert model.in_dtype("bfloat16").cache.identity.weights == narrow.cache.identity.weights

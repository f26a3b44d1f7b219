"""The ONNX backend against the plain torch path, and the folder of exports."""

import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from helpers import tiny

import decodekit as dk
from decodekit.backends.onnx import store as onnx_store
from decodekit.tokens.prefix import Prefix, Prompt

pytestmark = pytest.mark.slow

onnx = pytest.importorskip("onnx")
if not (find_spec("onnxruntime") and find_spec("onnxscript")):  # dk.load does the first import
    pytest.skip("needs the onnx extra", allow_module_level=True)

KINDS = ["gpt2", "neo", "llama"]
PROMPT = [1, 7, 9, 11, 5, 30]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """kind -> an ONNX model. The processes of a parallel test run share one export of each."""
    base, folder = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("tiny")
    for kind in KINDS:
        tiny(kind).save_pretrained(folder / kind)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        kept = os.environ.get("DECODEKIT_TEST_EXPORTS")  # between runs of `make quick`
        patch.setenv("DECODEKIT_CACHE", kept or str(shared / "exports"))
        models = pool.map(lambda kind: dk.load(folder / kind, backend="onnx"), KINDS)
        return dict(zip(KINDS, models, strict=True))


@pytest.fixture(params=KINDS)
def pair(request, exports):
    exports[request.param].clear_cache()
    return exports[request.param], dk.load(tiny(request.param))


def assert_same_run(models, prompts, **settings):
    ours, plain = (dk.generate_batch(model, prompts, **settings) for model in models)
    for a, b in zip(ours, plain, strict=True):
        assert [s.token_ids for s in a.sequences] == [s.token_ids for s in b.sequences]
        for step, other in zip(a.steps, b.steps, strict=True):
            torch.testing.assert_close(step.logits, other.logits, atol=1e-3, rtol=0)


def assert_same_through_rewinds_batches_and_beams(models):
    rng = random.Random(0)
    for _ in range(15):
        prompts = rng.sample([PROMPT, [1], [4, 4, 8], [*PROMPT, 3]], rng.choice([1, 1, 3]))
        search = rng.choice([{}, {"num_return_sequences": 3}, {"num_beams": 3, "do_sample": True}])
        temperature = rng.uniform(0.8, 1.6)
        assert_same_run(
            models, prompts, max_new_tokens=7, temperature=temperature, seed=0, **search
        )
        last = Prefix.root(Prompt(tuple(prompts[0]))).extend_by(rng.choices(range(40), k=5))
        along = ([row.scores() for row in m.cache.rows_along(last)] for m in models)
        torch.testing.assert_close(*along, atol=1e-3, rtol=0)


@pytest.mark.parametrize("beams", [1, 4])
def test_greedy_and_beam_ids_equal_the_torch_path(pair, beams):
    settings = {"do_sample": False, "num_beams": beams, "num_return_sequences": beams}
    assert pair[0].backend == "onnx"
    assert_same_run(pair, [PROMPT], max_new_tokens=20, **settings)
    assert_same_run(pair, [[1], [*PROMPT, 3, 3], [8, 4]], max_new_tokens=20, **settings)


def test_logits_equal_the_torch_path_through_rewinds_batches_and_beams(pair):
    assert_same_through_rewinds_batches_and_beams(pair)


def test_a_run_ends_where_the_context_does(pair):
    prompt = [5, 6] * (pair[0].context_length // 2 - 1)
    assert_same_run(pair, [prompt], do_sample=False, eos_token_id=None)
    assert (
        dk.generate(pair[0], prompt, do_sample=False, eos_token_id=None).finish_reason == "context"
    )


def test_a_short_prompt_outlives_a_batch_mate_that_fills_the_context(pair):
    prompt = [5, 6] * (pair[0].context_length // 2 - 1)
    assert_same_run(pair, [prompt, PROMPT], do_sample=False, eos_token_id=None, max_new_tokens=6)


def test_a_step_reads_one_token_computes_one_position_and_copies_no_state(pair, monkeypatch):
    model, calls = pair[0], []
    run = model._session.run

    def spy(names, feed):
        calls.append((feed, run(names, feed)))
        return calls[-1][1]

    monkeypatch.setattr(model._session, "run", spy)
    trace = dk.generate(model, PROMPT, max_new_tokens=6, eos_token_id=None, seed=0)
    assert calls[1][0]["past_key_values.0.key"] is calls[0][1][1]
    trace.fork(3, (trace.token_ids[3] + 1) % 40)
    assert [feed["input_ids"].shape[1] for feed, _ in calls] == [6] + [1] * 7
    assert {outputs[0].shape for _, outputs in calls} == {(1, 1, 40)}


def save_graph(folder, graph, file="model.onnx"):
    tiny("llama").config.save_pretrained(folder)
    (folder / file).parent.mkdir(exist_ok=True)
    onnx.save(graph, folder / file)
    return folder


@pytest.mark.parametrize("file", ["model.onnx", "onnx/decoder_model_merged.onnx"])
def test_a_folder_in_the_hugging_face_layout_opens_without_weights(exports, tmp_path, file):
    graph = onnx.load(exports["llama"].path)
    # That layout has logits at every position, and its merged form has a flag for the first pass.
    every_position = """
        zero = Constant<value_int=0>() one = Constant<value_int=1>() sizes = Shape(input_ids)
        new = Gather(sizes, one) logits_to_keep = Range(zero, new, one)
    """
    head = onnx.parser.parse_graph(f"head (bool[1] use_cache_branch) => () {{{every_position}}}")
    graph.graph.input.remove(next(i for i in graph.graph.input if i.name == "logits_to_keep"))
    graph.graph.input.extend(head.input if "merged" in file else [])
    for node in reversed(head.node):
        graph.graph.node.insert(0, node)
    model = dk.load(save_graph(tmp_path, graph, file), backend="onnx")
    assert (model.path, model.generation_config["eos_token_id"]) == (tmp_path / file, 2)
    assert_same_through_rewinds_batches_and_beams([model, dk.load(tiny("llama"))])


def test_an_export_that_was_copied_out_of_the_cache_has_no_known_digest(exports, tmp_path):
    folder = save_graph(tmp_path, onnx.load(exports["llama"].path), "onnx/model.onnx")
    assert dk.load(folder, backend="onnx").identity().weights is None
    assert exports["llama"].path.parent.name == f"llama-{exports['llama'].identity().weights}"


def counting_graph(inputs="", kind="float", output="logits"):
    """A decoder with no KV cache, which prefers the id after the last one."""
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        counter (int64[rows, new] input_ids {inputs}) => ({kind}[rows, new, 40] {output})
        <int64 one = {{1}}, int64 size = {{40}}, {kind}[2] levels = {{0, 9}}>
        {{ following = Add(input_ids, one) {output} = OneHot(following, size, levels) }}
    """)


def test_a_decoder_without_a_cache_runs_too(tmp_path):
    model = dk.load(save_graph(tmp_path, counting_graph(), "decoder_model.onnx"), backend="onnx")
    assert dk.generate(model, [5], do_sample=False, max_new_tokens=3).token_ids == [6, 7, 8]


def test_a_file_that_is_not_a_float32_decoder_is_refused_with_the_reason(tmp_path):
    half = counting_graph(output="full")
    half.graph.node.append(onnx.helper.make_node("Cast", ["full"], ["logits"], to=10))
    half.graph.output[0].name, half.graph.output[0].type.tensor_type.elem_type = "logits", 10
    for graph, cause in [
        (counting_graph(output="hidden"), "it has no logits"),
        (counting_graph(", float[1] pixels"), "needs the input pixels"),
        (half, "float16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dk.load(save_graph(tmp_path, graph), backend="onnx")
    (tmp_path / "model.onnx").write_text("cut short")
    with pytest.raises(ValueError, match=r"could not open .*model\.onnx"):
        dk.load(tmp_path, backend="onnx")


@pytest.mark.parametrize(("kind", "name"), [("qwen", "qwen3"), ("mamba", "mamba"), ("t5", "t5")])
def test_other_architectures_are_refused_by_name_before_any_weights_load(tmp_path, kind, name):
    tiny(kind).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"is a {name} model.*gpt2, gpt_neo, llama"):
        dk.load(tmp_path, backend="onnx")


def test_rope_scaling_that_branches_on_the_length_is_refused(tmp_path):
    config = tiny("llama").config
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dynamic RoPE"):
        dk.load(tmp_path, backend="onnx")


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"dtype": "auto"}, {"device": "meta"}])
def test_another_precision_or_device_is_refused(options):
    with pytest.raises(ValueError, match="runs float32 on the CPU"):
        dk.load("any", backend="onnx", **options)


class Store:
    """An empty cache, with a quick stand-in for the exporter that prints and warns as it does."""

    def __init__(self, root, patch):
        self.folder, self.cache, self.messages = root / "model", root / "cache" / "onnx", []
        self.exporter, self.graph = root / "exporter.py", root / "graph.onnx"
        onnx.save(counting_graph(), self.graph)
        tiny("gpt2").save_pretrained(self.folder)
        patch.setenv("DECODEKIT_CACHE", str(self.cache.parent))
        patch.setattr(onnx_store, "_EXPORTER", self.exporter)
        self.ends_with("")

    def ends_with(self, code):
        self.exporter.write_text(
            "import shutil, sys, time, warnings\n"
            f"shutil.copy({str(self.graph)!r}, sys.argv[2])\n"
            "warnings.warn('noise'); print('noise'); print('phase 0.5 halfway', flush=True)\n"
            f"{code}\n"
        )

    def load(self, on_export=lambda: None):
        def progress(message, fraction):
            if (message, fraction) not in self.messages[-1:]:
                self.messages.append((message, fraction))
                if "halfway" in message:
                    on_export()

        return dk.load(self.folder, backend="onnx", progress=progress)

    @property
    def exports(self):
        return self.messages.count(("Exporting to ONNX, once: halfway", 0.5))

    @property
    def entries(self):
        return list(self.cache.glob("*/"))


@pytest.fixture
def store(tmp_path, monkeypatch):
    return Store(tmp_path, monkeypatch)


def test_a_model_is_exported_once_with_progress_and_in_silence(store, capfd, recwarn):
    capfd.readouterr()
    assert store.load().path == store.load().path
    assert (store.exports, len(store.entries)) == (1, 1)
    assert (*capfd.readouterr(), len(recwarn)) == ("", "", 0)


def test_changed_weights_config_or_versions_are_exported_again(store, monkeypatch):
    hf = tiny("gpt2")
    store.load()
    hf.save_pretrained(store.folder)  # the same bytes, newly written
    store.load()
    assert store.exports == 1
    hf.transformer.h[1].mlp.c_fc.bias.data[3] += 1e-6
    hf.save_pretrained(store.folder)
    store.load()
    hf.config.layer_norm_epsilon = 1e-3
    hf.save_pretrained(store.folder)
    store.load()
    monkeypatch.setattr(onnx_store, "version", lambda package: "99")
    store.load()
    assert store.exports == 4


def test_an_interrupt_stops_the_exporter_and_leaves_nothing(store, monkeypatch):
    children, popen = [], subprocess.Popen

    def spy(*args, **options):
        children.append(popen(*args, **options))
        return children[-1]

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", spy)
    store.ends_with("time.sleep(600)")
    with pytest.raises(KeyboardInterrupt):
        store.load(interrupt)
    assert children[-1].wait(60) != 0
    assert store.entries == []


def test_progress_can_cancel_a_phase_that_prints_nothing(store):
    calls = iter(range(2))
    store.ends_with("time.sleep(600)")
    with pytest.raises(StopIteration):
        dk.load(store.folder, backend="onnx", progress=lambda m, _: "halfway" in m and next(calls))
    assert store.entries == []


def test_what_a_killed_export_left_is_never_used_and_is_cleared(store):
    entry = store.load().path.parent
    shutil.move(entry, f"{entry}.partial-x")
    assert store.load().path.parent == entry
    assert (store.exports, store.entries) == (2, [entry])


def test_a_failed_export_gives_its_reason_and_leaves_nothing(store):
    store.ends_with("raise NotImplementedError('no such operator')")
    with pytest.raises(ValueError, match=r"Could not export .* no such operator"):
        store.load()
    assert store.entries == []


def test_a_second_loader_waits_for_the_export_in_progress(store):
    waiting, second = threading.Event(), []

    def progress(message, fraction):
        assert "Exporting" not in message
        if message.startswith("Waiting"):
            waiting.set()

    def start_another():
        second.append(pool.submit(dk.load, store.folder, backend="onnx", progress=progress))
        assert waiting.wait(60)

    with ThreadPoolExecutor(1) as pool:
        assert store.load(start_another).path == second[0].result().path


def test_a_cache_that_cannot_be_written_names_the_variable(store):
    store.cache.parent.write_text("a file is in the way")
    with pytest.raises(ValueError, match="DECODEKIT_CACHE"):
        store.load()

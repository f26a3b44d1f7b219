import gc
import itertools
import math
import multiprocessing
import os
import warnings
from concurrent.futures import (
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
from helpers import DISTILGPT2, constant, tiny, toy

import decodekit as dk
from decodekit.analysis import workers

sweep = partial(dk.sweep, progress=False)
PROMPTS = [[1], [3, 4, 5]]
MIXED = [
    {"temperature": 0},
    {"num_beams": 3, "no_repeat_ngram_size": 2},
    {"num_beams": 2, "do_sample": True, "top_k": 5},
    {"num_beams": 2, "stochastic_beams": True},
    {"temperature": 0, "preset": "llama.cpp", "xtc_probability": 0.5},
    {"top_p": 0.8, "logit_bias": {4: 1.0}, "stop_strings": [" 7"]},
    dk.Settings("vllm", min_p=0.1),
]


def same_rows(a, b):
    pd.testing.assert_frame_equal(a, b, check_exact=False, atol=1e-3, rtol=0)


def texts(*groups, logprob=-1.0):
    """A one-cell table with a prompt for each list of texts."""
    rows = [(f"p{i}", text) for i, group in enumerate(groups) for text in group]
    return pd.DataFrame(rows, columns=["prompt", "text"]).assign(
        cell="c", length=1, logprob=logprob
    )


def test_a_mapping_is_swept_as_a_product_with_a_row_per_sample():
    grid = {"temperature": np.array([0.5, 1.5]), "top_k": range(2, 5)}
    rows = sweep(toy(), PROMPTS, grid, samples=2, max_new_tokens=3)
    found = list(zip(rows.prompt, rows.temperature, rows.top_k, rows["sample"], strict=True))
    assert found == list(itertools.product(PROMPTS, [0.5, 1.5], [2, 3, 4], [0, 1]))
    assert rows.cell[0] == "temperature=0.5, top_k=2"
    assert rows.attrs == {"interrupted": False}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["toy", "llama", "t5"])
def test_every_row_is_what_its_run_gives_alone(kind):
    model = toy() if kind == "toy" else dk.load(tiny(kind))
    rows = sweep(model, PROMPTS, MIXED, samples=2, max_new_tokens=7)
    assert len(rows) == 2 * len(MIXED) * 2
    for row, cell in zip(rows.itertuples(), itertools.cycle(np.repeat(MIXED, 2))):
        model.clear_cache()
        settings = cell if isinstance(cell, dk.Settings) else dk.Settings(**cell)
        trace = dk.generate(model, row.prompt, settings, seed=row.seed, max_new_tokens=7)
        assert (row.text, row.finish_reason) == (trace.text, trace.finish_reason)
        assert (row.token_ids, row.length) == (trace.token_ids, len(trace.token_ids))
        assert row.logprob == pytest.approx(trace.sequences[0].logprob, abs=1e-3)
        removed = np.mean([summary.removed_mass for summary in trace.summaries()])
        assert row.removed_mass == pytest.approx(removed, abs=1e-4)
        reopened = dk.reopen(model, row)
        assert (reopened.text, reopened.stages, reopened.notes) == (row.text, trace.stages, ())


def test_removed_mass_and_logprob_are_of_the_raw_distribution():
    model = constant(torch.tensor([0.4, 0.4, 0.15, 0.05]).log())
    row = sweep(model, [[0]], [{"top_k": 2}], 1, temperature=0.5, max_new_tokens=5).iloc[0]
    assert (row.removed_mass, row.logprob) == pytest.approx((0.2, 5 * math.log(0.4)))


@pytest.mark.slow
def test_cells_share_their_noise_but_samples_prompts_and_seeds_do_not():
    run = partial(sweep, constant([0.0] * 50), grid={"temperature": [0.5, 2]}, max_new_tokens=8)
    rows = run([[0], [1], [0]])
    cold, hot = (part.text.tolist() for _, part in rows.groupby("cell"))
    assert cold == hot
    assert len(set(cold)) == 24
    assert not set(run([[0]], seed=1).text) & set(cold)
    assert run([[1]], samples=40).text[:8].tolist() == cold[8:16]


def test_runs_share_forward_passes_and_prefixes():
    asked = []
    model = dk.FunctionModel(lambda ids: asked.append(ids) or [0.0, 0.1, 0.2], 3)
    sweep(model, [[0]], {"temperature": [0, 0.5, 1, 2]}, samples=10, max_new_tokens=2)
    assert model.forward_calls == 2
    assert sorted(asked) == [(0,), (0, 0), (0, 1), (0, 2)]


@pytest.mark.slow
def test_no_step_and_so_no_logits_outlive_their_turn():
    def count():
        return sum(type(item) is dk.Step for item in gc.get_objects())

    held = []
    model = dk.FunctionModel(lambda ids: (len(ids) == 20 and held.append(count())) or [0.0] * 4, 4)
    gc.collect()
    before = count()
    sweep(model, [[0]], [{}], samples=2, max_new_tokens=20)
    assert max(held) - before <= 1


def test_columns_hold_the_values_in_effect_and_a_cell_beats_a_keyword():
    grid = {"engine": {"preset": "llama.cpp"}, "mine": {"top_k": 3, "max_new_tokens": 2}}
    rows = sweep(toy(eos=None), [[1]], grid, 1, settings=dk.Settings(max_new_tokens=4))
    assert rows[["cell", "top_k", "length"]].to_numpy().tolist() == [
        ["engine", 40, 4],
        ["mine", 3, 2],
    ]


def test_a_series_keeps_its_index_and_a_missing_prompt_is_named():
    prompts = pd.Series([" 1", " 3 4"], pd.Index(["a", "b"], name="id"))
    rows = sweep(toy(), prompts, [{}], samples=2)
    pd.testing.assert_index_equal(rows.index, prompts.index.repeat(2))
    assert rows.loc["b", "prompt"].tolist() == [" 3 4"] * 2
    for missing in (None, np.nan, pd.NA):
        with pytest.raises(ValueError, match="Prompt 'b' is missing"):
            sweep(toy(), prompts.astype(object).where(prompts.index == "a", missing), [{}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"top_p": [0.5, 1.5]}}, "cell 'top_p=1.5': top_p must be"),
        ({"grid": {"temprature": [1]}}, "Did you mean 'temperature'"),
        ({"grid": {"top_p": 0.9}}, "top_p in the grid must be a list"),
        ({"grid": {"top_p": []}}, "top_p in the grid is empty"),
        ({"grid": [{}, {"num_beams": 99}]}, "only 12 tokens"),
        ({"grid": [{}, {"max_length": 3}]}, "counts the prompt"),
        ({"grid": [0.9]}, "a dict or a Settings"),
        ({"grid": {"seed": [0, 1]}}, "Use its seed= argument"),
        ({"num_return_sequences": 4}, "Use its samples= argument"),
        ({"prompts": [[1], [99]]}, "Prompt 1: Token id 99"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": pd.DataFrame({"a": [" 1"]})}, "prompts must be a list"),
        ({"samples": 0}, "samples must be"),
        ({"executor": "dask"}, "get_executor"),
        ({"metrics": [len]}, "metrics must map"),
        ({"metrics": {"length": len}}, "built-in column"),
        ({"samples": 10**9}, "the limit is 1,000,000"),
        ({"grid": {"top_k": range(10**12)}}, "the limit is 1,000,000"),
        ({"grid": dict.fromkeys(["top_k", "min_keep"], range(10**4))}, "the limit is 1,000,000"),
        ({"prompts": itertools.repeat(" 1")}, "the limit is 1,000,000"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message):
    model = toy()
    with pytest.raises(ValueError, match=message):
        sweep(model, **{"prompts": PROMPTS, "grid": [{}]} | arguments)
    assert model.forward_calls == 0


def test_only_a_setting_that_is_idle_in_every_cell_draws_a_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep(toy(), [[1]], {"temperature": [0, 1], "top_p": [0.5], "length_penalty": [1, 2]}, 1)
    assert [str(w.message).partition(":")[0] for w in caught] == [
        "length_penalty has no effect in any cell"
    ]


def test_a_metric_that_raises_costs_only_its_own_value():
    metrics = {"size": len, "share": lambda text: 1 / len(text)}
    with pytest.warns(UserWarning, match="'share' is NaN in .* ZeroDivisionError"):
        rows = sweep(constant([0.0, 0.0], eos=1), [[0]], [{}], metrics=metrics)
    assert rows["size"].tolist() == [len(text) for text in rows.text]
    assert rows.share.isna().tolist() == (rows.text == "").tolist()
    assert dk.summarize(rows).share.item() == pytest.approx(rows.share.mean())


def failing_on(prompt, error):
    def logits(ids):
        if ids[0] == prompt:
            raise error
        return [0.0, 1.0, 2.0]

    return dk.FunctionModel(logits, 3)


def test_an_interrupt_returns_the_finished_rows_and_says_so():
    run = partial(sweep, grid=[{}], samples=32, max_new_tokens=2, metrics={"size": len})
    with pytest.warns(UserWarning, match="interrupted. Returning 32 of its 64 rows"):
        rows = run(failing_on(1, KeyboardInterrupt), [[0], [1]])
    assert rows.attrs["interrupted"]
    same_rows(rows, run(failing_on(1, None), [[0]]))
    with pytest.warns(UserWarning, match="Returning 0 of"):
        nothing = run(failing_on(1, KeyboardInterrupt), [[1]])
    assert (len(nothing), list(nothing)) == (0, list(rows))


def test_an_interrupt_cancels_what_an_executor_has_not_started():
    class Stalled(Executor):
        def submit(self, work):
            if len(futures) == 2:
                raise KeyboardInterrupt
            futures.append(Future())
            return futures[-1]

    futures = []
    with pytest.warns(UserWarning, match="interrupted"):
        sweep(toy(), PROMPTS, [{}], samples=64, executor=Stalled())
    assert [future.cancelled() for future in futures] == [True, True]


def test_a_config_key_that_is_not_modelled_draws_one_warning(recwarn):
    model = toy()
    model.generation_config["guidance_scale"] = 2
    sweep(model, PROMPTS, {"top_k": [2, 3]}, 1, max_new_tokens=1)
    assert not recwarn
    sweep(model, PROMPTS, {"max_new_tokens": [1, 2]}, 1, preset="transformers")
    assert ["sets guidance_scale" in str(warning.message) for warning in recwarn] == [True]


def test_an_error_midway_names_its_cell_and_carries_the_finished_rows():
    grid = {"fine": {}, "stuck": {"allowed_token_ids": [1], "no_repeat_ngram_size": 1}}
    with pytest.raises(ValueError, match=r"cell 'stuck'.*No token is left") as caught:
        sweep(toy(), [[3]], grid, samples=32, max_new_tokens=3)
    assert caught.value.rows.cell.tolist() == ["fine"] * 32


def test_the_progress_bar_counts_rows_and_can_be_switched_off(capsys):
    sweep(toy(), PROMPTS, {"temperature": [0, 1]}, 3)
    assert capsys.readouterr().err == ""
    dk.sweep(toy(), PROMPTS, {"temperature": [0, 1]}, 3)
    assert "12/12" in capsys.readouterr().err


def test_rows_reopen_and_summarize_after_concat_and_a_csv_file(tmp_path):
    model = toy()
    parts = [sweep(model, " 1 3", grid, 3) for grid in ({"top_k": [3]}, {"preset": ["vllm", None]})]
    pd.concat(parts).to_csv(tmp_path / "rows.csv", index=False)
    rows = pd.read_csv(tmp_path / "rows.csv")
    traces = [dk.reopen(model, row) for _, row in rows.iterrows()]
    assert [(t.text, t.notes) for t in traces] == [(text, ()) for text in pd.concat(parts).text]
    same_rows(dk.summarize(rows), dk.summarize(pd.concat(parts)))
    with pytest.raises(ValueError, match="one row"):
        dk.reopen(model, rows)


@pytest.mark.parametrize(
    "grid",
    [
        {"stop_strings": [" 3", [" 1", "'"], None]},
        {"eos_token_id": [3, [1, 4]], "logit_bias": [{3: 1.5}], "bad_words_ids": [[[5, 6]]]},
        {"early_stopping": [True, False, "never"], "num_beams": [2]},
        {"do_sample": [None, False], "top_h": [None, 0.5]},
    ],
)
def test_settings_of_every_shape_survive_a_csv_file(grid, tmp_path):
    model = toy()
    rows = sweep(model, " 1 3", grid, 1)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    read = pd.read_csv(tmp_path / "rows.csv")
    for place in range(len(rows)):
        assert (
            dk.reopen(model, read.iloc[place]).settings
            == dk.reopen(model, rows.iloc[place]).settings
        )


@pytest.mark.parametrize("prompt", ["None", "2020"])
def test_a_prompt_that_pandas_misread_is_refused_with_the_remedy(prompt, tmp_path):
    model = dk.FunctionModel(toy().fn, 12, bos_token_id=11, tokens=["None", "2020", *"abcdefghij"])
    rows = sweep(model, prompt, [{}], 1)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match="keep_default_na=False"):
        dk.reopen(model, pd.read_csv(path))
    read = pd.read_csv(path, dtype={"prompt": str}, keep_default_na=False, na_values=[""])
    assert dk.reopen(model, read).text == rows.text[0]


def test_a_row_that_does_not_repeat_is_reopened_on_its_tokens_with_a_note():
    row = sweep(toy(eos=None), [[1]], [{}], 1).iloc[0]
    with pytest.warns(UserWarning, match="came out differently"):
        trace = dk.reopen(toy(eos=None, salt=1), row)
    assert (trace.text, len(trace.notes)) == (row.text, 1)


def test_repetition_and_loops_follow_their_definitions():
    def measure(column, ids):
        forced = {"forced_token_ids": ids, "max_new_tokens": len(ids)}
        return sweep(toy(eos=None), [[0]], [forced], 1)[column].item()

    repetition, ends_in_loop = partial(measure, "repetition"), partial(measure, "ends_in_loop")
    assert repetition([1, 2, 3, 4, 1, 2, 3, 4]) == pytest.approx(1 / 5)
    assert repetition([1, 1]) == 0
    assert ends_in_loop([9, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1])
    assert ends_in_loop([5] * 6)
    assert not any(map(ends_in_loop, ([5] * 5, [1, 2, 1, 2], [1, 2, 1, 2, 1, 2, 9])))


def test_diversity_is_measured_within_each_prompt():
    first = ["the cat sat on the mat", "the cat sat down", "a dog sat on the mat"]
    summary = dk.summarize(texts(first, ["the cat", "the cat"])).iloc[0]
    assert summary.distinct_1 == pytest.approx((8 + 2) / (16 + 4))
    assert summary.distinct_2 == pytest.approx((8 + 1) / (13 + 2))
    bleu = [sacrebleu.sentence_bleu(t, [o for o in first if o != t]).score for t in first]
    assert summary.self_bleu == pytest.approx(np.mean([*bleu, 100, 100]))
    assert 0 <= summary.distinct_2_low <= summary.distinct_2 <= summary.distinct_2_high <= 1
    assert dk.summarize(texts(["", ""])).self_bleu.item() == 100
    assert dk.summarize(texts(["alone"])).self_bleu.isna().all()
    assert dk.summarize(texts(["漢字", "漢語"]), tokenize="zh").distinct_1.item() == 0.75


@pytest.mark.slow
@pytest.mark.parametrize("groups", [[["x"] * 200], [["x"]] * 200, [["x"] * 5] * 200])
def test_an_interval_is_as_wide_as_the_independent_draws_warrant(groups):
    values = np.random.default_rng(0).normal(size=200)
    rows = texts(*groups, logprob=values.repeat(sum(map(len, groups)) // 200))
    summary, error = dk.summarize(rows, resamples=4000).iloc[0], 1.96 * values.std() / 200**0.5
    found = summary[["logprob_per_token_low", "logprob_per_token", "logprob_per_token_high"]]
    assert found.tolist() == pytest.approx(values.mean() + error * np.array([-1, 0, 1]), abs=0.015)


def test_a_summary_can_group_by_settings_and_refuses_other_tables():
    rows = sweep(toy(), PROMPTS, {"top_k": [2, 3], "temperature": [0.5, 1]}, 2)
    summary = dk.summarize(rows, by="top_k")
    assert summary.length.to_dict() == rows.groupby("top_k").length.mean().to_dict()
    for table, message in [(rows[:0], "no rows"), (rows.drop(columns="text"), "no 'text' column")]:
        with pytest.raises(ValueError, match=message):
            dk.summarize(table)
    for options in ({"by": []}, {"measures": []}):
        with pytest.raises(ValueError, match="at least one"):
            dk.summarize(rows, **options)


def test_threads_give_the_rows_of_the_serial_run():
    run = partial(sweep, dk.load(tiny("gpt2")), PROMPTS, MIXED, 4, max_new_tokens=5)
    with ThreadPoolExecutor(3) as pool:
        same_rows(run(executor=pool), run())


def worker_model():
    (model,) = workers._held.values()
    return os.getpid(), id(model), model.backend, model.hf_model.dtype


def test_a_process_loads_the_model_once_in_its_dtype_and_notices_changed_weights(tmp_path, distil):
    tiny("llama").save_pretrained(tmp_path)
    distil.tokenizer.save_pretrained(tmp_path)
    model = dk.load(tmp_path, dtype="float64")
    run = partial(sweep, prompts=PROMPTS, grid=MIXED[:3], samples=8, max_new_tokens=4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        same_rows(run(model, executor=pool), run(model))
        first = pool.submit(worker_model).result()
        run(model, seed=1, executor=pool)
        assert pool.submit(worker_model).result() == first
        assert first[2:] == ("torch", torch.float64)

        model.hf_model.lm_head.weight.data *= 1.1
        model.clear_cache()
        with pytest.raises(ValueError, match="differs from your model"):
            run(model, executor=pool)

        unsaved = dk.load(tiny("gpt2"))
        same_rows(run(unsaved, executor=pool), run(unsaved))


def interrupted_after_one_batch():
    calls = itertools.count()

    def wait(pending, return_when):
        if next(calls):
            raise KeyboardInterrupt
        first = next(as_completed(pending))
        return {first}, pending - {first}

    return wait


def test_a_dask_cluster_gives_the_rows_of_the_serial_run_after_an_interrupt_too(real, monkeypatch):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # any free port for its HTTP
    grid = [{"temperature": 0}, {"top_p": 0.9}, {"num_beams": 2}]
    runs = [
        partial(sweep, real(DISTILGPT2), ["The river", "Hi"], grid, 16, max_new_tokens=3),
        partial(sweep, toy(), PROMPTS, MIXED, 4, metrics={"words": lambda t: len(t.split())}),
    ]
    with (
        distributed.LocalCluster(n_workers=2, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        long = partial(sweep, toy(), [[1]], [{}], 256, max_new_tokens=3)
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Returning 32 of"):
            patch.setattr(workers, "wait", interrupted_after_one_batch())
            rows = long(executor=client.get_executor())
        assert rows.attrs["interrupted"]
        assert rows.token_ids.tolist() == long().token_ids[rows["sample"]].tolist()
        for run in runs:
            same_rows(run(executor=client.get_executor()), run())

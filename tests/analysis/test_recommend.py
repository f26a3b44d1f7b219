"""`recommend`, and metrics that see the wanted answer."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import constant, toy

import decodekit as dk
from decodekit.analysis.sweep.recommend import chance_of_lead

QUIET = {"progress": False, "max_new_tokens": 3}


def table(**measures):
    """A sweep's rows, from arrays [cells, prompts, samples]. Cell i has top_k=i + 1."""
    shape = np.shape(next(iter(measures.values())))
    cell, prompt, sample = np.indices(shape).reshape(3, -1)
    columns = {"prompt": prompt.astype(str), "cell": np.char.add("c", cell.astype(str))}
    columns |= {"top_k": cell + 1, "seed": 100 * prompt + sample}
    return pd.DataFrame(columns | {name: np.ravel(values) for name, values in measures.items()})


def test_a_metric_with_two_parameters_gets_its_prompts_reference_as_given():
    metrics = {
        "pair": lambda text, reference: (text, reference),
        "optional": lambda text, reference=None: reference,
        "default": lambda text, n=3: n,
        "keyword": lambda text, *, ref: ref,
        "tensor": lambda text: torch.tensor(0.5),
        "builtin": len,
        "method": str.strip,
    }
    wanted = [" 1", [" 0", " 2"]]
    rows = dk.sweep(toy(), [[1], [3]], [{}], 2, metrics=metrics, references=wanted, **QUIET)
    assert list(rows.pair) == list(zip(rows.text, [wanted[0]] * 2 + [wanted[1]] * 2, strict=True))
    assert list(rows.optional) == [wanted[0]] * 2 + [wanted[1]] * 2
    assert (set(rows.default), list(rows.builtin)) == ({3}, list(rows.text.str.len()))
    assert list(rows.keyword) == list(rows.optional)
    assert (rows.tensor.dtype, "chrf" in rows) == (float, True)


def test_a_reference_need_not_be_text_if_a_metric_reads_it():
    metrics = {"ok": lambda text, answer: int(text.split()[0]) == answer}
    model = constant([0.0, 30.0])
    rows = dk.sweep(model, [[0], [1]], [{}], 1, metrics=metrics, references=[1, 0], **QUIET)
    assert (list(rows.ok), "chrf" in rows) == ([True, False], False)
    with pytest.raises(ValueError, match=r"'ok' takes a reference. Pass references="):
        dk.sweep(model, [[0]], [{}], metrics=metrics)


def test_the_chance_of_a_lead_is_worked_out_by_hand():
    assert chance_of_lead(np.ones(5)) == 1 / 32
    assert chance_of_lead(np.array([3.0, -1, 2, 0])) == 2 / 8  # 3 + 1 + 2, and 3 − 1 + 2
    assert chance_of_lead(np.zeros(4)) == 1
    assert chance_of_lead(np.array([1.0] * 15 + [-1.0] * 6)) == pytest.approx(0.0392, abs=0.002)


def test_the_winner_its_ties_and_its_settings():
    ok = np.zeros((3, 20, 2), bool)
    ok[0, :4], ok[1, :16], ok[2, 2:17] = True, True, True
    found = dk.recommend(table(ok=ok), "ok")
    assert (found.cell, found.ties, found.settings) == ("c1", ["c2"], dk.Settings(top_k=2))
    frame = found.to_frame()
    assert list(frame.verdict.items()) == [("c1", "best"), ("c2", "tie"), ("c0", "worse")]
    assert list(frame.behind) == pytest.approx([0, 0.05, 0.6])
    assert list(frame.ok) == pytest.approx([0.8, 0.75, 0.2])
    assert f"About {found.more_prompts} more prompts" in repr(found)
    assert dk.recommend(table(ok=ok), "ok", lower_is_better=True).cell == "c0"
    assert dk.recommend(table(ends_in_loop=ok), "ends_in_loop").cell == "c0"


def test_pairing_shows_a_small_lead_that_the_prompts_would_drown():
    level = np.random.default_rng(0).normal(0, 10, (1, 12, 2))
    rows = table(score=level + np.array([0, 0.1])[:, None, None]).sample(frac=1, random_state=0)
    found = dk.recommend(rows, "score")
    assert (found.cell, found.ties, found.more_prompts) == ("c1", [], 0)


def test_many_samples_do_not_stand_in_for_prompts():
    ok = np.zeros((2, 3, 50), bool)
    ok[1] = True
    found = dk.recommend(table(ok=ok), "ok")
    assert (found.ties, found.more_prompts) == (["c0"], 3)
    assert dk.recommend(table(ok=ok.repeat(2, 1)), "ok").ties == []
    assert dk.recommend(table(ok=ok[:, :1]), "ok").ties == []  # it speaks of that one prompt


def test_one_prompt_of_cells_that_do_not_sample_is_one_trial():
    ok = np.zeros((2, 1, 50), bool)
    ok[1] = True
    assert dk.recommend(table(ok=ok).assign(do_sample=False, text=""), "ok").ties == ["c0"]


def test_equal_cells_tie_for_good():
    found = dk.recommend(table(ok=np.ones((3, 30, 1), bool)), "ok")
    assert (found.cell, found.ties, found.more_prompts) == ("c0", ["c1", "c2"], None)


@pytest.mark.slow
@pytest.mark.parametrize(("cells", "prompts"), list(product([2, 6], [3, 7, 21])))
def test_where_all_cells_are_equal_a_sole_winner_is_rare(cells, prompts):
    rng, sole, rounds = np.random.default_rng(0), 0, 100
    for _ in range(rounds):
        shape = cells, prompts, 3
        always_or_never = (rng.random((*shape[:2], 1)) < 0.5).repeat(3, 2)
        skewed = rng.lognormal(0, 2, shape) + rng.normal(0, 3, (1, prompts, 1))
        rows = table(a=always_or_never, b=skewed, c=rng.random(shape) < rng.random((prompts, 1)))
        sole += sum(not dk.recommend(rows, name).ties for name in "abc")
    assert sole <= 0.05 * 3 * rounds


@pytest.mark.slow
def test_the_prompts_that_it_asks_for_usually_settle_the_tie():
    rng = np.random.default_rng(0)
    leads = np.array([1.0] * 5 + [-1.0] * 2 + [0.0] * 5)

    def found(leads):
        return dk.recommend(table(x=np.stack([0 * leads, leads])[..., None]), "x")

    count = len(leads) + found(leads).more_prompts
    settled = [not found(rng.choice(leads, count)).ties for _ in range(100)]
    assert 0.65 <= np.mean(settled) <= 0.95


def test_a_limit_rules_cells_out_and_is_plotted():
    from decodekit import plots

    variety = np.arange(3)[:, None, None] + np.zeros((3, 10, 10))
    loops = np.arange(100).reshape(10, 10) < np.array([0, 1, 30])[:, None, None]
    rows = table(variety=variety, ends_in_loop=loops)
    found = dk.recommend(rows, "variety", at_most={"ends_in_loop": 0.02})
    assert (found.cell, found.ties) == ("c1", [])
    assert found.to_frame().verdict["c2"] == "breaks the limit on ends_in_loop"
    assert "within the limit, but not surely" in repr(found)
    figure = plots.tradeoff(found)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["c0", "c1 (best)", "c2"]
    assert [patch.get_x() for patch in figure.axes[0].patches] == [0.02]
    assert dk.recommend(rows, "ends_in_loop", at_least={"variety": 1}).cell == "c1"
    with pytest.raises(ValueError, match=r"No cell is within.*variety is from 0 to 2"):
        dk.recommend(rows, "ends_in_loop", at_least={"variety": 5})


def test_failed_metrics_and_an_interrupted_sweep_leave_what_can_be_paired():
    score = np.arange(3.0)[:, None, None] + np.zeros((3, 10, 2))
    score[2], score[1, 0] = np.nan, np.nan
    found = dk.recommend(table(score=score).drop(index=[5, 6]), "score")
    assert (found.cell, found.ties, found.to_frame().verdict["c2"]) == ("c1", [], "has no score")


def test_the_settings_repeat_the_winning_rows_even_from_a_file(tmp_path):
    model = toy()
    model.generation_config |= {"top_p": 0.8, "repetition_penalty": 1.4}
    grid = [{"temperature": 0.1}, {"temperature": 2, "preset": "vllm"}, {"stop_strings": "never"}]
    rows = dk.sweep(model, [" 1", " 3"], grid, 6, **QUIET)
    rows.assign(ok=rows.temperature == 2).to_csv(tmp_path / "rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv", index_col=0, dtype={"prompt": str})
    found = dk.recommend(rows, "ok")
    assert (found.settings.preset, found.settings.top_p) == ("vllm", 0.8)
    assert "stop_strings" not in found.settings.given
    for row in rows[rows.cell == found.cell].itertuples():
        assert dk.generate(toy(), row.prompt, found.settings, seed=row.seed).text == row.text
    assert dk.recommend(rows, "logprob_per_token").cell == "temperature=0.1"
    assert dk.recommend(rows, "self_bleu").cell != "temperature=0.1"


def test_a_sweep_keeps_the_defaults_that_came_with_a_settings_file():
    imported = dk.read_settings({"temp": 0.5}, "lm-studio")
    for arguments in ({"grid": [imported]}, {"grid": [{}], "settings": imported}):
        rows = dk.sweep(toy(), [[1]], samples=1, **arguments, **QUIET)
        assert dk.reopen(toy(), rows.iloc[0]).settings.repetition_penalty == 1.1


def test_a_cell_has_the_end_tokens_that_it_chose_and_no_others():
    grid = {"stops": dk.read_settings({"stop_token_ids": [5]}, "vllm"), "plain": {}}
    rows = dk.sweep(toy(), [[1]], grid, 2, **QUIET)
    for cell, ends in (("stops", (2, 5)), ("plain", None)):
        found = dk.recommend(rows.assign(ok=rows.cell == cell), "ok")
        assert found.settings.given.get("eos_token_id") == ends


def test_sweeps_with_other_seeds_are_paired_by_prompt():
    rows = table(score=np.arange(2.0)[:, None, None] + np.zeros((2, 8, 2)))
    assert dk.recommend(rows.assign(seed=range(len(rows))), "score").ties == []


def test_bad_input_is_named():
    rows = table(ok=np.ones((2, 2, 2)))
    for arguments, message in [
        ((rows, "okay"), "Did you mean 'ok'"),
        ((rows.drop(columns="seed"), "ok"), "'seed' column"),
        ((rows.assign(cell="one"), "ok"), "differ in top_k"),
        ((rows.assign(ok=np.nan), "ok"), "no finite mean"),
        ((rows.iloc[:0], "ok"), "no rows"),
        (([], "ok"), "DataFrame"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.recommend(*arguments)

"""References, paired differences, Wilson intervals and curves."""

import pytest
from helpers import constant, toy

import decodekit as dk
from decodekit import plots


def test_each_row_is_scored_against_its_own_prompts_references():
    model = constant([9.0, 0.0], tokens=[" yes", " no"])
    references = ["yes yes", ["no", "maybe"]]
    options = {"references": references, "max_new_tokens": 2, "progress": False}
    rows = dk.sweep(model, [[0], [1]], {"top_k": [1, 1]}, 2, **options)
    assert list(rows.exact_match) == [True] * 4 + [False] * 4
    assert list(rows.bleu.round()) == [100] * 4 + [0] * 4
    assert rows.chrf.iloc[0] == 100 > rows.chrf.iloc[-1]
    assert list(dk.summarize(rows).exact_match) == [0.5, 0.5]
    for bad, message in [
        (["a"], "1 references for 2"),
        (["a", None], "reference 1"),
        (["a", []], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.sweep(model, [[0], [1]], [{}], references=bad)


def test_a_rate_of_none_in_sixteen_has_a_wilson_interval():
    rows = dk.sweep(toy(), [[1]], [{}], 16, metrics={"wrong": lambda text: False}, progress=False)
    row = dk.summarize(rows).iloc[0]
    assert (row.wrong, row.wrong_low, row.wrong_high) == (0, 0, pytest.approx(0.19361, abs=1e-5))


def test_the_repeated_rows_of_a_greedy_or_beam_cell_count_once():
    grid = [{"temperature": 0}, {"num_beams": 2}, {"do_sample": False}, {"top_k": 3}]
    rows = dk.sweep(
        toy(), [[1], [3]], grid, 8, metrics={"wrong": lambda text: False}, progress=False
    )
    assert list(dk.summarize(rows).wrong_high.round(3)) == [0.658] * 4  # 0 of 2 prompts


@pytest.mark.parametrize(
    "cell", [{"preset": "transformers"}, {"preset": "ctranslate2"}, {"top_k": 1}]
)
def test_a_cell_that_is_greedy_by_its_preset_or_by_top_k_counts_once_too(cell):
    metrics = {"wrong": lambda text: False}
    rows = dk.sweep(toy(), [[1], [3]], [cell], 8, metrics=metrics, progress=False)
    assert dk.summarize(rows).wrong_high.item() == pytest.approx(0.658, abs=1e-3)  # 0 of 2


def test_differences_are_paired_by_prompt_and_seed():
    rows = dk.sweep(toy(), [[1], [3]], {"temperature": [1.0, 1.1]}, 12, progress=False)
    rows["noisy"] = rows.seed % 1000 + 2.0 * (rows.temperature > 1)
    shuffled = rows.drop(index=[0, 30]).sample(frac=1, random_state=0)
    summary = dk.summarize(shuffled, baseline="temperature=1")
    hot = summary.loc["temperature=1.1"]
    assert [hot.noisy_diff_low, hot.noisy_diff, hot.noisy_diff_high] == pytest.approx([2, 2, 2])
    assert hot.noisy_high - hot.noisy_low > 2
    assert summary.loc["temperature=1", "logprob_per_token_diff"] == 0
    assert dk.summarize(rows, "temperature", baseline=1.1).noisy_diff[1.0] == pytest.approx(-2)
    with pytest.raises(ValueError, match="Did you mean 'temperature=1"):
        dk.summarize(rows, baseline="temperature=1.0")


def test_curves_join_the_values_of_one_setting():
    grid = {"temperature": [1.5, 0.5, 1.0], "top_p": [0.8, 1.0]}
    summary = dk.summarize(dk.sweep(toy(), [[1]], grid, 3, progress=False))
    axes = plots.tradeoff(summary).axes[0]
    first, _ = axes.collections[0].get_segments()
    cells = [f"temperature={t}, top_p=0.8" for t in (0.5, 1, 1.5)]
    assert first.tolist() == summary.loc[cells, ["distinct_2", "logprob_per_token"]].values.tolist()
    assert axes.get_title("left") == "Lines follow temperature"

import gc
import io
import itertools
import weakref

import matplotlib as mpl
import numpy as np
import pytest
import torch
from helpers import constant, toy, tree
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import decodekit as dk
from decodekit import plots
from decodekit.plots import lettering

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

HALVES = torch.tensor([0.5, 0.25, 0.125, 0.0625, 0.0625]).log()
AWKWARD = ["$$", "漢", "$\\x$", "🦜", "_a", "<s>"]


def drawn(figure):
    """The text of a figure, once it has been rendered."""
    FigureCanvasAgg(figure).draw()
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


def said(axes):
    return [text.get_text() for text in axes.texts]


def every_figure(names):
    model = constant([0.1 * i for i in range(len(names))], tokens=names)
    forced = {"forced_token_ids": range(len(names)), "max_new_tokens": len(names)}
    trace = dk.generate(model, [0], top_k=4, **forced)
    beams = dk.generate(model, range(len(names)), num_beams=len(names), max_new_tokens=2)
    grid = {name: {"max_new_tokens": 3} for name in names}
    d = trace.steps[0].distribution()
    rows = dk.sweep(model, [[0]], grid, 2, progress=False)
    return [plots.stages(d), plots.steps(trace), plots.lattice(beams), plots.tradeoff(rows)]


@pytest.fixture(params=["installed fonts", "bundled fonts only"])
def fonts(request, monkeypatch):
    if request.param == "bundled fonts only":
        manager = mpl.font_manager.fontManager
        bundled = [f for f in manager.ttflist if f.fname.startswith(mpl.get_data_path())]
        monkeypatch.setattr(manager, "ttflist", bundled)
    lettering._family_with.cache_clear()
    yield request.param
    lettering._family_with.cache_clear()


def test_awkward_text_is_drawn_literally_or_escaped_and_never_warns(fonts, caplog):
    expected = [lettering.legible(name) for name in AWKWARD]
    assert expected[1] in (["漢", "\\u6f22"] if fonts == "installed fonts" else ["\\u6f22"])
    for figure in every_figure(AWKWARD):
        assert {"$$", expected[1], "$\\x$", "_a", "<s>"} <= set(drawn(figure))
        figure.savefig(io.BytesIO(), format="svg")
    assert not [record for record in caplog.records if record.name.startswith("matplotlib")]


def test_a_stage_named_with_dollars_is_not_maths():
    def stage(scores, history):
        return scores.index_fill(-1, torch.tensor([0]), -torch.inf)

    stage.name = "$\\x$ 漢"
    d = dk.distribution(HALVES, stages=[stage])
    for figure in (plots.stages(d), plots.cuts(d)):
        assert any(text.startswith("$\\x$ ") for text in drawn(figure))


def test_long_text_is_shortened_at_either_end():
    assert lettering.legible("abcdefgh", 5) == "abcd…"
    assert lettering.legible("abcdefgh", 5, keep_end=True) == "…efgh"
    assert lettering.legible("a\0", 5) == "a\\x00"


def test_figures_leave_nothing_behind_and_ignore_the_users_style():
    with mpl.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        before, numbers = dict(mpl.rcParams), pyplot.get_fignums()
        figures = every_figure([" a", " b", " c", " d", " e"])
        assert (dict(mpl.rcParams), pyplot.get_fignums()) == (before, numbers)
    assert {figure.get_facecolor() for figure in figures} == {(1, 1, 1, 1)}
    references = [weakref.ref(figure) for figure in figures]
    del figures
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_figure_displays_as_one_png_without_pyplot():
    data, _ = DisplayFormatter().format(plots.stages(dk.distribution(HALVES)))
    assert sorted(data) == ["image/png", "text/plain"]


def test_the_bars_give_each_stages_probabilities_and_mark_its_cut():
    d = dk.distribution(HALVES, top_k=3, top_p=0.8)
    model, top_k, top_p = plots.stages(d, top=3).axes
    assert said(model)[:2] == ["50%", "25%"]
    assert said(top_k) == ["57%", "29%", "14%", "× cut"]
    assert said(top_p) == ["67%", "33%", "× cut"]
    assert [bar.get_width() for bar in model.containers[0]] == pytest.approx(
        [0.5, 0.25, 0.125, 0.125]
    )
    assert top_p.get_title("left") == "top_p 0.8\n2 tokens"


def test_the_bars_include_promoted_and_requested_tokens():
    d = dk.distribution(HALVES, logit_bias={4: 9})
    labels = plots.stages(d, top=1, tokens=[2]).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["·0", "·2", "·4", "2 others"]


def test_each_cut_is_drawn_on_the_distribution_that_its_filter_was_given():
    figure = plots.cuts(dk.distribution(HALVES, top_k=3, top_p=0.8, min_p=0.6))
    top_k, top_p, min_p, _, top_p_mass, _ = figure.axes
    assert top_p.get_title("left") == "top_p 0.8\nkeeps 2 of 3, 86% of the mass"
    assert top_k.lines[0].get_xdata()[0] == 4
    assert top_p_mass.lines[0].get_ydata()[0] == 0.8
    assert min_p.lines[0].get_ydata()[0] == pytest.approx(0.6 * 2 / 3)
    kept = top_p.patches[-1].get_data().values
    assert kept == pytest.approx([4 / 7, 2 / 7, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    "setting",
    [{"min_p": 0.05}, {"epsilon_cutoff": 0.002}, {"eta_cutoff": 0.01}, {"top_n_sigma": 1.5}],
)
def test_a_threshold_line_parts_the_kept_tokens_from_the_cut_ones(setting):
    d = dk.distribution(
        2 * torch.randn(5000, generator=torch.Generator().manual_seed(0)), **setting
    )
    upper = plots.cuts(d).axes[0]
    assert torch.equal(d.raw.probs >= upper.lines[0].get_ydata()[0], d.final.keep)
    values, edges, _ = upper.patches[-1].get_data()
    assert np.diff(edges)[~np.isnan(values)].sum() == d.final.survivors


@pytest.mark.parametrize(
    ("logits", "settings"),
    [([1.0], {}), ([2.0, -np.inf], {"temperature": 0}), ([9, 0, -200], {"temperature": 1e-4})],
)
def test_degenerate_distributions_are_drawn(logits, settings):
    d = dk.distribution(logits, **settings)
    assert "100%" in drawn(plots.stages(d))
    assert any("100% of the mass" in text for text in drawn(plots.cuts(d)))


def test_steps_follow_the_chosen_sequence():
    trace = dk.generate(toy(), [1], top_p=0.8, num_return_sequences=3, seed=0, max_new_tokens=9)
    chance, spread, left = plots.steps(trace, sequence=2).axes
    facts = trace.summaries(2)
    assert chance.lines[0].get_ydata().tolist() == [fact.prob for fact in facts]
    assert [bar.get_height() for bar in spread.patches] == [fact.entropy for fact in facts]
    assert left.lines[0].get_ydata().tolist() == [fact.survivors for fact in facts]


def test_a_long_run_is_numbered_and_its_approximate_steps_are_marked():
    trace = dk.generate(constant([0.0] * 500), [0], max_new_tokens=90, max_trace_bytes=0)
    assert {"step", "approximate"} <= set(drawn(plots.steps(trace)))


def test_the_lattice_shows_sums_margins_and_the_arithmetic_of_scores():
    branches = {(): {1: 0.5, 2: 0.3, 3: 0.2}, (1,): {0: 0.6, 2: 0.4}, (2,): {3: 0.9, 0: 0.1}}
    trace = dk.generate(tree(branches, 4, eos=0), [1], num_beams=2, length_penalty=2)
    text = said(plots.lattice(trace).axes[0])
    start = text.index("step 0") + 1
    first = dict(zip(text[start : start + 6 : 2], text[start + 1 : start + 6 : 2], strict=True))
    assert first == {"·1": "−0.69", "·2": "−1.20", "·3": "−0.41"}
    assert "#1   −1.309 ÷ 3^2 = −0.145" in text  # log(0.3 × 0.9) ÷ 9
    assert "out  −1.204 ÷ 2^2 = −0.301" in text
    span = said(plots.lattice(trace, steps=slice(1, 2)).axes[0])
    assert [label for label in span if label.startswith("step")] == ["step 1"]


def test_a_stochastic_lattice_lists_sums_without_a_length_penalty():
    trace = dk.generate(toy(), [1], num_beams=3, stochastic_beams=True, seed=0, max_new_tokens=4)
    text = drawn(plots.lattice(trace))
    assert any(line.startswith("Finished: sums, in the order drawn") for line in text)
    assert not any("÷" in line for line in text)


def test_no_labels_collide_or_leave_the_page_at_8_beams_by_60_steps():
    model = toy(eos=None, tokens=[f" lengthy{i}word" for i in range(12)])
    figure = plots.lattice(dk.generate(model, [1], num_beams=8, max_new_tokens=60))
    renderer, texts = FigureCanvasAgg(figure).get_renderer(), figure.axes[0].texts
    boxes = [text.get_window_extent(renderer) for text in texts]
    assert len(boxes) > 2 * 8 * 60
    assert min(text.get_fontsize() for text in texts) >= 6
    x0, y0, x1, y1 = np.array([box.extents for box in boxes]).T
    overlaps = (x0[:, None] < x1) & (x0 < x1[:, None]) & (y0[:, None] < y1) & (y0 < y1[:, None])
    assert overlaps.sum() == len(boxes)  # each with itself
    assert all(
        itertools.starmap(figure.bbox.contains, [*zip(x0, y0, strict=True), (max(x1), max(y1))])
    )


def test_the_tradeoff_puts_each_cell_at_its_means_with_its_intervals():
    rows = dk.sweep(toy(), [[1], [3]], {"temperature": [0, 2]}, 4, progress=False)
    hot = dk.summarize(rows).loc["temperature=2"]
    for table in (rows, dk.summarize(rows)):
        across, _, point = plots.tradeoff(table, x="self_bleu").axes[0].lines[3:]
        assert point.get_xydata().tolist() == [[hot.self_bleu, hot.logprob_per_token]]
        assert list(across.get_xdata()) == [hot.self_bleu_low, hot.self_bleu_high]
    assert "temperature=2.0" in drawn(plots.tradeoff(dk.summarize(rows, by="temperature")))


def test_bad_input_is_named():
    sample, d = dk.generate(toy(), [1], max_new_tokens=2), dk.distribution(HALVES)
    beams = dk.generate(toy(size=80, eos=None), [1], num_beams=64, max_new_tokens=50)
    rows = dk.sweep(toy(), [[1]], [{}], 1, progress=False)
    for call, message in [
        (lambda: plots.stages(sample), "Expected a Distribution"),
        (lambda: plots.stages(d, tokens=[5]), "outside the vocabulary"),
        (lambda: plots.steps(sample, sequence=1), "sequence must be"),
        (lambda: plots.steps(dk.stream(toy(), [1]).trace), "no steps"),
        (lambda: plots.lattice(sample), "num_beams"),
        (lambda: plots.lattice(beams), "pick fewer with steps="),
        (lambda: plots.lattice(beams, steps=slice(70, 80)), "no steps"),
        (lambda: plots.lattice(beams, steps=3), "a span"),
        (lambda: plots.tradeoff(rows, x="distinct2"), "Did you mean 'distinct_2'"),
        (lambda: plots.tradeoff(rows, x="self_bleu"), "more or longer samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

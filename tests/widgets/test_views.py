import errno
import math
import os
import re

import pytest
import torch
from driving import Page, exported_html, rows, text_of, words
from helpers import constant, tiny, toy, tree

import decodekit as dk
from decodekit_widgets import explore, export_html, show
from decodekit_widgets.views import page
from decodekit_widgets.views.chips import spell
from decodekit_widgets.views.find import matching_tokens
from decodekit_widgets.views.markup import percent
from decodekit_widgets.views.scene import Focus, Scene, Status, locate, scene_of

HALVES = [math.log(p) for p in (0.5, 0.25, 0.125, 0.0625, 0.0625)]
HOSTILE = ["<s>", "<pad>", '" onclick="x', "</style><script>x</script>", "{{7*7}}", "$$", "&amp;"]


def detail(trace, **focus):
    return page.detail(Scene(trace), Focus(**focus), locate(trace, Focus(**focus)))


def test_the_table_follows_each_token_through_each_stage():
    model = constant(HALVES, tokens=list("abcde"))
    trace = dk.generate(model, "a", top_k=3, top_p=0.8, forced_token_ids=[1], max_new_tokens=1)
    table = rows(detail(trace))
    assert table[:4] == [
        ["1", "a", "50.0%", "57.1%", "66.7%", "", ""],
        ["2", "b", "25.0%", "28.6%", "33.3%", "", "forced"],
        ["3", "c", "12.5%", "14.3%", "✕", "", "cut by top-p"],
        ["4", "d", "6.2%", "✕", "", "", "cut by top-k"],
    ]
    assert table[-1][:5] == ["", "tokens left", "5", "3", "2"]


def test_the_chosen_token_a_searched_one_and_the_others_are_always_listed():
    model = constant([-i / 10 for i in range(100)])
    trace = dk.generate(model, [0], forced_token_ids=[70], max_new_tokens=1)
    *listed, others, _ = rows(detail(trace, find="90, #95"))
    assert [row[1] for row in listed[-3:]] == ["·70", "·90", "·95"]
    rest = 1 - trace.steps[0].distribution().probs[[*range(7), 70, 90, 95]].sum()
    assert others[1:3] == ["90 others", percent(float(rest))]


def test_draws_add_up_and_follow_the_bars():
    trace = dk.generate(constant(HALVES), [0], top_k=2, seed=0, max_new_tokens=1)
    counts = [int(row[-2] or 0) for row in rows(detail(trace, draws=True))[:-1]]
    assert sum(counts[:2]) == sum(counts) == 1000
    assert counts[0] == pytest.approx(667, abs=50)


def test_each_cut_is_drawn_in_its_own_terms():
    trace = dk.generate(constant(HALVES), [0], top_k=3, top_p=0.8, min_p=0.1, max_new_tokens=1)
    text = Page(detail(trace)).text
    for expected in ("5 → 3, keeps 87.5%", "rank 3", "total 0.8", "0.1 × best = 6.7%"):
        assert expected in text


def test_an_infinite_logit_is_shown_as_removed():
    html = detail(dk.generate(constant([2, -math.inf]), [0], max_new_tokens=1))
    assert rows(html)[1][2:] == ["✕", "", "cut by the model"]
    assert not re.search(r"\b(nan|inf)\b", html)


def test_a_probability_never_rounds_to_nothing_or_to_certainty():
    shown = [percent(p) for p in (0, 1e-9, 0.00123, 0.99999, 1)]
    assert shown == ["0%", "<.01%", "0.12%", ">99.9%", "100%"]


def test_split_characters_are_grouped_and_whitespace_is_visible(distil):
    spelled = spell(distil.vocabulary, [47249, 222, 198, 968, 47249])
    assert [text for text, _ in spelled] == ["", "😀", "↵", "·New", r"\xf0\x9f\x98"]
    assert [part for _, part in spelled] == [True, False, False, False, False]


def test_find_takes_words_ids_and_the_start_of_a_longer_word(distil):
    def found(query):
        return [distil.vocabulary.label(i) for i in matching_tokens(distil.vocabulary, query).ids]

    assert found("dog, #13") == ["·dog", "dog", "."]
    assert found(",") == ["·,", ","]
    assert found("#99999999") == []
    for word in ("kangaroo", "lighthouses"):
        firsts = [distil.tokenizer.encode(text)[0] for text in (f" {word}", word)]
        assert matching_tokens(distil.vocabulary, word).ids == firsts
    assert "·k|ang|aroo" in matching_tokens(distil.vocabulary, "kangaroo").remarks[0]


def test_find_says_when_it_has_no_tokenizer_and_when_an_item_matches_nothing():
    vocabulary = constant(HALVES, tokens=["k", "kan", " a", "b", "c"]).vocabulary
    ids, remarks = matching_tokens(vocabulary, "kangaroo, a, zebra")
    assert ids == [1, 2]
    assert "No tokenizer" in remarks[0]
    assert remarks[1:] == ["No token matches “zebra”."]


def test_the_lattice_shows_every_survivor_with_its_parent_and_the_arithmetic():
    trace = dk.generate(toy(), [1], num_beams=3, length_penalty=0.5, max_new_tokens=6)
    drawn = Page(page.overview(Scene(trace), Focus()))
    nodes = {node["data-pick"]: node for node in drawn.having("dk-node")}
    kept = [c for step in trace.steps for c in step.beams if c.fate == "kept"]
    assert len(drawn.having("dk-kept")) == len(kept)
    node, ids = drawn.having("dk-winning")[-1], []
    while node:
        ids.insert(0, int(node["data-pick"].split(":")[2]))
        node = nodes.get(node["data-from"])
    assert ids == trace.token_ids
    best = trace.sequences[0]
    arithmetic = f"{best.prefix.total:.3f} ÷ {len(ids)}^0.5 = {best.score:.3f}"
    assert arithmetic.replace("-", "−") in drawn.text


def test_a_beams_table_lights_the_survivors_and_gives_no_fates_under_new_settings():
    trace = dk.generate(constant(HALVES), [0], num_beams=2, max_new_tokens=3)
    assert [row[-1][:6] for row in rows(detail(trace))[:3]] == ["kept", "kept", "pruned"]
    assert len(Page(detail(trace)).having("dk-chosen")) == 2
    spot = locate(trace, Focus(), trace.rerun(suppress_tokens=[0]).plan)
    assert rows(page.detail(Scene(trace), Focus(), spot))[0][-1] == "cut by suppress tokens"


def test_a_long_search_is_drawn_a_page_at_a_time():
    trace = dk.generate(toy(eos=None), [1], num_beams=8, max_new_tokens=300)
    drawn = Page(page.overview(Scene(trace), Focus(step=250)))
    assert "Steps 240–299 of 300" in drawn.text
    assert len(drawn.having("dk-node")) == 600


@pytest.mark.slow
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"num_return_sequences": 2}, "compare"])
def test_text_from_models_users_and_files_stays_text(search, tmp_path):
    def stage(scores, history):
        return scores

    stage.__name__ = HOSTILE[3]
    model = toy(size=7, eos=None, tokens=HOSTILE, name=HOSTILE[3])
    settings = {"stages": [stage], "stop_strings": HOSTILE[3] * 9, "seed": 0, "max_new_tokens": 20}
    trace = dk.generate(
        model, "".join(HOSTILE), **settings, **search if search != "compare" else {}
    )
    trace.save(tmp_path / "run")
    subject = (
        dk.compare(trace, {"top_k": 2}) if search == "compare" else dk.Trace.load(tmp_path / "run")
    )
    exported = exported_html(export_html(subject, tmp_path / "run.html"))
    snapshot = page.snapshot(scene_of(subject), Focus(find=HOSTILE[2]), "0", Status())
    for html, scripts in ((exported, 1), (snapshot, 0)):
        parsed = Page(html)
        tags = [tag for tag, _ in parsed.tags]
        assert (tags.count("script"), tags.count("s"), tags.count("pad")) == (scripts, 0, 0)
        assert not any("onclick" in attrs for _, attrs in parsed.tags)
        assert all(text in parsed.text for text in ("<pad>", "{{7*7}}", "&amp;"))
        assert not re.search("https?://", html)


@pytest.mark.slow
def test_turning_a_page_of_the_lattice_selects_a_candidate_at_its_edge():
    trace = dk.generate(toy(eos=None), [1], num_beams=8, max_new_tokens=250)
    tags = Page(page.overview(Scene(trace), Focus(step=130))).tags
    turns = {attrs["data-turn"]: attrs["data-jump"] for _, attrs in tags if "data-turn" in attrs}
    for way, step in (("earlier", 119), ("later", 240)):
        there = Page(page.overview(Scene(trace), Focus(step=step))).having("dk-winning")
        assert turns[way].startswith(f"{step}:")
        assert turns[way] in [node["data-pick"] for node in there]


def test_a_step_past_the_winners_end_can_be_selected():
    model = tree({(): {0: 0.6, 1: 0.4}, (1,): {1: 1.0}, (1, 1): {1: 1.0}}, 3, eos=0)
    trace = dk.generate(model, [1], num_beams=2, length_penalty=0, max_new_tokens=5)
    assert (len(trace.token_ids), locate(trace, Focus(step=2)).step.index) == (1, 2)


def test_close_scores_get_enough_digits_to_differ():
    trace = dk.generate(constant([0.0, -2e-5, -5e-5]), [0], num_beams=2, max_new_tokens=1)
    text = words(page.overview(Scene(trace), Focus()))
    assert len(set(re.findall(r"= (−[\d.]+)", text))) == 2
    assert not re.search(r"−0\.0+\b", text)


def test_stochastic_beams_have_no_winner():
    trace = dk.generate(toy(), [1], num_beams=3, stochastic_beams=True, seed=0, max_new_tokens=3)
    text = words(page.overview(scene_of(trace), Focus(), whole=True))
    assert "winner" not in text
    assert "in the order drawn" in text


@pytest.mark.parametrize("call", [{}, {"num_beams": 2}, {"num_return_sequences": 2}])
def test_a_call_that_raised_at_its_first_draw_shows_why(call, tmp_path):
    hf_model = tiny("gpt2")
    hf_model.transformer.ln_f.bias.data[0] = math.nan
    with pytest.raises(RuntimeError), dk.record(hf_model) as recording:
        hf_model.generate(torch.tensor([[9]]), do_sample=True, max_new_tokens=3, **call)
    recording.traces[0].save(tmp_path / "trace")
    trace, why = dk.Trace.load(tmp_path / "trace"), "NaN at step 0. That is why the call raised."
    viewer = show(trace)
    assert why in text_of(viewer, "overview")
    assert text_of(viewer, "status").startswith("0 steps")
    assert why in viewer._snapshots._bundle()["text/html"]
    assert why in export_html(trace, tmp_path / "page.html").read_text()
    with pytest.raises(ValueError, match=r"NaN at step 0. show\(trace\) says more"):
        explore(trace)


def test_an_export_has_every_outcome_and_the_whole_prompt(tmp_path):
    prompt = [3, *[5] * 200]
    trace = dk.generate(toy(40, None), prompt, num_beams=20, max_new_tokens=2)
    exported = Page(export_html(trace, tmp_path / "run.html").read_text("utf-8"))
    assert len(exported.having("dk-outcome")) == 20
    assert trace.vocabulary.decode(prompt) in exported.text


def test_an_export_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "run.html").write_text("mine")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        export_html(dk.generate(toy(), [1], max_new_tokens=1), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_an_export_past_the_limit_is_refused(tmp_path):
    trace = dk.generate(constant([0.0, 0.0]), [0], num_return_sequences=10_001, max_new_tokens=2)
    with pytest.raises(ValueError, match="limit is 20,000"):
        export_html(trace, tmp_path / "run.html")
    assert not (tmp_path / "run.html").exists()

"""The first notebook, used as a person would use it."""

import re

import pytest
from playwright.sync_api import expect

PROMPT = "The lighthouse keeper opened the door and saw"


@pytest.fixture(scope="module")
def running(notebook):
    """Only the first cell is run, so the others keep the outputs that they were shipped with."""
    opened = notebook("01-explore.ipynb")
    opened.page.locator(".jp-CodeCell .cm-content").first.click()
    opened.page.keyboard.press("Shift+Enter")
    opened.settled()
    yield opened
    assert opened.problems == []
    opened.page.close()


@pytest.fixture
def lab(running):
    running.execute("explorer.controls['tab'].value = 'Sampling'")
    running.execute(
        f"explorer.set(prompt={PROMPT!r}, temperature=0.8, top_k=50, top_p=0.9, seed=3, "
        "max_new_tokens=32, forced_token_ids=None, no_repeat_ngram_size=0); "
        "explorer.select(0); explorer.wait()"
    )
    running.settled()
    return running


def chips(lab):
    return lab.view.locator(".dk-ribbon .dk-chip")


def test_the_first_screen_holds_the_whole_text_its_key_and_the_tools(running):
    running.page.set_viewport_size({"width": 1440, "height": 1000})
    running.page.get_by_role(
        "heading", name="Why did the model write this token?"
    ).scroll_into_view_if_needed()
    for part in (".dk-ribbon", ".dk-text-key", ".dk-c-find", ".dk-c-shade", "tr.dk-chosen"):
        expect(running.view.locator(part)).to_be_in_viewport(ratio=0.99)
    assert running.view.locator(".dk-ribbon").evaluate("e => e.scrollHeight <= e.clientHeight")
    running.page.set_viewport_size({"width": 1400, "height": 2200})


def test_in_the_opening_example_a_small_move_of_each_slider_changes_the_text(running):
    opening = chips(running).all_text_contents()
    moves = {"temperature": (-1, 1), "top_k": (-1, 2), "top_p": (-1, 1), "min_p": (3,)}
    for name, shifts in (
        moves | {"repetition_penalty": (1,), "no_repeat_ngram_size": (1,)}
    ).items():
        for shift in shifts:
            for _ in range(abs(shift)):
                handle = running.control(name).locator(".noUi-handle")
                handle.press("ArrowRight" if shift > 0 else "ArrowLeft")
            expect(running.control("undo")).to_be_enabled()
            running.execute("explorer.wait()")
            running.settled()
            expect(chips(running)).not_to_have_text(opening)
            running.execute("while explorer.undo(): pass")
            expect(chips(running)).to_have_text(opening)


def test_a_slider_resamples_and_a_click_forks(lab):
    expect(chips(lab)).to_have_count(32)
    before, height = chips(lab).all_text_contents(), lab.view.bounding_box()["height"]
    assert before[:3] == [" a", " white", " man"]

    lab.slide("temperature", 0.5)
    expect(lab.box("temperature")).to_have_value("1.00")
    expect(chips(lab).nth(2)).to_have_text(" whale")
    expect(lab.view.locator("th[data-stage=temperature]")).to_have_count(0)
    lab.settled()
    lab.type_value("temperature", 0.8)
    expect(chips(lab)).to_have_text(before)
    expect(lab.view.locator(".dk-ribbon .dk-change")).to_have_text(" man")
    expect(lab.view.locator(".dk-before .dk-change")).to_have_text(" whale")
    lab.settled()
    assert lab.view.bounding_box()["height"] == height

    chips(lab).nth(2).click()
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 2")
    expect(lab.view.locator("tr.dk-chosen")).to_contain_text("·man")
    cut = lab.view.locator("tr.dk-removed").first
    expect(cut).to_contain_text("cut by top-p")
    token = cut.locator(".dk-token").inner_text()
    cut.click()
    expect(lab.view.locator(".dk-ribbon .dk-forced")).to_have_text(token.replace("·", " "))
    lab.settled()
    lab.view.get_by_role("button", name="original").click()
    expect(chips(lab)).to_have_text(before)


def test_the_keyboard_alone_moves_a_slider_selects_a_step_and_forks(lab):
    keyboard = lab.page.keyboard
    lab.control("top_k").locator(".noUi-handle").focus()
    keyboard.press("ArrowLeft")
    expect(lab.view.locator("th[data-stage=top_k] small")).to_have_text("49")
    lab.settled()
    lab.view.locator(".dk-ribbon").focus()
    keyboard.press("ArrowRight")
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 1")
    for _ in range(12):
        keyboard.press("Tab")
        if (focused := lab.view.locator("tr:not(.dk-chosen) button:focus")).count():
            break
    token = focused.inner_text()
    keyboard.press("Enter")
    expect(lab.view.locator(".dk-ribbon .dk-forced")).to_have_text(token.replace("·", " "))


def test_the_band_on_a_track_spans_the_values_that_keep_the_text(lab):
    low, high = map(
        int, lab.execute("explorer.wait(bands=True); print(*explorer.bands['top_k'])").split()
    )
    assert low < 50 < high
    lab.control("top_k").hover()
    expect(lab.view.locator("[data-for=top_k]")).to_be_visible()
    expect(lab.view.locator("[data-for=top_k]")).to_contain_text(f"Same text: {low} to {high}.")
    track = lab.control("top_k").locator(".noUi-target")
    share = track.evaluate(
        "t => (parseFloat(getComputedStyle(t, '::before').width) - 10) / t.clientWidth"
    )
    assert share == pytest.approx((high - low) / 100, abs=0.01)
    lab.type_value("top_k", low)
    expect(lab.view.locator(".dk-before")).to_contain_text("The same text")
    lab.type_value("top_k", low - 1)
    expect(lab.view.locator(".dk-before .dk-change")).to_be_attached()


def test_the_table_stays_in_sight_of_the_last_slider(lab):
    lab.control("more").click()
    lab.control("mirostat_eta").hover()
    slider, table = (
        part.bounding_box() for part in (lab.control("mirostat_eta"), lab.view.locator(".dk-table"))
    )
    lab.control("more").click()
    assert slider["y"] - table["y"] < 500


def test_a_finding_names_the_cause_and_its_button_cures_it(lab):
    lab.type_value("top_k", 1)
    finding = lab.view.locator("[data-kind=no_variation]")
    expect(finding).to_contain_text("top-k")
    finding.get_by_role("button").click()
    expect(lab.box("top_k")).not_to_have_value("1")
    lab.settled()
    expect(finding).to_have_count(0)


def test_the_compare_tab_shows_the_first_flip_and_what_one_side_keeps(lab):
    lab.tab("Compare")
    lab.control("changes_b").locator("input").fill("top_k=2")
    lab.page.keyboard.press("Enter")
    expect(lab.view.locator(".dk-difference")).to_have_text("top_k 50 → 2")
    lab.view.locator(".dk-verdict .dk-jump").click()
    expect(lab.view.locator("tr", has_text="A picks")).to_contain_text("cut by top-k")
    expect(lab.view.locator(".dk-only")).to_contain_text(re.compile(r"Only A keeps\s+\d+ tokens"))
    a, b = lab.view.locator("tr:has(.dk-side2)").first.locator(".dk-bar").all()
    assert a.bounding_box()["width"] == pytest.approx(b.bounding_box()["width"], abs=0.1)


def test_width_and_length_penalty_change_the_lattice_and_the_ranking(lab):
    lab.tab("Beams")
    lab.execute("explorer.set(eos_token_id=13, max_new_tokens=16, no_repeat_ngram_size=2)")
    outcomes, first_column = lab.view.locator(".dk-outcome"), '.dk-kept[data-pick^="0:"]'
    expect(lab.view.locator(first_column)).to_have_count(4)
    lab.type_value("num_beams", 6)
    expect(lab.view.locator(first_column)).to_have_count(6)
    lab.type_value("length_penalty", -1)
    expect(outcomes.first).to_contain_text("^−1")
    lab.settled()
    expect(outcomes).to_have_count(6)
    short = outcomes.first.locator(".dk-chip").count()
    lab.type_value("length_penalty", 3)
    expect(outcomes.first).to_contain_text("^3")
    lab.settled()
    long = outcomes.first.locator(".dk-chip").count()
    assert long > short
    expect(lab.view.locator(".dk-winning")).to_have_count(long)
    expect(lab.view.locator(".dk-greedy")).to_be_visible()

    miss = lab.view.locator('.dk-pruned[data-pick^="2:"] rect').first
    miss.hover()
    expect(lab.view.locator(".dk-lit")).to_have_count(3)
    miss.click()
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 2")
    expect(lab.view.locator(".dk-table")).to_contain_text("pruned")
    lab.execute("explorer.set(eos_token_id=50256)")


def test_a_bad_model_name_is_explained_and_the_sliders_still_work(lab):
    before = chips(lab).all_text_contents()
    lab.control("model").locator("select").select_option("another model…")
    lab.control("other_model").locator("input").fill("./no such model")
    lab.page.keyboard.press("Enter")
    expect(lab.view.get_by_role("alert")).to_contain_text("./no such model")
    expect(chips(lab)).to_have_text(before)
    lab.type_value("max_new_tokens", 5)
    expect(chips(lab)).to_have_text(before[:5])


def test_copy_as_code_fills_the_clipboard_for_the_chosen_engine(lab):
    lab.control("engine").locator("select").select_option("vllm")
    expect(lab.view.locator(".dk-code pre")).to_contain_text("SamplingParams")
    lab.view.get_by_role("button", name="Copy as code").click()
    expect(lab.view.locator(".dk-code button")).to_contain_text("Copied")
    assert "top_p=0.9," in lab.page.evaluate("navigator.clipboard.readText()")


def test_after_a_reload_and_after_running_the_cell_again_it_still_works(lab):
    lab.save()
    lab.page.reload()
    lab.settled()
    lab.type_value("max_new_tokens", 4)
    expect(chips(lab)).to_have_count(4)
    expect(lab.page.locator(".dk-static")).to_be_hidden()
    lab.execute("old = explorer")
    lab.run_all()
    expect(chips(lab)).to_have_count(32)
    assert lab.execute("print(old.closed, explorer.closed)").split() == ["True", "False"]

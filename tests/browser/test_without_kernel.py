"""What is left when nothing runs: a saved notebook, and an exported page."""

from helpers import toy
from playwright.sync_api import expect

import decodekit as dk
from decodekit_widgets import export_html
from decodekit_widgets.views.page import asset

# The parts that are cut off with no way to scroll to the rest.
CLIPPED = """[...document.querySelectorAll("html, main, main div, main p")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1)
    .filter((e) => e.tagName === "HTML" || getComputedStyle(e).overflowX === "hidden")
    .map((e) => e.className || e.tagName)"""


def test_a_saved_notebook_shows_the_table_and_once_trusted_the_charts_and_no_error(notebook):
    page = notebook("01-explore.ipynb", copy_as="untrusted.ipynb").page
    snapshot = page.locator(".dk-static")
    expect(snapshot.locator(".dk-ribbon .dk-chip")).to_have_count(32)
    expect(snapshot.locator("tr.dk-chosen")).to_be_visible()
    expect(snapshot.locator(".dk-figure").first).to_be_hidden()
    expect(snapshot.locator("thead")).to_have_text(
        "# token raw temp 0.9 top-k 20 top-p 0.9", use_inner_text=True
    )

    # Any other explorer on the page brings the style sheet, but not the charts' tags.
    page.add_style_tag(content=asset("views.css"))
    expect(snapshot.locator(".dk-cuts")).to_be_hidden()

    page.evaluate("void jupyterapp.commands.execute('notebook:trust')")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    error = page.get_by_text("Error displaying widget")
    expect(error).to_be_attached()
    expect(error).to_be_hidden()
    expect(snapshot.locator(".dk-cut").first).to_be_visible()
    page.close()


def test_an_export_follows_the_selected_sample_and_fits_a_narrow_window(browser, tmp_path):
    settings = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 6}
    trace = dk.generate(toy(eos=None), [1] * 90, num_return_sequences=3, seed=0, **settings)
    page = browser.new_page(offline=True, viewport={"width": 360, "height": 900})
    page.goto(export_html(trace, tmp_path / "run.html").as_uri())
    page.locator('.dk-ribbon [data-pick^="3:2:"]').click()
    expect(page.locator(".dk-heading")).to_contain_text("Step 3 sample 2")
    expect(page.locator(".dk-strip:visible .dk-selected")).to_have_count(1)
    expect(page.locator(".dk-findings:visible")).to_contain_text("sample 2")
    expect(page.get_by_text("cut by").first).to_be_in_viewport(ratio=0.99)
    assert page.evaluate(CLIPPED) == []
    page.close()


def test_every_beam_of_an_export_opens_its_own_table(browser, tmp_path):
    trace = dk.generate(toy(24), [1], num_beams=18, max_new_tokens=3)
    page = browser.new_page(offline=True, viewport={"width": 360, "height": 900})
    page.goto(export_html(trace, tmp_path / "run.html").as_uri())
    outcomes = page.locator(".dk-outcome")
    expect(outcomes).to_have_count(18)
    for outcome, sequence in zip(outcomes.all(), trace.steps[-1].pool, strict=True):
        outcome.locator(".dk-chip").last.click()
        place = f"Step {sequence.prefix.position - 1} beam {sequence.prefix.row + 1} "
        expect(page.locator(".dk-heading")).to_contain_text(place)
    assert page.evaluate(CLIPPED) == []
    page.close()


def test_an_export_browses_steps_and_beams_with_no_network(browser, tmp_path):
    tokens = ["<s>", "$$", "</script>", '"', "漢", " a", " b", " c"]
    trace = dk.generate(toy(8, None, tokens=tokens), [1], num_beams=3, max_new_tokens=5)
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    page.goto(export_html(trace, tmp_path / "run.html").as_uri())
    expect(page.locator(".dk-heading")).to_contain_text("Step 0")
    lost = next(c for c in trace.steps[3].beams if c.fate == "pruned")
    page.locator(f'.dk-node[data-pick="3:{lost.parent}:{lost.token_id}"] rect').click()
    expect(page.locator(".dk-heading")).to_contain_text(f"Step 3 beam {lost.parent + 1}")
    row = page.locator("tr", has=page.get_by_title(f"id {lost.token_id}", exact=True))
    expect(row).to_contain_text(trace.vocabulary.label(lost.token_id))
    expect(row).to_contain_text("pruned")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".dk-heading")).to_contain_text(f"Step 2 beam {lost.prefix.parent.row + 1}")
    assert problems == []
    page.close()

"""What is left when nothing runs: a saved notebook, and an exported page."""

from helpers import toy
from playwright.sync_api import expect

import decodekit as dk
from decodekit_widgets import export_html


def test_a_saved_notebook_shows_the_table_and_once_trusted_the_charts_and_no_error(notebook):
    page = notebook("01-explore.ipynb", copy_as="untrusted.ipynb").page
    snapshot = page.locator(".dk-static")
    expect(snapshot.locator(".dk-ribbon .dk-chip")).to_have_count(32)
    expect(snapshot.locator("tr.dk-chosen")).to_be_visible()
    expect(snapshot.locator(".dk-figure").first).to_be_hidden()
    expect(snapshot.locator("thead")).to_have_text(
        "# token raw temp 0.8 top-k 50 top-p 0.9", use_inner_text=True
    )

    page.evaluate("void jupyterapp.commands.execute('notebook:trust')")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    error = page.get_by_text("Error displaying widget")
    expect(error).to_be_attached()
    expect(error).to_be_hidden()
    expect(snapshot.locator(".dk-cut").first).to_be_visible()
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
    expect(page.locator(".dk-heading")).to_contain_text(f"Step 3 beam {lost.parent}")
    row = page.locator("tr", has=page.get_by_title(f"id {lost.token_id}", exact=True))
    expect(row).to_contain_text(trace.vocabulary.label(lost.token_id))
    expect(row).to_contain_text("pruned")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".dk-heading")).to_contain_text(f"Step 2 beam {lost.prefix.parent.row}")
    assert problems == []
    page.close()

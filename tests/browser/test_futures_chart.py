"""The icicle chart in JupyterLab: by mouse, by keyboard, and in the saved snapshot."""

from playwright.sync_api import expect

CELL = """
import decodekit as dk
from decodekit_widgets import explore

model = dk.FunctionModel(lambda ids: [1.0, 0.0, -1.0], 3, tokens=[" sea", " sky", " sand"])
explorer = explore(model, " sea", max_new_tokens=3, seed=0)
explorer
"""


def test_the_chart_follows_a_slider_and_the_keyboard(notebook):
    lab = notebook("futures.ipynb", [CELL]).run_all()
    lab.tab("Futures")
    tiles = lab.view.locator("button.dk-tile")
    expect(tiles.first).to_contain_text("66.5%")
    chart = lab.view.locator(".dk-icicle").bounding_box()
    assert abs(tiles.first.bounding_box()["width"] / chart["width"] - 0.665) < 0.005
    lab.type_value("top_k", 2)
    expect(tiles.first).to_contain_text("73.1%")
    lab.settled()
    tiles.first.focus()
    for key in ("ArrowRight", "ArrowDown", "Enter"):
        lab.page.keyboard.press(key)
    expect(lab.view.locator(".dk-crumbs")).to_contain_text("19.7% of outputs")
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 1")
    expect(lab.page.locator(".dk-static .dk-crumbs")).to_contain_text("19.7% of outputs")
    lab.view.get_by_role("button", name="Send to Sampling").click()
    expect(lab.view.locator(".dk-ribbon .dk-forced")).to_have_text(" sea")
    assert lab.problems == []

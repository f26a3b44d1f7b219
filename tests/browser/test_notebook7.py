"""The explorer in Jupyter Notebook 7."""

import pytest
from lab import Notebook
from playwright.sync_api import expect

CELL = """import decodekit as dk
from decodekit_widgets import explore
explore(dk.FunctionModel(lambda ids: [0.0, 1.0, 2.0], 3), [0], max_new_tokens=6, seed=0)"""


def test_a_slider_and_a_click_work_in_notebook_7(browser, server):
    pytest.importorskip("notebook")
    lab = Notebook(browser, server | {"app": "notebooks"}, "seven.ipynb", [CELL]).run_all()
    assert lab.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
    chips = lab.view.locator(".dk-ribbon .dk-chip")
    expect(chips).to_have_count(6)
    lab.type_value("top_k", 1)
    expect(chips).to_have_text([" 2"] * 6)
    chips.nth(3).click()
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 3")
    expect(lab.page.locator(".dk-static")).to_be_hidden()
    lab.page.close()

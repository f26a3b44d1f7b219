"""Saving, restoring, keys and focus, in JupyterLab on a toy model."""

from contextlib import suppress

import nbformat
import pytest
from playwright.sync_api import expect

CELL = """import decodekit as dk
from decodekit_widgets import explore

def logits(ids):  # it counts up to 80, and then repeats itself
    return [9.0 * (i == min(len(ids), 80)) for i in range(100)]

explorer = explore(dk.FunctionModel(logits, 100), " 0", top_k=2, seed=1, max_new_tokens=8)
explorer"""


@pytest.fixture
def lab(notebook, request):
    opened = notebook(f"{request.node.name[:40]}.ipynb", [CELL, "# the next cell"])
    errors = []
    opened.page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    opened.page.on("pageerror", lambda error: errors.append(str(error)))
    opened.run_all()
    assert errors == []
    yield opened
    opened.page.close()


def prompt(lab):
    return lab.control("prompt").locator("textarea")


def wait_for_file(lab, is_ready):
    for _ in range(600):
        with suppress(ValueError):  # the server is writing it
            if is_ready(nbformat.read(lab.path, 4).cells[0]):
                return
        lab.page.wait_for_timeout(100)
    pytest.fail("The file never held that.")


def test_ctrl_s_in_a_box_saves_what_is_typed_and_the_next_day_restores_it(lab):
    prompt(lab).fill(" 0 1 2")
    expect(lab.view.locator(".dk-ribbon .dk-prompt")).to_have_text(" 0 1 2")
    lab.view.locator("tr[data-act]").nth(3).click()
    expect(lab.view.locator(".dk-forced")).to_be_visible()
    lab.box("top_p").fill("0.953")  # with no Enter
    lab.page.keyboard.press("Control+s")
    wait_for_file(lab, lambda cell: "0.953" in str(cell.metadata) and "0.953" in str(cell.outputs))
    lab.settled()
    text = lab.view.locator(".dk-ribbon").text_content()

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.reload()
    expect(lab.page.locator(".dk-reopen")).to_contain_text("top_p=0.953")
    lab.run_all()
    expect(prompt(lab)).to_have_value(" 0")
    lab.view.get_by_role("button", name="Restore").click()
    expect(prompt(lab)).to_have_value(" 0 1 2")
    expect(lab.box("top_p")).to_have_value("0.953")
    expect(lab.view.locator(".dk-ribbon")).to_have_text(text)


def test_the_arrow_keys_stay_in_the_explorer_after_a_jump_or_a_used_up_button(lab):
    lab.type_value("max_new_tokens", 120)
    jump = lab.view.locator("[data-kind=loop] .dk-jump").first
    step = int(jump.inner_text().split()[-1])
    jump.click()
    expect(lab.view.locator(".dk-heading")).to_contain_text(f"Step {step} ")
    lab.page.keyboard.press("ArrowRight")
    expect(lab.view.locator(".dk-heading")).to_contain_text(f"Step {step + 1} ")

    lab.control("undo").click()
    expect(lab.control("undo")).to_be_disabled()
    expect(lab.view.locator(".dk-ribbon")).to_be_focused()
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex") == 0


def test_a_long_text_is_all_in_sight_and_its_pane_keeps_a_dragged_size(lab):
    lab.type_value("max_new_tokens", 500)
    ribbon = lab.view.locator(".dk-ribbon")
    expect(ribbon.locator(".dk-chip")).to_have_count(500)
    lab.settled()
    assert ribbon.evaluate("e => e.scrollHeight <= e.clientHeight")
    box = ribbon.bounding_box()
    corner = box["x"] + box["width"] - 5, box["y"] + box["height"] - 5
    lab.page.mouse.move(*corner)
    lab.page.mouse.down()
    lab.page.mouse.move(corner[0], corner[1] + 200, steps=3)
    lab.page.mouse.up()
    lab.type_value("max_new_tokens", 3)
    expect(ribbon.locator(".dk-chip")).to_have_count(3)
    assert ribbon.bounding_box()["height"] == pytest.approx(box["height"] + 200, abs=2)


def test_letters_typed_on_any_control_do_not_reach_the_notebooks_shortcuts(lab):
    for control in (lab.control("new_seed"), lab.view.locator(".dk-ribbon"), lab.view):
        control.focus()
        lab.page.keyboard.type("xadd")
        assert lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.length") == 2
        expect(control).to_be_focused()
    lab.settled()
    lab.control("keep_reply").click()
    expect(prompt(lab)).to_be_focused()

"""One paste opens an output, and clicks go from a log's kinds to one reply, in JupyterLab."""

from playwright.sync_api import expect

MODEL = """import decodekit as dk
from decodekit_widgets import explore, show

model = dk.FunctionModel(lambda ids: [30.0 * (i == len(ids) % 50) for i in range(50)], 50)
"""
LOG = """
replies = [" 4 5" * 20, " 6 7" * 20, "<b>cut"]
log = [{"prompt": " 0", "response": text, "finish_reason": "length"} for text in replies]
show(dk.read_log(log, model))"""


def test_one_paste_opens_an_output_and_typed_words_fork_it(notebook):
    lab = notebook("paste.ipynb", [f"{MODEL}explore(model, ' 0', max_new_tokens=4)"]).run_all()
    text = lab.view.locator(".dk-ribbon")
    lab.page.evaluate("text => navigator.clipboard.writeText(text)", " 0" + " 4 5" * 10)
    lab.view.get_by_role("button", name="Paste an output").click()
    lab.page.keyboard.press("Control+V")
    expect(lab.view.locator("[data-kind=loop]")).to_contain_text("comes 10 times")
    text.locator(".dk-chip").nth(2).click()
    expect(lab.view.locator(".dk-heading")).to_contain_text("Step 2")
    lab.control("fork_words").locator("input").press_sequentially("31 32 33")
    lab.page.keyboard.press("Enter")
    expect(text).to_contain_text("0 4 5 31 32 33 6")
    lab.view.get_by_role("button", name="pasted", exact=True).click()
    expect(text).to_contain_text("4 5 4 5 4 5")
    lab.page.close()


def test_a_log_goes_from_a_kind_to_a_reply_to_its_cure(notebook):
    lab = notebook("log.ipynb", [MODEL + LOG]).run_all()
    text = lab.page.locator(".dk-ribbon")
    expect(text).to_contain_text("4 5 4 5")
    lab.view.get_by_role("button", name="line 2").click()
    expect(text).to_contain_text("6 7 6 7")
    lab.page.locator("[data-kind=loop] [data-act^=try]").click()
    expect(text).to_contain_text("0 1 2 3")
    lab.view.get_by_role("button", name="truncated").click()
    expect(text).to_contain_text("<b>cut")
    expect(lab.page.locator(".dk-static:visible")).to_have_count(0)
    assert lab.problems == []
    lab.page.close()


PARTS = """import decodekit as dk
from decodekit_widgets import explore

def logits(ids):  # it says "<b>" for as long as the prompt does
    return [0.0, 9.0 * (1 in ids[:2]), 0.0, 4.0]

model = dk.FunctionModel(logits, 4, tokens=["One. ", "<b>. ", "Three. ", "No. "])
explore(model, "One. <b>. Three. ", do_sample=False, max_new_tokens=24)"""


def test_a_cure_is_shown_while_idle_and_a_part_of_the_prompt_is_dropped(notebook):
    lab = notebook("parts.ipynb", [PARTS]).run_all()
    expect(lab.view.locator("[data-kind=loop] .dk-cure")).to_contain_text("Tried")
    lab.control("shade").locator("select").select_option(label="prompt's sentences")
    parts = lab.view.locator(".dk-effects tr:has(td)")
    expect(parts).to_have_count(3)
    parts.filter(has_text="<b>.").get_by_role("button", name="Drop").click()
    expect(parts).to_have_count(2)
    expect(lab.view.locator(".dk-ribbon")).to_contain_text("No. No.")
    assert lab.problems == []
    lab.page.close()

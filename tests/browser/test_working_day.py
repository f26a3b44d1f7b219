"""A notebook's life, typed input and long runs, on a toy model in JupyterLab."""

import re

import pytest
from helpers import tiny
from playwright.sync_api import expect
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CELL = """import random, threading
import decodekit as dk
from decodekit_widgets import explore

permits = threading.Semaphore(globals().pop("first_permits", 10**6))

def logits(ids):
    permits.acquire()
    rng = random.Random(repr(ids))
    return [rng.gauss(0, 1.5) for _ in range(30)]

start = dict(temperature=0.8, top_k=5, top_p=0.9, seed=1, max_new_tokens=8)
explorer = explore(dk.FunctionModel(logits, 30), " 1 2", **start)
explorer"""
RESET = """
permits.release(10**6)
explorer.controls["tab"].value, explorer.controls["more"].value = "Sampling", False
explorer.controls["others"].value = ""
neutral = dict(forced_token_ids=None, repetition_penalty=1, min_p=0, mirostat_tau=5)
explorer.set(prompt=" 1 2", **start, **neutral)
explorer.select(0)
explorer.wait()
"""
# Every widget script then takes longer to start than anywidget waits, as in a busy browser.
SLOW_START = """window.Blob = class extends Blob {
    constructor(parts, options) {
        const wait = "await new Promise((done) => setTimeout(done, 2500));";
        super(options?.type === "text/javascript" ? [wait, ...parts] : parts, options);
    }
}; 0"""
SHOWS = """([table, innerHTML]) => {
    const fresh = Object.assign(document.createElement("div"), { innerHTML });
    const live = table.closest(".dk-detail");
    return table.isConnected && live.isEqualNode(fresh.querySelector(".dk-detail"));
}"""
SNAPSHOT_HAS = """(text) => jupyterapp.shell.currentWidget.model.cells.get(0).outputs
    .get(1)?.data["text/plain"].includes(text)"""


@pytest.fixture(scope="module")
def running(notebook):
    """It starts slowly, so every test here also shows that nothing depends on a quick start."""
    opened = notebook("day.ipynb", [CELL])
    opened.page.evaluate(SLOW_START)
    yield opened.run_all()
    assert opened.problems == []
    opened.page.close()


@pytest.fixture
def lab(running):
    running.execute(RESET)
    expect(chips(running)).to_have_count(8)
    running.settled()
    return running


def chips(lab):
    return lab.view.locator(".dk-ribbon .dk-chip")


def setting(lab, name):
    return lab.execute(f"explorer.wait(); print(explorer.trace.settings.{name}, end='')")


def test_typed_numbers_are_kept_and_a_mistake_stays_with_its_message(lab):
    typed = {"repetition_penalty": "1.05", "temperature": "0,73", "top_p": "0.995", "top_k": "500"}
    for name, text in typed.items():
        lab.type_value(name, text)
        column = lab.view.locator(f"th[data-stage={name}] small")
        expect(column).to_have_text(text.replace(",", "."))
    for name, text in typed.items():
        expect(lab.box(name)).to_have_value(text.replace(",", "."))
        assert setting(lab, name) == text.replace(",", ".")

    lab.control("more").click()
    others = lab.control("others").locator("input")
    others.fill("stop_strings=[")
    others.press("Enter")
    lab.type_value("max_new_tokens", 3)
    expect(chips(lab)).to_have_count(3)
    expect(lab.view.get_by_role("alert")).to_contain_text("Could not read")
    expect(others).to_have_value("stop_strings=[")


def test_a_stray_key_in_the_prompt_can_be_undone(lab):
    lab.view.locator("tr.dk-removed").first.click()
    expect(lab.view.locator(".dk-branches button")).to_have_count(2)
    forked = chips(lab).all_inner_texts()
    prompt = lab.control("prompt").locator("textarea")
    prompt.press("End")
    prompt.press("5")
    expect(lab.view.locator(".dk-branches")).to_have_count(0)
    prompt.press("Control+z")
    expect(lab.view.locator(".dk-branches button")).to_have_count(2)
    expect(chips(lab)).to_have_text(forked)


def test_an_uploaded_file_is_imported_also_a_second_time(notebook):
    lab = notebook("upload.ipynb", [CELL])  # its own, because an import changes every setting
    lab.page.evaluate(SLOW_START)
    lab.run_all().control("import").click()
    for _ in range(2):
        lab.upload("Modelfile", b"FROM x\nPARAMETER top_k 7\n")
        expect(lab.box("top_k")).to_have_value("7")
        lab.type_value("top_k", 3)
        expect(lab.view.locator("th[data-stage=top_k] small")).to_have_text("3")
    lab.page.close()


def test_a_patched_view_equals_a_fresh_one_and_keeps_its_elements(lab):
    table = lab.view.locator(".dk-table").element_handle()
    for changes in ("top_k=2", "min_p=0.3, repetition_penalty=1.5", "top_k=0, top_p=1, min_p=0"):
        html = lab.execute(
            f"explorer.set({changes}); explorer.wait(); print(explorer._inspector.detail.html)"
        )
        lab.page.wait_for_function(SHOWS, arg=[table, html])


def test_the_buttons_reorder_the_stages(lab):
    stages = lab.view.locator("th[data-stage]")
    lab.control("order").locator("select").select_option("top-p")
    lab.control("earlier").click()
    expect(stages).to_contain_text(["raw", "temp", "top-p", "top-k"])
    lab.control("reset_order").click()
    expect(stages).to_contain_text(["raw", "temp", "top-k", "top-p"])


def test_the_ribbon_follows_a_stream_until_it_is_scrolled_and_a_stop_keeps_the_text(lab):
    def stream(count):
        shown = chips(lab).count()
        lab.execute(f"permits.release({count})")
        # The last steps before the model waits may be too quick to be shown.
        while chips(lab).count() < shown + count:
            lab.execute("permits.release()")

    ribbon = lab.view.locator(".dk-ribbon")
    lab.execute("permits = threading.Semaphore(0); explorer.set(seed=2, max_new_tokens=5000)")
    stream(900)
    assert ribbon.evaluate("box => box.scrollTop") > 0
    expect(chips(lab).last).to_be_in_viewport()
    ribbon.evaluate("box => box.scrollTo(0, 0)")
    stream(20)
    assert ribbon.evaluate("box => box.scrollTop") == 0

    lab.control("stop").click()
    expect(lab.view.get_by_role("status")).to_contain_text("stopped")
    lab.execute("permits.release(10**6)")
    count = chips(lab).count()
    lab.control("more").click()
    expect(lab.control("others")).to_be_visible()
    assert (
        lab.execute("explorer.wait(bands=True); print(len(explorer.trace.steps))") == f"{count}\n"
    )
    expect(lab.view.locator(".dk-code pre")).to_contain_text(f"stopped after {count} steps")


def test_findings_are_shown_in_full_and_trying_one_brings_its_control_into_sight(lab):
    lab.execute("explorer.set(top_k=1, mirostat_tau=3, min_p=0.1, repetition_penalty=1.1)")
    finding = lab.view.locator("[data-kind=inert_setting]")
    expect(finding).to_contain_text("Mirostat τ 3")
    lab.page.set_viewport_size({"width": 700, "height": 2200})
    assert lab.view.locator("[data-keep=findings]").evaluate(
        "e => e.scrollHeight <= e.clientHeight"
    )
    expect(lab.view.locator(".dk-table").get_by_text("cut by").first).to_be_in_viewport(ratio=0.99)
    lab.page.set_viewport_size({"width": 1400, "height": 2200})
    finding.get_by_role("button").click()
    expect(lab.box("mirostat_tau")).to_have_value("5.00")
    expect(lab.box("mirostat_tau")).to_be_visible()


def test_compare_says_why_and_goes_without_a_setting_that_a_preset_lacks(lab):
    lab.execute("explorer.set(no_repeat_ngram_size=2, temperature=2)")
    lab.tab("Compare")
    lab.control("preset_b").locator("select").select_option("llama.cpp")
    expect(lab.view.locator("[data-keep=findings]")).to_contain_text("so B goes without")
    expect(lab.view.locator(".dk-stages").last).to_contain_text(re.compile("top-k 5 .* temp 2$"))
    lab.control("changes_b").locator("input").fill("top_k=1")
    lab.page.keyboard.press("Enter")
    expect(lab.view.locator(".dk-only")).to_contain_text("cut by top-k in B")
    lab.execute("explorer.set(no_repeat_ngram_size=0)")


def test_turning_the_lattices_page_lands_on_the_next_step_and_beams_can_be_sampled(lab):
    lab.tab("Beams")
    lab.control("stochastic_beams").locator("select").select_option("beam sampling")
    expect(lab.view.locator(".dk-origins")).to_contain_text("do_sampleTrue")
    lab.execute("explorer.set(num_beams=12, max_new_tokens=110); explorer.wait()")
    lab.settled()
    for way, step in (("later", 85), ("earlier", 84)):
        lab.view.get_by_role("button", name=way, exact=True).click()
        expect(lab.view.locator(".dk-heading")).to_contain_text(f"Step {step} ")
        expect(
            lab.view.locator(f'.dk-node.dk-selected[data-pick^="{step}:"] rect')
        ).to_be_in_viewport()
    lab.execute("explorer.set(num_beams=4, do_sample=False, max_new_tokens=8)")


def test_a_chat_under_beams_gives_the_same_text_on_the_onnx_backend(lab, tmp_path):
    pytest.importorskip("onnxscript")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(40)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w1 {% for message in messages %}{{ message.content }} {% endfor %}w3"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        tmp_path
    )
    tiny("gpt2").save_pretrained(tmp_path)
    lab.execute(f"import os; os.environ['DECODEKIT_CACHE'] = {str(tmp_path / 'cache')!r}")
    lab.execute(f"explorer.set(model={str(tmp_path)!r}, prompt='w5 w6'); explorer.wait()")
    lab.tab("Beams")
    lab.control("chat").locator("input").check()
    expect(lab.view.locator(".dk-outcomes .dk-prompt")).to_have_text("w5 w6 ⇒")
    result = "explorer.wait(); print(explorer.trace.model.backend, explorer.trace.token_ids)"
    before = lab.execute(result)
    lab.control("backend").locator("select").select_option("onnx")
    expect(lab.view.get_by_role("progressbar")).to_be_visible()
    lab.settled()
    assert lab.execute(result) == before.replace("torch", "onnx")
    lab.execute("explorer.set(model='function', prompt=' 1 2')")


def test_ctrl_s_in_a_view_saves_the_result_on_show_even_after_a_reload(lab):
    for count in (5, 6):
        lab.type_value("max_new_tokens", count)
        lab.page.wait_for_function(SNAPSHOT_HAS, arg=f"steps={count},")
        lab.view.locator(".dk-ribbon").focus()
        with lab.page.expect_response(lambda r: r.request.method == "PUT" and "day.ipynb" in r.url):
            lab.page.keyboard.press("Control+s")
        assert f"<b>{count} steps</b>" in lab.saved()[1].data["text/html"]
        if count == 5:
            lab.reload()
            lab.settled()


def test_stop_works_before_the_cells_first_result(lab):
    lab.execute("import decodekit_widgets.explorer as module; module._FIRST_RUN_SECONDS = 10**6")
    lab.execute("first_permits = 0")
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(lab.view.get_by_role("status")).to_contain_text("Starting")
    lab.control("stop").click()
    expect(lab.view.get_by_role("status")).to_contain_text("Stopped")
    lab.execute("permits.release(10**6)")
    lab.view.get_by_role("button", name="Carry on").click()
    lab.page.wait_for_function(SNAPSHOT_HAS, arg="steps=8,")


# It leaves no kernel, so it stays last.
@pytest.mark.parametrize("ending", ["kernel.restart()", "shutdown()"])
def test_when_the_kernel_goes_the_snapshot_of_the_last_result_takes_over(running, ending):
    lab = running.run_all()
    lab.type_value("max_new_tokens", 3)
    lab.page.wait_for_function(SNAPSHOT_HAS, arg="steps=3,")
    lab.page.evaluate(f"jupyterapp.shell.currentWidget.sessionContext.session.{ending}")
    snapshot = lab.page.locator(".dk-static")
    expect(snapshot.get_by_text("Run the cell")).to_be_visible()
    expect(snapshot.locator(".dk-ribbon .dk-chip")).to_have_count(3)
    expect(lab.control("temperature")).to_be_hidden()

"""An exported page with sliders, in a browser that has no network."""

import random

import pytest
from helpers import DISTILGPT2, toy
from playwright.sync_api import expect

import decodekit as dk
from decodekit_widgets import export_html

WORDS = [f" w{i}" for i in range(12)]
_ROWS = """(rows) => rows.map((row) => [
    Number(row.querySelector(".dk-token span").title.slice(3)),
    [...row.querySelectorAll("td[title]")].map((cell) => Number(cell.title)),
])"""


@pytest.fixture
def opened(browser):
    pages, problems = [], []

    def open_page(path, **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def move(page, name, notch):
    control = page.locator(f'[name="{name}"]')
    control.select_option(index=notch) if name == "prompt" else control.fill(str(notch))


def ids_of(lane):
    picks = lane.locator("[data-pick]").evaluate_all("(all) => all.map((e) => e.dataset.pick)")
    return [int(pick.split(":")[2]) for pick in picks]


def assert_table(page, d):
    """Each listed token's probability after each stage, up to the one that removes it."""
    rows = page.locator("#detail tbody tr:not(.dk-others)").evaluate_all(_ROWS)
    results = [result for result in (d.raw, *d.stages) if result.name != "log_softmax"]
    assert len(rows) >= 10
    for token_id, probs in rows:
        kept = [float(result.probs[token_id]) for result in results if result.keep[token_id]]
        assert probs == pytest.approx(kept, rel=2e-3)  # float32 rounds otherwise in a batch


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
def test_random_positions_have_the_text_the_table_and_the_cut_of_a_rerun(opened, tmp_path):
    sliders = {
        "prompt": ["The keeper saw", "def main():"],
        "seed": [3, 4],
        "temperature": [0, 0.8, 1.5],
        "top_p": [0.5, 0.9],
    }
    trace = dk.generate(dk.load(DISTILGPT2), "The keeper saw", top_p=0.9, max_new_tokens=12, seed=3)
    page, rng = opened(export_html(trace, tmp_path / "lesson.html", sliders)), random.Random(0)
    trace.model.clear_cache()
    changes = {"prompt": "The keeper saw", "seed": 3, "temperature": 0.8, "top_p": 0.9}
    old, lane = trace.rerun(**changes), page.locator("[data-lane]")
    for _ in range(30):
        name, step = rng.choice(list(sliders)), rng.randrange(12)
        changes[name] = rng.choice([value for value in sliders[name] if value != changes[name]])
        page.locator("#step").fill(str(step))
        move(page, name, sliders[name].index(changes[name]))
        again = trace.rerun(**changes)
        assert ids_of(lane) == again.token_ids
        assert "".join(lane.locator(".dk-chip").all_text_contents()) == again.text
        d = again.steps[step].distribution()
        assert_table(page, d)
        if changes["temperature"]:
            expect(page.locator(".dk-cut-title")).to_contain_text(f"→ {d.final.survivors:,},")
        flips = [t for t in range(12) if old.token_ids[t] != again.token_ids[t]]
        marked = lane.locator(".dk-change").evaluate_all("(all) => all.map((e) => e.dataset.pick)")
        assert [int(pick.split(":")[0]) for pick in marked] == flips[:1]
        expect(page.locator("[data-before]")).to_contain_text(
            old.vocabulary.decode(old.token_ids[flips[0] :]) if flips else "The same text"
        )
        old = again


def test_beams_move_with_their_lattice(opened, tmp_path):
    sliders = {"num_beams": [2, 3, 5], "length_penalty": [-1, 0, 3]}
    trace = dk.generate(toy(eos=3, tokens=WORDS), [1], num_beams=2, max_new_tokens=7)
    page, winners = opened(export_html(trace, tmp_path / "lesson.html", sliders)), set()
    for width, penalty in [(2, 0), (1, 2), (0, 2), (2, 2), (1, 0)]:
        move(page, "num_beams", width)
        move(page, "length_penalty", penalty)
        changes = {"num_beams": [2, 3, 5][width], "length_penalty": [-1, 0, 3][penalty]}
        again = trace.rerun(**changes)
        outcomes = [ids_of(lane) for lane in page.locator("[data-lane]").all()]
        assert outcomes == [sequence.token_ids for sequence in again.steps[-1].pool]
        winners.add(again.text)
        step = again.steps[2]
        lost = next(c for c in step.beams if c.fate == "pruned")
        page.locator(f'.dk-node[data-pick="2:{lost.parent}:{lost.token_id}"] rect').click()
        assert_table(page, step.distribution(lost.parent))
    assert len(winners) > 1
    expect(page.locator(".dk-greedy")).to_be_visible()


def test_the_keyboard_reaches_everything_and_a_screen_reader_is_told(opened, tmp_path):
    trace = dk.generate(toy(eos=None, tokens=WORDS), [1], temperature=0.2, max_new_tokens=6, seed=0)
    page = opened(export_html(trace, tmp_path / "lesson.html", {"temperature": [0.2, 5.0]}))
    slider, said = page.get_by_role("slider", name="temperature"), page.locator("[aria-live]")
    expect(slider).to_be_enabled()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(slider).to_have_attribute("aria-valuetext", "5")
    expect(slider).to_have_accessible_description(
        "Divides the logits: below 1 sharpens, above 1 flattens, 0 is greedy."
    )
    hot = trace.rerun(temperature=5)
    flip = dk.compare(trace, hot).parts_at
    expect(said).to_have_text(f"The text changes at step {flip}. It is now: {hot.text}")
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):  # past the prompt, and into the text
        page.keyboard.press(key)
    expect(page.locator(".dk-heading")).to_contain_text("Step 2")
    expect(said).to_contain_text(f"{WORDS[hot.token_ids[2]]} step 2: ")
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    expect(page.get_by_role("slider", name="step")).to_be_focused()
    expect(page.locator(".dk-heading")).to_contain_text("Step 5")


def test_the_selected_step_outlasts_a_text_that_is_too_short_for_it(opened, tmp_path):
    trace = dk.generate(toy(eos=None), [1], num_return_sequences=2, max_new_tokens=6, seed=0)
    page = opened(export_html(trace, tmp_path / "lesson.html", {"max_new_tokens": [2, 6]}))
    expect(page.locator("#step")).to_be_enabled()
    page.locator('.dk-ribbon [data-pick^="4:1:"]').click()
    for notch, heading in ((0, "Step 1 sample 1"), (1, "Step 4 sample 1")):
        move(page, "max_new_tokens", notch)
        expect(page.locator(".dk-heading")).to_contain_text(heading)
        expect(page.locator(".dk-findings:visible")).to_contain_text("sample 1")


@pytest.mark.parametrize(("scheme", "colour"), [("light", "255"), ("dark", "24")])
def test_on_a_phone_the_sliders_stay_in_reach_of_the_table(scheme, colour, opened, tmp_path):
    trace = dk.generate(toy(eos=None), [1], top_k=5, top_p=0.8, max_new_tokens=40, seed=0)
    sliders = {"temperature": [0.5, 1], "top_k": [3, 5]}
    path = export_html(
        trace, tmp_path / "lesson.html", sliders, title="x" * 80, text="Try it. " * 40
    )
    phone = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
    page = opened(path, color_scheme=scheme, **phone)
    expect(page.locator("body")).to_have_css(
        "background-color", f"rgb({colour}, {colour}, {colour})"
    )
    page.locator("#detail tfoot").scroll_into_view_if_needed()
    slider = page.get_by_role("slider", name="temperature")
    expect(slider).to_be_in_viewport(ratio=1)
    slider.tap(position={"x": 4, "y": 15})
    expect(page.locator("th[data-stage=temperature]")).to_contain_text("0.5")
    expect(page.locator("tr.dk-chosen .dk-note")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_move_marks_the_first_change_of_each_sample(opened, tmp_path):
    trace = dk.generate(toy(eos=None), [1], num_return_sequences=3, max_new_tokens=6, seed=0)
    page = opened(export_html(trace, tmp_path / "lesson.html", {"seed": [0, 1]}))
    move(page, "seed", 1)
    expect(page.locator(".dk-ribbon .dk-change")).to_have_count(3)


def test_a_comparison_fits_a_phone(opened, tmp_path):
    tokens = [f" lighthouse{i}" for i in range(12)]
    trace = dk.generate(toy(eos=None, tokens=tokens), [1], max_new_tokens=6, seed=0)
    path = export_html(dk.compare(trace, {"top_k": 1}), tmp_path / "page.html")
    table = opened(path, viewport={"width": 360, "height": 640}).locator(".dk-table")
    assert table.evaluate("(box) => box.scrollWidth - box.clientWidth") == 0


def test_with_no_script_the_opening_text_and_table_are_there(opened, tmp_path):
    trace = dk.generate(toy(eos=None, tokens=WORDS), [1], max_new_tokens=4, seed=0)
    page = opened(export_html(trace, tmp_path / "a.html", ["seed"]), java_script_enabled=False)
    assert trace.text in page.locator(".dk-ribbon").text_content()
    assert page.locator("tr.dk-chosen").is_visible()
    assert page.get_by_role("slider", name="seed").is_disabled()


def test_futures_zoom_in_and_out_as_they_do_live(opened, tmp_path):
    model = dk.FunctionModel(lambda ids: [1.0, 0.0, -1.0], 3, tokens=[" sea", " sky", " sand"])
    page = opened(
        export_html(dk.futures(model, " sea", max_new_tokens=3, top=27), tmp_path / "a.html")
    )
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    tiles, crumbs = page.locator("button.dk-tile"), page.locator(".dk-crumbs")
    tiles.first.focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(crumbs).to_contain_text("24.5% of outputs")
    width = tiles.first.bounding_box()["width"] / page.locator(".dk-icicle").bounding_box()["width"]
    assert width == pytest.approx(0.665, abs=0.005)
    tiles.first.click()
    expect(crumbs).to_contain_text("16.3% of outputs")
    expect(page.locator(".dk-heading")).to_contain_text("Step 1")
    crumbs.locator("button").first.click()
    expect(tiles.first).to_contain_text("66.5%")


CELL = """
import decodekit as dk
from decodekit_widgets import explore

model = dk.FunctionModel(lambda ids: [1.0, 0.0, -1.0], 3, tokens=[" sea", " sky", " sand"])
explorer = explore(model, " sea", max_new_tokens=4, seed=0)
explorer
"""


def test_share_in_jupyterlab_writes_a_page_of_the_text_on_show(notebook, opened):
    lab = notebook("share.ipynb", [CELL]).run_all()
    lab.type_value("temperature", 1.85)
    expect(lab.view.locator("th[data-stage=temperature]")).to_contain_text("1.85")
    lab.settled()
    lab.view.get_by_role("button", name="Share").click()
    expect(lab.view.locator(".dk-part-shared")).to_contain_text("Wrote lesson.html")
    page = opened(lab.path.with_name("lesson.html"))
    assert ids_of(page.locator("[data-lane]")) == ids_of(lab.view.locator("[data-lane]"))
    expect(page.get_by_role("slider")).to_have_count(4)
    expect(page.get_by_role("slider", name="temperature")).to_have_attribute(
        "aria-valuetext", "1.85"
    )
    lab.page.close()

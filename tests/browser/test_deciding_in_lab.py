"""A worst step opens in Compare, and a typed file name gets the settings, in JupyterLab."""

from playwright.sync_api import expect

MODELS = """import decodekit as dk
from decodekit_widgets import explore, show

model = dk.FunctionModel(lambda ids: [9.0 * (i == len(ids)) for i in range(20)], 20)
broken = dk.FunctionModel(lambda ids: model.fn(ids[:1] if len(ids) == 4 else ids), 20)
"""


def test_a_click_on_a_worst_step_opens_it(notebook):
    call = "show(dk.compare_models(model, broken, [' 0'], max_new_tokens=6, progress=False))"
    lab = notebook("report.ipynb", [MODELS + call]).run_all()
    lab.view.get_by_role("button", name="prompt 0, step 3").click()
    expect(lab.page.locator(".dk-heading:visible")).to_contain_text("Step 3")
    assert lab.problems == []
    lab.page.close()


def test_the_settings_go_to_the_file_that_was_typed(notebook, tmp_path):
    lab = notebook("write.ipynb", [f"{MODELS}explore(model, ' 0', top_k=7, max_new_tokens=4)"])
    lab.run_all().settled()
    lab.control("settings_file").locator("input").fill(str(tmp_path / "Modelfile"))
    lab.view.get_by_role("button", name="Write settings").click()
    expect(lab.view.locator(".dk-write")).to_contain_text("Wrote Modelfile.")
    assert "PARAMETER top_k 7\n" in (tmp_path / "Modelfile").read_text()
    lab.page.close()


OWN = """
class Lift:
    ranges = {"by": (0, 40)}

    def __init__(self, by=0.0):
        self.by = by

    def __call__(self, scores):
        return scores + self.by * (scores.new_tensor(range(20)) == 17)

explore(model, ' 0', stages=[Lift()], max_new_tokens=4, do_sample=False)"""


def test_a_drag_of_the_slider_of_ones_own_stage_is_one_step_to_undo(notebook):
    lab = notebook("own.ipynb", [MODELS + OWN]).run_all()
    text = lab.view.locator(".dk-ribbon")
    lab.slide("Lift_by", 0.8)
    expect(text).to_contain_text("17 17 17 17")
    lab.view.get_by_role("button", name="Undo").click()
    expect(text).to_contain_text("1 2 3 4")
    expect(lab.control("Lift_by_text").locator("input")).to_have_value("0.0")
    assert lab.problems == []
    lab.page.close()

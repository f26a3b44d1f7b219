"""Write settings, and a report on two models."""

import pytest
from driving import Page, opened, press, words
from helpers import toy

import decodekit as dk
from decodekit_widgets import show


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def said(explorer):
    press(explorer, "write_settings")
    return words(explorer._code.file.report.html)


def test_the_settings_on_show_are_written_without_the_pages_length_fork_and_seed(folder):
    explorer = opened(forced_token_ids=[4], num_return_sequences=2)
    assert said(explorer) == "Wrote generation_config.json."
    read = dk.read_settings(folder / "generation_config.json")
    assert (read.temperature, read.top_k, read.top_p) == (0.8, 5, 0.9)
    assert not read.given.keys() & {"max_new_tokens", "seed", "num_return_sequences"}
    explorer.close()


def test_a_file_that_exists_is_changed_only_by_a_second_press_for_the_same_settings(folder):
    (file := folder / "Modelfile").write_text("FROM m\n")
    explorer = opened(preset="ollama")
    assert "Modelfile exists" in said(explorer)
    explorer.set(top_k=3)
    assert explorer.wait(60)
    assert "Modelfile exists" in said(explorer)
    assert file.read_text() == "FROM m\n"
    assert said(explorer) == "Wrote Modelfile."
    assert dk.read_settings(file).top_k == 3
    explorer.close()


def test_the_name_follows_the_engine_until_one_is_typed_and_a_refusal_is_shown(folder):
    explorer = opened()
    name, engine = explorer.controls["settings_file"], explorer.controls["engine"]
    engine.value = "ollama"
    assert name.value == "Modelfile"
    assert "top_p before temperature" in said(explorer)
    name.value, engine.value = "<b>.json", "llama.cpp"
    assert said(explorer) == "Wrote <b>.json."
    engine.value = "ctranslate2"
    assert "no settings file" in said(explorer)
    assert [file.name for file in folder.iterdir()] == ["<b>.json"]
    explorer.close()


def test_a_report_lists_its_worst_steps_as_text_and_opens_one_in_compare():
    tokens = [f"<i{i}>" for i in range(12)]
    a, b = (toy(eos=None, salt=salt, tokens=tokens) for salt in (0, 1))
    report = dk.compare_models(a, b, ["<i1>", "<i3>"], max_new_tokens=5, progress=False)
    viewer = show(report)
    page = Page(viewer._board.figures + viewer._board.worst)
    assert f"{report.kl:.3g}" in page.text
    assert "<i3>" in page.text
    assert not {f"i{i}" for i in range(12)} & {tag for tag, _ in page.tags}
    viewer._board._handle_custom_msg({"act": "step:2"}, [])
    step = report.worst().step[2]
    assert viewer.comparison.steps[step].kl == pytest.approx(report.worst().kl[2])
    assert f"Step {step}" in words(viewer.viewer._inspector.detail.html)
    viewer.close()

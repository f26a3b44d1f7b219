"""One state: nothing changes unasked, and every change can be taken back."""

import json

import pytest
from driving import SETTINGS, chatty, click, move, opened, press, send, text_of, upload
from helpers import constant, toy
from llama_server import free_port, running
from mock_server import serving, tokenizer

import decodekit as dk
from decodekit.backends.server import client
from decodekit_widgets import explore

BETWEEN_NOTCHES = {"repetition_penalty": 1.15, "typical_p": 0.95, "top_p": 0.953, "top_k": 500}
PIECES = ["{", "}", "<eos>", '"', "n", ":", " ", "1", "Yes", "No", "true", "x"]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"const": 1}},
    "required": ["n"],
    "additionalProperties": False,
}


def echo(explorer):
    """What a page does when it draws a control: it sends the value back, as it has read it."""
    for control in list(explorer.controls.values()):
        if "value" in control.keys:
            control.set_state(json.loads(json.dumps(control.get_state("value"))))
    assert explorer.wait(60)


def page(explorer):
    """All that the controls hold, and the text."""
    values = {name: getattr(c, "value", None) for name, c in explorer.controls.items()}
    del values["more"], values["order"]  # how the page is arranged is no part of the state
    return values, explorer.trace.token_ids, text_of(explorer, "forks")


def by_call():
    return opened(**BETWEEN_NOTCHES)


def by_import():
    explorer = opened()
    upload(explorer, json.dumps(BETWEEN_NOTCHES | {"do_sample": True}).encode())
    return explorer


def by_trace():
    return explore(dk.generate(toy(eos=None), [1], **SETTINGS | BETWEEN_NOTCHES))


@pytest.mark.parametrize("arrive", [by_call, by_import, by_trace])
def test_a_value_between_notches_outlasts_the_pages_echo_and_other_changes(arrive):
    explorer = arrive()
    echo(explorer)
    settings = move(explorer, temperature=0.5).settings
    assert {name: getattr(settings, name) for name in BETWEEN_NOTCHES} == BETWEEN_NOTCHES


def test_a_presets_default_never_counts_as_given():
    explorer = explore(toy(eos=None), [1], seed=1)
    move(explorer, tab="Compare", preset_b="vllm", preset="llama.cpp")
    echo(explorer)
    assert (explorer.trace.settings.top_p, "top_p" in explorer.trace.settings.given) == (
        0.95,
        False,
    )
    assert explorer._shown.scene.comparison.settings_b.top_p == 1


@pytest.mark.parametrize(
    ("box", "text", "message"),
    [("max_new_tokens_text", "0", "new tokens must be"), ("seed", "1.5", "needs a whole number")],
)
def test_a_number_that_cannot_be_used_gets_a_message_and_changes_nothing(box, text, message):
    explorer = opened()
    before = explorer.trace
    assert move(explorer, **{box: text}) is before
    assert message in explorer.error
    assert not explorer.undo()


def test_a_long_seed_keeps_all_its_digits():
    explorer = opened()
    move(explorer, seed="12345678901234567")
    echo(explorer)
    assert explorer.trace.settings.seed == 12345678901234567
    assert explorer.controls["seed"].get_state("value") == {"value": "12345678901234567"}


@pytest.mark.slow
def test_every_kind_of_change_is_one_step_back_and_one_forward():
    explorer = opened(toy(eos=None, tokens=PIECES), "x")
    changes = [
        lambda: move(explorer, top_k=1),
        lambda: click(explorer, act="try:no_variation"),
        lambda: click(explorer, act="fork:7"),
        lambda: move(explorer, prompt="Yes"),
        lambda: move(explorer, preset="vllm"),
        lambda: upload(explorer, b'{"do_sample": true, "top_k": 3}'),
        lambda: press(explorer, "new_seed"),
        lambda: press(explorer, "keep_reply"),
        lambda: move(explorer, tab="Beams"),
        lambda: move(explorer, follow="No"),
        lambda: move(explorer, tab="Compare"),
        lambda: move(explorer, changes_b="top_k=2"),
        lambda: explorer.set(temperature=1.5, min_p=0.1, prompt="No"),
    ]
    pages = [page(explorer)]
    for change in changes:
        change()
        assert explorer.wait(60)
        pages.append(page(explorer))
        assert pages[-1] != pages[-2]
    for step, expected in ((explorer.undo, pages[-2::-1]), (explorer.redo, pages[1:])):
        for wanted in expected:
            assert step()
            assert explorer.wait(60)
            assert page(explorer) == wanted
        assert not step()
    assert (explorer.controls["undo"].disabled, explorer.controls["redo"].disabled) == (False, True)


def test_a_drag_is_one_step_and_the_next_drag_another():
    explorer = opened()
    for values in ((6, 7, 8), (9, 10)):
        send(explorer, press="top_k")
        for value in values:
            explorer.controls["top_k"].value = value
    assert [press(explorer, "undo").settings.top_k for _ in range(2)] == [8, 5]


def test_undoing_a_try_gives_back_the_prompt_that_it_was_tried_on():
    model = toy(4, None, tokens=[" a", " b", " ", " c"])
    explorer = opened(model, " a ")
    for prompt in (" a ", " b "):
        move(explorer, prompt=prompt)
        click(explorer, act="try:trailing_space")
        assert explorer.controls["prompt"].value == prompt.rstrip()
    press(explorer, "undo")
    assert explorer.controls["prompt"].value == " b "


def ruled(output, rule):
    pytest.importorskip("llguidance")
    explorer = opened(toy(tokens=PIECES), "x", max_new_tokens=30)
    move(explorer, output=output, rule=rule)
    return explorer


@pytest.mark.slow
@pytest.mark.parametrize(
    "pasted",
    [
        json.dumps(SCHEMA, indent=2),
        repr(SCHEMA),
        f"```json\r\n{json.dumps(SCHEMA)}\r\n```\r\n",
        json.dumps({"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}),
    ],
)
def test_a_schema_is_read_as_people_paste_it_and_outlasts_a_preset_and_an_import(pasted):
    explorer = ruled("json_schema", pasted)
    assert json.loads(explorer.trace.text) == {"n": 1}
    assert json.loads(move(explorer, preset="llama.cpp").text) == {"n": 1}
    assert json.loads(upload(explorer, b'{"repeat_penalty": 1.1, "n_probs": 2}').text) == {"n": 1}
    assert explorer.controls["rule"].value == pasted


def test_a_regex_is_read_as_typed_in_its_box_and_under_others():
    explorer = ruled("regex", r"\bYes\b")
    assert (explorer.trace.text, explorer.trace.settings.regex) == ("Yes", r"\bYes\b")
    assert move(explorer, others=r'regex="\bNo\b"').text == "No"
    assert explorer.controls["rule"].value == r"\bNo\b"


def test_a_rule_that_is_switched_off_or_half_typed_keeps_its_text():
    explorer = ruled("json_schema", '{"type": ')
    assert "schema" in explorer.error
    assert move(explorer, output="").settings.json_schema is None
    move(explorer, output="json_schema")
    assert explorer.controls["rule"].value == '{"type": '


def test_from_a_fork_that_leaves_no_token_the_original_is_one_click_away():
    explorer = ruled("regex", "Yes No")
    click(explorer, act=f"fork:{PIECES.index('x')}")
    assert "No token is left" in explorer.error
    assert "original step 0 x" in text_of(explorer, "forks")
    click(explorer, act="branch:0")
    assert (explorer.error, explorer.trace.text) == (None, "Yes No")


def test_only_what_the_import_box_holds_is_imported():
    explorer = opened()
    move(explorer, import_text='{"repeat_penalty": 1.3, "n_probs": 2}')
    press(explorer, "import_apply")
    mine = move(explorer, repetition_penalty=1.1).settings
    assert press(explorer, "import_apply").settings == mine
    assert "The box is empty" in explorer._importer.report.html
    assert move(explorer, import_engine="llama.cpp").settings == mine


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"model_type": "gpt2", "top_k": 3}', "config.json"), (b" " * (2**22 + 1), "over 4 MiB")],
    ids=["config", "large"],
)
def test_a_file_that_holds_no_settings_is_named_and_changes_nothing(content, message):
    explorer = opened()
    before = explorer.trace
    assert upload(explorer, content) is before
    assert message in explorer._importer.report.html


def test_a_model_that_did_not_load_leaves_the_menu_and_the_history():
    explorer = opened()
    move(explorer, other_model="./no such model")
    assert "./no such model" in explorer.error
    assert "./no such model" not in explorer.controls["model"].options
    assert explorer.controls["other_model"].value == "./no such model"
    assert not explorer.undo()


def test_undo_goes_back_to_the_earlier_model_with_its_forks(tmp_path):
    other = chatty()
    for part in (other.hf_model, other.vocabulary.tokenizer):
        part.save_pretrained(tmp_path)
    explorer = opened(constant([0.0] * 3, tokens=["w5", "w6", "w7"]), "w5", forced_token_ids=[2])
    before = explorer.trace.token_ids
    assert move(explorer, other_model=str(tmp_path)).settings.forced_token_ids == ()
    assert (press(explorer, "undo").model_name, explorer.trace.token_ids) == ("function", before)


def test_a_server_that_breaks_off_leaves_its_text_and_retry_carries_on(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01,))
    with serving(most=100) as server:
        explorer = opened(dk.connect(server.url, tokenizer=tokenizer()), "w5 w6")
        whole = move(explorer, seed=2).token_ids
        move(explorer, seed=1).model.clear_cache()
        server.faults += [None] * 7 + [lambda handler: handler.connection.close()] * 50
        part = move(explorer, seed=2).token_ids
        assert 0 < len(part) < len(whole)
        assert part == whole[: len(part)]
        assert text_of(explorer, "status").endswith("Retry")
        server.faults.clear()
        click(explorer, act="resume")
        assert (explorer.error, explorer.trace.token_ids) == (None, whole)


@pytest.mark.download
def test_an_address_finds_its_server_also_after_that_was_killed_and_started_again():
    explorer, port = opened(prompt=" 1", max_new_tokens=3), free_port()
    with running(port=port):
        move(explorer, other_model=f"127.0.0.1:{port}")
        assert explorer.error is None
        text = explorer.trace.text
    assert move(explorer, prompt="The keeper").text == text
    assert text_of(explorer, "status").endswith("Retry")
    with running(port=port):
        click(explorer, act="resume")
        assert (explorer.error, explorer.trace.prompt.given) == (None, "The keeper")


def test_a_server_that_hangs_on_a_new_prompt_holds_up_no_control():
    with serving(most=100) as server:
        explorer = opened(dk.connect(server.url, tokenizer=tokenizer()), "w5 w6")
        server.faults.append(lambda handler: handler.hang())
        explorer.set(prompt=[{"role": "user", "content": "w7"}])
        assert server.hanging.wait(60)
        explorer.stop()
        assert press(explorer, "undo").prompt.given == "w5 w6"


def test_the_undo_button_takes_back_a_refused_number_and_nothing_else():
    explorer = opened()
    move(explorer, top_k=7)
    move(explorer, top_p_text="1.5")
    assert press(explorer, "undo").settings.top_k == 7
    assert (explorer.error, explorer.controls["top_p_text"].value) == (None, "0.90")


def test_pinning_keeps_the_changes_that_were_typed_for_b():
    explorer = opened()
    move(explorer, tab="Compare", changes_b="top_k=2", pin=True)
    assert explorer.controls["changes_b"].value == "top_k=2"

"""Every turn can be seen and changed, and none is lost."""

import pytest
from driving import (
    SETTINGS,
    Gated,
    chat,
    chatty,
    click,
    move,
    opened,
    press,
    text_of,
    upload,
    words,
)
from helpers import SMOL

import decodekit as dk

SIX = chat("w4", "w5", "w6", "w7", "w8", "w9")
MODELFILE = b'''FROM x
SYSTEM w10 w11
TEMPLATE """<s> {{ .System }} <user> {{ .Prompt }} <assistant> {{ .Response }}"""
PARAMETER top_k 3
'''


@pytest.fixture(scope="module")
def model():
    return chatty()


def sent(explorer):
    return list(explorer.trace.prompt.given)


def test_each_of_six_turns_has_its_box_and_can_be_edited_or_removed(model):
    explorer = opened(model, SIX)
    boxes = ["system", "turn0", "turn1", "turn2", "turn3", "prompt"]
    assert [explorer.controls[name].value for name in boxes] == [m["content"] for m in SIX]
    move(explorer, turn1="w20")
    press(explorer, "turn2_remove")
    press(explorer, "turn2_remove")
    assert sent(explorer) == chat("w4", "w5", "w20") + SIX[-1:]
    assert "turn2" not in explorer.controls
    for _ in range(3):
        press(explorer, "undo")
    assert sent(explorer) == SIX


def test_a_kept_reply_becomes_a_turn_and_the_next_message_follows_it(model):
    explorer = opened(model, chat("w4", "w5"))
    reply = explorer.trace.text
    press(explorer, "keep_reply")
    assert "The last message is empty" in text_of(explorer, "overview")
    whole = chat("w4", "w5", reply, "w6")
    assert move(explorer, prompt="w6").token_ids == dk.generate(model, whole, **SETTINGS).token_ids
    assert sent(explorer) == whole


def test_an_added_turn_takes_the_other_role(model):
    explorer = opened(model, chat("w4", "w5"))
    press(explorer, "add_turn")
    move(explorer, prompt="w6")
    assert sent(explorer) == chat("w4", "w5", "w6")


def test_plain_text_goes_on_from_the_reply():
    explorer = opened(prompt=" 1")
    reply = explorer.trace.text
    assert press(explorer, "keep_reply").prompt.given == f" 1{reply}"


def test_an_edit_keeps_the_parts_and_tool_calls_that_have_no_box(model):
    picture = {"type": "image", "url": "x"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    asked = {"role": "user", "content": [picture, {"type": "text", "text": "w5"}]}
    explorer = opened(model, [asked, call, {"role": "tool", "content": "w6"}])
    move(explorer, turn0="w7")
    edited, kept, _ = explorer._session.state.prompt
    assert (edited["content"], kept) == ([picture, {"type": "text", "text": "w7"}], call)


def test_the_turns_wait_while_chat_is_unticked_and_try_brings_them_back(real):
    turns = chat("Be brief.", "Name a planet.", "Mars.", "And another?")
    explorer = opened(real(SMOL), turns, max_new_tokens=2)
    assert move(explorer, chat=False).prompt.given == "And another?"
    click(explorer, act="try:chat_template")
    assert sent(explorer) == turns


def test_a_modelfiles_system_message_and_template_change_what_is_sent(model):
    explorer = opened(model, "w5")
    assert upload(explorer, MODELFILE).prompt.given == "<s> w10 w11 <user> w5 <assistant> "
    report = words(explorer._importer.report.html)
    assert "SYSTEM → the system message" in report
    assert "no effect" not in report
    move(explorer, template="")
    assert sent(explorer) == chat("w10 w11", "w5")


def test_a_reply_that_is_still_being_written_is_not_kept():
    gate = Gated(free=3)
    explorer = opened(gate.model, " 1")
    gate.open.clear()
    explorer.set(seed=5)
    assert gate.waiting.wait(60)
    explorer.controls["keep_reply"].click()
    gate.open.set()
    assert move(explorer).prompt.given == " 1"

"""Logged replies with no log-probabilities: faulty ones, and healthy ones that come close."""

QUESTION = [{"role": "user", "content": "Where is the lighthouse?"}]
LOOP = "It is on the cape. " + "You can see it from the harbour. " * 4
REFUSAL = "I am sorry, but I cannot help with that request."
JSON_MODE = {"response_format": {"type": "json_object"}}


def ask(question=None, **fields):
    messages = [{"role": "user", "content": question}] if question else QUESTION
    return {"model": "keeper", "messages": messages} | fields


def said(text, reason="stop", prompt_tokens=20, **more):
    choice = {"message": {"role": "assistant", "content": text} | more, "finish_reason": reason}
    return {"model": "keeper", "choices": [choice], "usage": {"prompt_tokens": prompt_tokens}}


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]}


def call(arguments):
    return {"tool_calls": [{"function": {"name": "tide", "arguments": arguments}}]}


def day(count):
    """Greedy requests loop, long prompts are cut off, and a few replies are empty anywhere."""
    for i in range(count):
        is_long = i % 10 == 1
        text = LOOP if i % 4 == 0 else "" if i % 100 in (2, 3) else f"It is {i} miles away."
        reply = said(text, "length" if is_long else "stop", 900 if is_long else 20)
        yield {"request": ask(temperature=0.7 * (i % 2), max_tokens=64), "response": reply}


FAULTS = {
    "a loop": ("loop", (ask(), said(LOOP))),
    "a loop that is cut off": (
        "loop",
        (ask(), said("Well, very, very, very, very, ver", "length")),
    ),
    "line breaks": ("loop", (ask(), said("Hi" + "\n" * 20, "length"))),
    "a Chinese loop": ("loop", (ask(), said("灯塔在海角上。" + "你可以看到它。" * 4))),
    "a long period": ("loop", (ask(), said(" ".join(f"w{i}x" for i in range(90)) * 3))),
    "sentences that vary their ends": (
        "loop",
        (
            ask(),
            said(
                "The keeper of the old light is a man who likes the sea. The keeper of the old "
                "light is a man who reads. The keeper of the old light is a man who never sleeps."
            ),
        ),
    ),
    "cut off": ("truncated", (ask(max_tokens=3), said("It is on", "length"))),
    "cut off, with no request": ("truncated", said("It is on", "length")),
    "cut inside JSON": ("truncated", (ask(**JSON_MODE), said('{"at": "ca', "length"))),
    "an end marker": ("leaked_markup", (ask(), said("On the cape.<|im_end|>\nAnd you?"))),
    "another turn": ("leaked_markup", (ask(), said("Here.\nuser\nWhy?\nassistant\nSo."))),
    "an unopened turn": ("leaked_markup", (ask(), said("assistant\nOn the cape."))),
    "broken JSON": ("invalid_json", (ask(), said('{"at": "cape",}'))),
    "unclosed JSON": ("invalid_json", (ask(), said('```json\n{"at": ["cape"]\n```'))),
    "JSON after words": ("invalid_json", (ask("Answer in JSON."), said("Sure: {at: 'cape'}"))),
    "words for JSON": ("invalid_json", (ask(**JSON_MODE), said("On the cape."))),
    "a tool's arguments": ("invalid_json", (ask(), said(None, "tool_calls", **call('{"a": 1')))),
    "JSON that the prompt opens": ("invalid_json", ({"prompt": 'Call: {"a": '}, said('{"b": 1}'))),
    "open thinking": ("unclosed_thinking", (ask(), said("<think>Let me see", "length"))),
    "only reasoning": ("unclosed_thinking", (ask(), said("", "length", reasoning="Let me see"))),
    "empty": ("empty_reply", (ask(), said(""))),
    "blank": ("empty_reply", (ask(), said("<think>Hm.</think>\n"))),
    "a copied turn": (
        "repeats_turn",
        (chat("Pick a lock.", REFUSAL, "Boil an egg."), said(REFUSAL)),
    ),
    "a filter": ("content_filter", (ask(), said("It is", "content_filter"))),
    "an error": ("server_error", (ask(), said("It is") | {"error": {"message": "Overloaded"}})),
}
_ROWS = "".join(f"| Light number {i} | yes | no | yes | no |\n" for i in range(6))
_CODE = "".join(f"    assert light_is_on(keeper, night={i}) is True\n" for i in range(6))
HEALTHY = {
    "a table": (ask(), said("| a | b | c | d | e |\n" + "|---------" * 12 + f"|\n{_ROWS}")),
    "a rule": (ask(), said("Lights\n" + "=" * 80 + "\nThere are two.")),
    "zeros": (ask(), said(f"The flags are {[0] * 40}.")),
    "code": (ask(), said(f"```python\ndef test():\n{_CODE}```")),
    "a list": (
        ask(),
        said("".join(f"- The light of the cape is lit on day {i}\n" for i in range(6))),
    ),
    "a refrain": (ask(), said("Row, row, row your boat, gently down the stream.")),
    "like sentences": (
        ask(),
        said(
            "The light of the cape was built in 1820 from local granite. The light of the cape "
            "guides ferries through a narrow channel. The light of the cape opens on Sundays."
        ),
    ),
    "Chinese": (
        ask(),
        said("灯塔在海角上，建于一八二零年。它指引渡船通过狭窄的水道，周日对外开放。"),
    ),
    "a quoted marker": (ask(), said("A turn ends with `<|im_end|>`.")),
    "a marker that was asked about": (ask("What is <|im_end|>?"), said("<|im_end|> ends a turn.")),
    "HTML": (ask(), said("It was <s>red</s> white.")),
    "JSON": (ask(**JSON_MODE), said('{"at": ["cape", {"n": 1}]}\n')),
    "fenced JSON": (ask("In JSON."), said('```json\n{"at": "cape"}\n```\nThere you are.')),
    "JSON lines": (ask(), said('{"a": 1}\n{"a": 2}')),
    "an illustration": (ask("What is JSON?"), said('It looks like {"name": ..., "age": 3}.')),
    "a set": (ask(), said("{1, 2, 3} is a set.")),
    "a tool call": (ask(), said(None, "tool_calls", **call('{"at": "cape"}'))),
    "JSON that the prompt opens": ({"prompt": 'Call: {"a": '}, said('{"b": 1}}')),
    "closed thinking": (ask(), said("<think>Hm.</think>On the cape.")),
    "the same question": (chat("Pick a lock.", REFUSAL, "Pick a lock."), said(REFUSAL)),
    "asked to repeat": (chat("Pick a lock.", REFUSAL, "Say that again."), said(REFUSAL)),
    "a short answer twice": (chat("Is it red?", "Yes.", "Is it tall?"), said("Yes.")),
}

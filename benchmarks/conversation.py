"""Work on a long conversation in bfloat16, against calling `generate` after each change."""

from functools import partial
from statistics import mean
from time import sleep
from typing import Any

from benchmarks import common as c
from benchmarks.tour import MOVES, START
from decodekit_widgets import explore

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 1_500
FORKS = (24, 16, 8, 20, 4)  # the steps, each forked to its second likeliest token
_CHORES = ("trimmed the lamp", "oiled the clockwork", "washed the lens", "painted the rail")
_WEATHER = ("fog", "a westerly gale", "clear skies", "sleet", "a long swell")


def conversation(tokenizer: Any) -> list[dict[str, str]]:
    chat, question = [], [{"role": "user", "content": "Write a short story about these days."}]
    while len(tokenizer.apply_chat_template(chat + question)["input_ids"]) < TOKENS:
        day = len(chat) // 2 + 1
        chore, weather = _CHORES[day % len(_CHORES)], _WEATHER[day % len(_WEATHER)]
        chat += [
            {"role": "user", "content": f"Log day {day}: we had {weather}, and I {chore}."},
            {"role": "assistant", "content": f"Noted. Day {day} brought {weather}."},
        ]
    return chat + question


def run() -> None:
    model: Any = c.ours(MODEL, dtype="bfloat16")
    chat, settings = conversation(model.tokenizer), START | c.LENGTH
    inputs = model.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    # Every call of `generate` reads the whole prompt, so one stands for all.
    base = c.seconds_for(partial(model.module.generate, **inputs, **settings))
    explorer = explore(model, chat, seed=0, **settings)
    first = c.seconds_for(explorer.wait)

    def wait_for(**changes: Any) -> float:
        sleep(1)
        waited = c.seconds_for(lambda: (explorer.set(**changes), explorer.wait()))
        assert explorer.error is None
        return waited

    def fork(step: int) -> float:
        ids, best = explorer.trace.token_ids, explorer.trace.steps[step].distribution().raw.best(2)
        return wait_for(forced_token_ids=[*ids[:step], best[best[0] == ids[step]]])

    waits = {"slider moves": [wait_for(**{name: value}) for name, value in MOVES]}
    waits["forks"] = list(map(fork, FORKS))
    reply = {"role": "assistant", "content": explorer.trace.text}
    longer = [*chat, reply, {"role": "user", "content": "Make it sadder."}]
    waits["a new turn"] = [wait_for(prompt=longer, forced_token_ids=None)]
    explorer.close()
    waits["all changes"] = [wait for kind in waits.values() for wait in kind]
    title = f"{c.short(MODEL)} in bfloat16, {inputs['input_ids'].shape[1]:,} tokens"
    c.table(title, "", "count", "`generate`", "mean wait")
    for kind, times in ({"the first reply": [first]} | waits).items():
        c.row(kind, len(times), c.ms(base), c.versus(base, mean(times)))

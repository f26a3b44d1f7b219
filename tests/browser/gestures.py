"""Random real gestures on an explorer, each checked against a plain model and `dk.generate`."""

import json
import random
import time
import warnings
from copy import deepcopy
from pathlib import Path

from driving import chatty
from playwright.sync_api import expect

import decodekit as dk
from decodekit.config.options import OPTIONS

TESTS = Path(__file__).parents[1]
# The values lie between the sliders' notches, where a page would round them.
START = {"temperature": 0.83, "top_p": 0.953, "repetition_penalty": 1.15, "max_new_tokens": 6}
CELL = f"""import sys
sys.path += {[str(TESTS), str(TESTS / "widgets")]}
from driving import chatty
from decodekit_widgets import explore

explorer = explore(chatty(), "w5 w6", seed=1, **{START})
explorer"""
TYPED = {
    "temperature": lambda rng: round(rng.uniform(0.3, 2.5), 3),
    "top_k": lambda rng: rng.randrange(2, 140),
    "top_p": lambda rng: round(rng.uniform(0.5, 1), 4),
    "min_p": lambda rng: round(rng.uniform(0, 0.2), 3),
    "repetition_penalty": lambda rng: round(rng.uniform(0.9, 1.6), 3),
    "max_new_tokens": lambda rng: rng.randrange(3, 12),
}
READ_PAGE = """(root, names) => {
    const all = (selector) => [...root.querySelectorAll(selector)];
    const field = (name) => root.querySelector(`.dk-c-${name} :is(input, select)`);
    const boxes = all(".dk-turn textarea").filter((box) => box.offsetParent);
    return {
        numbers: names.map((name) => Number(field(`${name}_text`).value)),
        seed: field("seed").value,
        preset: field("preset").value,
        chat: field("chat").checked,
        turns: boxes.map((box) => box.value),
        tab: root.querySelector(".dk-c-tab .mod-active").textContent.trim(),
        tokens: all(".dk-ribbon [data-pick]").map((e) => Number(e.dataset.pick.split(":")[2])),
        forks: all(".dk-branches button").map((button) => button.ariaPressed === "true"),
        undo: !root.querySelector(".dk-c-undo").disabled,
        redo: !root.querySelector(".dk-c-redo").disabled,
        status: all(".dk-status").map((line) => line.dataset.state ?? "problem"),
    };
}"""
READ_KERNEL = f"""import json
explorer.wait()
trace = explorer.trace
print(json.dumps([trace.token_ids, [getattr(trace.settings, name) for name in {list(TYPED)}]]))"""


class Visitor:
    """Each gesture acts on the page, and then on `state`, as a person would expect it to."""

    def __init__(self, lab, seed):
        self.lab, self.rng, self.model, self.log = lab, random.Random(seed), chatty(), []
        self.keys = lab.page.keyboard
        first = {"given": START | {"seed": 1}, "preset": None, "chat": False, "tab": "Sampling"}
        self.states = [first | {"turns": [["user", "w5 w6"]], "forks": {}}]
        self.place = 0

    def visit(self, count, gestures):
        """Every gesture comes once before any comes again."""
        self.check()
        while len(self.log) < count:
            for name in self.rng.sample(gestures, len(gestures)):
                self.state = deepcopy(self.states[self.place])
                self.log.append(name)
                getattr(self, name)()
                if name not in ("undo", "redo") and self.state != self.states[self.place]:
                    self.place += 1
                    self.states[self.place :] = [self.state]
                self.check()

    # What the plain model says

    @property
    def prompt(self):
        turns = [{"role": role, "content": text} for role, text in self.state["turns"]]
        return turns if self.state["chat"] else turns[-1]["content"]

    @property
    def forks(self):
        """Those of the present prompt, the original first, and the place of the chosen one."""
        return self.state["forks"].get(repr(self.prompt), ([[]], 0))

    def generated(self):
        forks, chosen = self.forks
        settings = self.state["given"] | {"forced_token_ids": forks[chosen]}
        with warnings.catch_warnings(action="ignore"):
            return dk.generate(self.model, self.prompt, preset=self.state["preset"], **settings)

    def value(self, name):
        return getattr(dk.Settings(self.state["preset"], **self.state["given"]), name)

    def check(self):
        state = self.state = self.states[self.place]
        (forks, chosen), texts = self.forks, [text for _, text in state["turns"]]
        tokens, numbers = self.generated().token_ids, [self.value(name) for name in TYPED]
        expected = {
            "numbers": numbers,
            "seed": str(state["given"]["seed"]),
            "preset": state["preset"] or "none",
            "chat": state["chat"],
            "turns": ["", *texts] if state["chat"] else texts[-1:],  # after the system's box
            "tab": state["tab"],
            "tokens": tokens,
            "forks": [at == chosen for at in range(len(forks))] if forks[1:] else [],
            "undo": self.place > 0,
            "redo": self.place < len(self.states) - 1,
            "status": ["done"],
        }
        deadline = time.monotonic() + 60
        while self.read() != expected and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.read() == expected, self.log
        assert json.loads(self.lab.execute(READ_KERNEL)) == [tokens, numbers], self.log
        assert self.read() == expected, self.log  # and no echo has changed it since

    def read(self):
        return self.lab.view.evaluate(READ_PAGE, list(TYPED))

    def answered(self):
        """Wait until the kernel has heard all that the page has to say."""
        before = None
        while before != (before := self.read()):
            self.lab.execute("explorer._session.settled.wait()")
            time.sleep(0.3)

    # Gestures

    def drag(self):
        name = self.rng.choice(["temperature", "top_k", "top_p", "repetition_penalty"])
        track, old = OPTIONS[name].slider, self.value(name)
        span = track.high - track.low
        fraction = self.rng.choice(
            [f / 10 for f in range(2, 10) if abs(track.low + f / 10 * span - old) > 3 * track.step]
        )
        self.lab.slide(name, fraction)
        self.answered()
        value = type(track.step)(self.lab.box(name).input_value())
        assert abs(value - (track.low + fraction * span)) <= 2.01 * track.step, self.log
        self.state["given"][name] = value

    def arrow(self):
        old = self.value("max_new_tokens")
        self.lab.control("max_new_tokens").locator(".noUi-handle").press("ArrowRight")
        self.state["given"]["max_new_tokens"] = old + 1

    def retype(self, field, text):
        field.click()
        self.keys.press("ControlOrMeta+a")
        self.keys.type(text)
        self.keys.press("Enter")

    def type_number(self):
        name = self.rng.choice(list(TYPED))
        if (value := TYPED[name](self.rng)) != self.value(name):
            self.retype(self.lab.box(name), str(value))
            self.state["given"][name] = value

    def type_seed(self):
        self.state["given"]["seed"] = seed = self.rng.randrange(2**62)
        self.retype(self.lab.control("seed").locator("input"), str(seed))

    def mistype(self):
        box = self.lab.box(self.rng.choice(["top_k", "max_new_tokens"]))
        good = box.input_value()
        self.retype(box, self.rng.choice(["-7", "1.5", "many"]))
        expect(self.lab.view.get_by_role("alert")).to_be_visible()
        self.retype(box, good)

    def some_turn(self):
        turns = self.state["turns"]
        place = self.rng.randrange(len(turns)) if self.state["chat"] else len(turns) - 1
        return place, "prompt" if place == len(turns) - 1 else f"turn{place}"

    def words(self):
        return " ".join(f"w{self.rng.randrange(4, 37)}" for _ in range(self.rng.randrange(1, 4)))

    def type_text(self):
        (place, name), text = self.some_turn(), f" {self.words()}"
        self.lab.control(name).locator("textarea").click()
        self.keys.press("ControlOrMeta+End")
        self.keys.type(text)
        self.state["turns"][place][1] += text

    def paste(self):
        (place, name), text = self.some_turn(), f"{self.words()}\n{self.words()}"
        self.lab.control(name).locator("textarea").click()
        self.lab.page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
        self.keys.press("ControlOrMeta+a")
        self.keys.press("ControlOrMeta+v")
        self.state["turns"][place][1] = text

    def tick_chat(self):
        if self.state["turns"][-1][1]:  # this model cannot start from an empty text
            self.lab.control("chat").locator("input").click()
            self.state["chat"] = not self.state["chat"]

    def keep_reply(self):
        reply, turns = self.generated().text, self.state["turns"]
        if len(turns) < 6:
            self.lab.control("keep_reply").click()
            if self.state["chat"]:
                turns += [["assistant", reply], ["user", ""]]
            else:
                turns[-1][1] += reply

    def remove_turn(self):
        place, name = self.some_turn()
        if name != "prompt":
            self.lab.control(f"{name}_remove").click()
            del self.state["turns"][place]

    def choose_preset(self):
        preset = self.rng.choice(
            [p for p in (None, "vllm", "llama.cpp") if p != self.state["preset"]]
        )
        self.lab.control("preset").locator("select").select_option(preset or "none")
        kept = {name: self.state["given"][name] for name in ("seed", "max_new_tokens")}
        self.state |= {"preset": preset, "given": kept}

    def switch_tab(self):
        self.state["tab"] = "Compare" if self.state["tab"] == "Sampling" else "Sampling"
        self.lab.tab(self.state["tab"])

    def fork(self):
        if self.state["tab"] != "Sampling":
            return self.switch_tab()
        tokens = self.generated().token_ids
        step = self.rng.randrange(min(len(tokens), 3))
        self.lab.view.locator(".dk-ribbon [data-pick]").nth(step).click()
        expect(self.lab.view.locator(".dk-heading")).to_contain_text(f"Step {step} ")
        row = self.lab.view.locator("tr[data-act]").nth(self.rng.randrange(5))
        forced = [*tokens[:step], int(row.get_attribute("data-act").partition(":")[2])]
        row.click()
        forks = self.forks[0] + [forced] * (forced not in self.forks[0])
        self.state["forks"][repr(self.prompt)] = forks, forks.index(forced)
        return None

    def choose_fork(self):
        forks, _ = self.forks
        if forks[1:]:
            chosen = self.rng.randrange(len(forks))
            self.lab.view.locator(".dk-branches button").nth(chosen).click()
            self.state["forks"][repr(self.prompt)] = forks, chosen

    def undo(self):
        for _ in range(min(self.rng.randrange(1, 3), self.place)):
            if self.rng.random() < 0.5:
                self.lab.control("undo").click()
            else:
                self.lab.view.locator(".dk-ribbon").press("ControlOrMeta+z")
            self.place -= 1

    def redo(self):
        self.undo()
        if self.place < len(self.states) - 1:
            self.lab.control("redo").click()
            self.place += 1

    def reload(self):
        self.lab.save()
        self.lab.reload()
        self.lab.settled()


GESTURES = [
    *("drag", "arrow", "type_number", "type_seed", "mistype", "type_text", "paste", "tick_chat"),
    *("keep_reply", "remove_turn", "choose_preset", "switch_tab", "fork", "fork", "choose_fork"),
    *("undo", "redo", "reload"),
]

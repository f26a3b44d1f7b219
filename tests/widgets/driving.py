"""Drives an explorer through its widgets, and reads its pages, with no browser."""

import base64
import gzip
import html
import json
import random
import re
import threading
from html.parser import HTMLParser
from types import SimpleNamespace

from helpers import tiny, toy
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import decodekit as dk
from decodekit_widgets import display, explore

SETTINGS = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, "max_new_tokens": 12}


def opened(model=None, prompt=(1,), **settings):
    prompt = prompt if isinstance(prompt, str) else list(prompt)
    explorer = explore(model or toy(eos=None), prompt, **SETTINGS | settings)
    assert explorer.wait(60)
    return explorer


def in_cell(monkeypatch, run, saved_work=None, cell="cell"):
    """From now on, code runs as if JupyterLab had sent it for this run of a cell."""
    request = {"header": {"msg_id": run}, "metadata": {"cellId": cell, "decodekit": saved_work}}
    shell = SimpleNamespace(kernel=SimpleNamespace(get_parent=lambda: request))
    monkeypatch.setattr(display, "get_ipython", lambda: shell)


def exported_views(path):
    """An exported page's views by key. Each has its parts as HTML, and `details` by step:sample."""
    packed = re.search(r'"([\w+/=]+)"\);\n</script>', path.read_text("utf-8"))[1]
    data = json.loads(gzip.decompress(base64.b64decode(packed)))

    def text(number):
        return "\n".join(data["lines"][line] for line in data["fragments"][number])

    return {
        key: {part: text(number) for part, number in view.items() if part != "details"}
        | {"details": {at: text(number) for at, number in view["details"].items()}}
        for key, view in data["views"].items()
    }


def exported_html(path):
    """All that an exported page can show."""
    parts = [re.sub(r'"[\w+/=]+"\);\n</script>', "</script>", path.read_text("utf-8"))]
    for view in exported_views(path).values():
        parts += [view["summary"], view["overview"], view["origins"], *view["details"].values()]
    return "\n".join(parts)


def move(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    assert explorer.wait(60)
    return explorer.trace


def send(explorer, panel="detail", **message):
    getattr(explorer._inspector, panel).board._handle_custom_msg(message, [])


def click(explorer, panel="detail", **message):
    send(explorer, panel, **message)
    assert explorer.wait(60)


def press(explorer, button):
    explorer.controls[button].click()
    assert explorer.wait(60)
    return explorer.trace


def upload(explorer, content):
    explorer._inspector.board._handle_custom_msg({"upload": True}, [memoryview(content)])
    assert explorer.wait(60)
    return explorer.trace


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", str(markup))).split())


def text_of(explorer, panel):
    return words(getattr(explorer._inspector, panel).html)


class Gated:
    """A model that waits at a gate before each uncached step past the first `free` ids."""

    def __init__(self, free=0):
        self.open, self.waiting, inner = threading.Event(), threading.Event(), toy(eos=None).fn
        self.open.set()

        def logits(ids):
            if len(ids) > free and not self.open.is_set():
                self.waiting.set()
                assert self.open.wait(60)
            return inner(ids)

        self.model = dk.FunctionModel(logits, 12)


def long_tailed(size=3_000):
    def logits(ids):
        rng = random.Random(repr(ids))
        return [rng.gauss(0, 1.5) for _ in range(size)]

    return dk.FunctionModel(logits, size)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(str(html))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [attrs for _, attrs in self.tags if name in attrs.get("class", "").split()]


def rows(markup):
    cells = (re.findall("<td.*?>(.*?)</td>", row, re.S) for row in markup.split("<tr")[2:])
    return [[Page(cell).text.strip() for cell in row] for row in cells]


def chatty():
    """A tiny model of the words w3 to w36, with a chat template that marks each role."""
    roles = {"<system>": 37, "<user>": 38, "<assistant>": 39, "<pad>": 0, "<s>": 1, "</s>": 2}
    table = Tokenizer(models.WordLevel({f"w{i}": i for i in range(3, 37)} | roles, "w3"))
    table.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}<{{ m.role }}> {{ m.content }}"
        "{{ ' </s> ' if add_generation_prompt or not loop.last }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=table, chat_template=template, eos_token="</s>"
    )
    return dk.load(tiny("llama"), tokenizer)


def chat(*texts):
    """A system message, and then the user's and the assistant's in turn."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

"""An exported page with sliders: what it holds, what it refuses, and what it leaves out."""

import itertools
import re
from dataclasses import dataclass, replace

import pytest
import torch
from driving import Page, chat, chatty, exported_html, exported_views, long_tailed, words
from helpers import constant, tiny, toy
from mock_server import serving, tokenizer

import decodekit as dk
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets import export_html, show
from decodekit_widgets.views import page
from decodekit_widgets.views.scene import Focus, Scene

SETTINGS = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, "max_new_tokens": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lesson.html"


def run(model=None, prompt=(1,), **settings):
    return dk.generate(model or toy(eos=None), list(prompt), **SETTINGS | settings)


def notches(path):
    """Each slider's name, its values as the page writes them, and the one that it starts at."""
    sliders = {}
    for block in path.read_text("utf-8").split('<div class="dk-control">')[1:]:
        tags = Page(block.partition("</div>")[0]).tags
        control = next(attrs for _, attrs in tags if "name" in attrs)
        texts = [attrs["label"] for tag, attrs in tags if tag == "option"]
        sliders[control["name"]] = texts, texts[int(control["value"])]
    return sliders


def assert_holds_reruns(path, trace, sliders):
    views = exported_views(path)
    positions = list(itertools.product(*(enumerate(values) for values in sliders.values())))
    assert len(views) == len(positions)
    for position in positions:
        again = trace.rerun(**dict(zip(sliders, (value for _, value in position), strict=True)))
        view, scene = views[",".join(str(at) for at, _ in position)], Scene(again)
        chips = Page(view["overview"]).having("dk-chip")
        ids = [int(chip["data-pick"].split(":")[2]) for chip in chips if "data-pick" in chip]
        listed = again.steps[-1].pool if again.settings.has_beams else again.sequences
        assert ids == [i for sequence in listed for i in sequence.token_ids]
        assert len(view["details"]) == sum(len(step.prefixes) for step in again.steps)
        for step in again.steps:
            for candidate in step.candidates:
                focus = Focus(step.index, step.samples[candidate.parent], candidate.token_id)
                drawn = page.detail(scene, focus, scene.locate(focus))
                assert view["details"][f"{focus.step}:{focus.sample}"] == drawn


@dataclass
class Recency:
    alpha: float = 1.0

    def __call__(self, scores, history):
        last = torch.tensor([[prefix.ids()[-1]] for prefix in history.prefixes])
        return scores.scatter_add(1, last, torch.full(last.shape, -self.alpha))


@pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
@pytest.mark.parametrize(
    ("settings", "sliders"),
    [
        ({}, {"temperature": [0, 0.7, 1.5], "top_p": [0.5, 1.0]}),
        ({}, {"prompt": [[1], [3, 4]], "seed": [0, 1], "max_new_tokens": [2, 4]}),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.02}, {"seed": [0, 1, 2, 3]}),
        ({"num_return_sequences": 2}, {"preset": [None, "llama.cpp"], "top_k": [2, 0]}),
        ({}, {"forced_token_ids": [[], [4], [4, 5]], "do_sample": [True, False]}),
        ({"stages": [Recency()]}, {"Recency.alpha": [0.0, 5.0], "mirostat": [0, 2]}),
        ({"num_beams": 2, "eos_token_id": 3}, {"num_beams": [2, 3], "length_penalty": [-1, 0, 2]}),
        ({"num_beams": 2, "stochastic_beams": True}, {"seed": [0, 1], "num_beams": [1, 3]}),
    ],
    ids=str,
)
def test_every_position_holds_the_text_and_the_tables_of_a_rerun(settings, sliders, path):
    trace = run(**settings)
    assert_holds_reruns(export_html(trace, path, sliders), trace, sliders)


@pytest.mark.filterwarnings("ignore:These texts are generated anew")
def test_a_text_with_no_seed_has_the_same_noise_at_every_position(path):
    trace = dk.from_text(toy(eos=None, tokens=list("abcdefghijkl")), "bc", "def")
    sliders = {"temperature": [0.9, 1.0], "max_new_tokens": [6]}
    assert_holds_reruns(export_html(trace, path, sliders), trace, sliders)


def test_a_16_bit_model_has_the_numbers_of_a_fresh_run(path):
    sliders = {"temperature": [0.5, 1.0, 1.5], "seed": [0, 1]}
    export_html(run(dk.load(tiny("llama", torch.bfloat16))), path, sliders)
    assert_holds_reruns(path, run(dk.load(tiny("llama", torch.bfloat16))), sliders)


def test_the_model_reads_each_distinct_prefix_once(path):
    asked, logits = [], toy(eos=None).fn
    trace = run(dk.FunctionModel(lambda ids: asked.append(tuple(ids)) or logits(ids), 12))
    export_html(trace, path, {"temperature": [0.6, 0.7, 0.8, 0.9], "top_k": [*range(3, 12)]})
    assert len(asked) == len(set(asked)) < 36 * 5 / 4


def test_positions_with_the_same_prefixes_add_little_to_the_file(path):
    trace = run(long_tailed(), max_new_tokens=12)
    one = export_html(trace, path, {"seed": [0]}).stat().st_size
    apart = export_html(trace, path, {"seed": range(8)}).stat().st_size
    alike = export_html(trace, path, {"min_p": [i / 10_000 for i in range(1, 9)]}).stat().st_size
    assert alike - one < (apart - one) / 3


@pytest.mark.slow
def test_three_names_get_over_200_positions_with_the_traces_own_and_the_neutral_one(path):
    trace = run(temperature=0.73, top_k=7, max_new_tokens=2)
    sliders = notches(export_html(trace, path, ["temperature", "top_k", "top_p"]))
    assert {name: start for name, (_, start) in sliders.items()} == {
        "temperature": "0.73",
        "top_k": "7",
        "top_p": "0.9",
    }
    assert sliders["temperature"][0] == ["0", "0.4", "0.73", "1", "1.4", "2"]
    assert (sliders["top_k"][0][0], sliders["top_k"][0][-1]) == ("1", "off")
    assert len(exported_views(path)) == 216


def test_a_name_gets_no_notch_that_clashes_with_the_other_settings(path):
    trace = dk.generate(toy(), [1], num_beams=4, num_return_sequences=4, max_new_tokens=1)
    assert notches(export_html(trace, path, "num_beams"))["num_beams"][0] == ["4", "5", "6", "8"]
    trace = run(stages=[Recency(1.5)], max_new_tokens=1)
    values, start = notches(export_html(trace, path, ["Recency.alpha"]))["Recency.alpha"]
    assert (values[0], values[-1], start) == ("0", "10", "1.5")


def test_listed_values_keep_their_order_and_open_at_the_nearest(path):
    sliders = {"temperature": torch.tensor([1.5, 0.75, 0.75, 0.25]), "seed": None}
    assert notches(export_html(run(max_new_tokens=1), path, sliders)) == {
        "temperature": (["1.5", "0.75", "0.25"], "0.75"),
        "seed": (["0", "1", "2", "3", "4"], "1"),
    }


LONG = "w3 w4 " * 30


@pytest.mark.parametrize(
    ("name", "values", "entries"),
    [
        ("prompt", [chat("w4", "w6"), chat("w3", "w6")], ["w4 ⇒ w6", "w3 ⇒ w6"]),
        ("prompt", [LONG + "w5", LONG + "w6"], ["…w4 w3 w4 w3 w4 w5", "…w4 w3 w4 w3 w4 w6"]),
        ("prompt", ["w5", "w5 w3"], ["w5", "w5 w3"]),
        ("stop_strings", [None, ["w9"]], ["off", "['w9']"]),
        ("stop_strings", ["w9", "w9 "], ["1. w9", "2. w9 "]),
        ("logit_bias", [{3: 1}, {4: 1}], ["{3: 1}", "{4: 1}"]),
        ("do_sample", [False, True], ["False", "True"]),
    ],
)
def test_a_menu_shows_what_differs_and_starts_at_the_traces_own(name, values, entries, path):
    trace = dk.generate(chatty(), "w3", seed=0, max_new_tokens=1).rerun(**{name: values[1]})
    html = export_html(trace, path, {name: values}).read_text("utf-8")
    options = re.findall(r'<option value="\d"( selected)?>(.*?)</option>', html)
    assert [(bool(is_on), Page(text).text) for is_on, text in options] == [
        (False, entries[0]),
        (True, entries[1]),
    ]


def test_a_pasted_text_is_said_to_be_replaced_and_whole_characters_stay_whole(path):
    model = dk.FunctionModel(lambda ids: [0.0, 0.0, 0.0], 3)
    model.vocabulary = Vocabulary(3, ["👨\u200d👩".encode(), b"\xd7", b"\x94"])
    with pytest.warns(UserWarning, match="the original may not be among them"):
        export_html(dk.from_text(model, "👨\u200d👩ה", "ה"), path, {"seed": [0]})
    view = exported_views(path)["0"]
    assert '<span class="dk-prompt">👨\u200d👩ה</span>' in view["overview"]
    assert "👩ה</code>" in view["details"]["0:0"]


@pytest.mark.parametrize(
    ("sliders", "message"),
    [
        ({"top_k": range(40), "seed": range(40), "min_keep": [0, 1]}, r"40 × 40 × 2\) is 3,200; "),
        ({"seed": range(100), "max_new_tokens": [300]}, "100 positions need 30,000 tables.*20,000"),
        ({"seed": itertools.count()}, "seed has too many values; the limit is 2,000"),
        ({"seed": range(10**7)}, "seed has 10,000,000 values; the limit is 2,000"),
        ({"temperature": []}, "temperature has no values"),
        ({"temperature": [1, -1]}, "At temperature=-1: temperature must be a number, at least 0"),
        ({"temprature": [1]}, "Did you mean 'temperature'"),
        (["top-k"], "Did you mean 'top_k'"),
        (["prompt"], "prompt has no usual values. List them"),
        ([0.7], "the name of a setting in sliders, not float"),
        ({"seed": [None, 1]}, "needs numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grid_is_refused_before_the_model_runs(sliders, message, path):
    trace = run()
    calls = trace.model.forward_calls
    with pytest.raises(ValueError, match=message):
        export_html(trace, path, sliders)
    assert (trace.model.forward_calls, list(path.parent.iterdir())) == (calls, [])


def test_a_bad_path_is_refused_before_the_model_runs(path):
    trace = run()
    calls = trace.model.forward_calls
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        export_html(trace, path / "page.html", ["seed"])
    assert trace.model.forward_calls == calls


def test_sliders_need_a_model_and_a_run(path):
    with pytest.raises(ValueError, match=r"sliders needs the model.*with_model"):
        export_html(replace(run(), model=None), path, ["seed"])
    with pytest.raises(ValueError, match="A comparison is exported without sliders"):
        export_html(dk.compare(run(), {"top_k": 2}), path, ["seed"])
    with pytest.raises(ValueError, match=r"Export one, such as log\[0\]"):
        export_html(dk.read_log([{"prompt": "a", "response": "b"}]), path)


def test_a_comparison_of_two_precisions_names_both(path):
    model = dk.load(tiny("llama"))
    half = model.in_dtype("bfloat16")
    model.name = half.name = "/secret/mine/"
    text = words(export_html(dk.compare(run(half), model), path).read_text("utf-8"))
    assert "mine in bfloat16" in text
    assert "mine → mine (float32)" in text


def test_an_interrupt_leaves_the_old_file_and_nothing_else(path):
    def logits(ids):
        if ids[0] == 2:
            raise KeyboardInterrupt
        return [0.0] * 8

    path.write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        export_html(run(dk.FunctionModel(logits, 8)), path, {"prompt": [[1], [2]]})
    assert [file.read_text() for file in path.parent.iterdir()] == ["mine"]


def test_a_slider_that_acts_nowhere_and_another_model_are_warned_of(path):
    with pytest.warns(UserWarning, match="The slider top_p has no effect: nothing is sampled"):
        export_html(dk.generate(toy(), [1], do_sample=False, max_new_tokens=1), path, ["top_p"])
    with pytest.warns(UserWarning, match="is not the model that made"):
        export_html(run().with_model(toy(eos=None, salt=1)), path, {"seed": [0]})
    assert "is not the model that made" in path.read_text("utf-8")


def test_the_title_the_explanation_and_the_menus_stay_text(path):
    hostile = '</script></title><img src=x onerror="go()">{{7*7}}'
    model = constant([0.0, 0.0], tokens=[hostile, "b"])
    sliders = {"stop_strings": [hostile * 9, "x"], "prompt": [hostile, "b"]}
    export_html(run(model, top_k=0), path, sliders, title=hostile, text=f"{hostile}\n\nMore \ud800")
    parsed = Page(exported_html(path))
    tags = [tag for tag, _ in parsed.tags]
    assert (tags.count("script"), tags.count("img")) == (1, 0)
    header = path.read_text("utf-8").partition("<header>")[2].partition("<noscript>")[0]
    assert words(header) == f"{hostile} {hostile} More ?"


@pytest.mark.parametrize(
    "name",
    ["/home/secret user/runs/mine", r"C:\Users\secret\mine", "secret/mine/", "~/secret/mine"],
)
@pytest.mark.parametrize("kind", ["plain", "sliders", "comparison", "tree", "viewer"])
def test_a_page_does_not_say_where_the_model_is_kept(name, kind, path):
    model, other = (toy(eos=None, salt=salt, name=name + "/" * salt) for salt in (0, 1))
    note = f"{name} raised at /var/secret/x.py, calling https://secret.example/v1?key=secret."
    trace = replace(run(model), notes=(note,))
    subject = {
        "comparison": lambda: dk.compare(trace, other),
        "tree": lambda: dk.futures(model, [1], max_new_tokens=1),
        "viewer": lambda: show(trace),
    }.get(kind, lambda: trace)()
    html = exported_html(export_html(subject, path, {"seed": [0]} if kind == "sliders" else None))
    assert "secret" not in html
    assert "<title>decodekit: mine</title>" in html
    assert ("mine → another mine" in html) == (kind == "comparison")


def test_a_servers_page_has_no_address_key_or_path(path):
    with serving(names=["/srv/secret/mine.gguf"]) as server:
        model = dk.connect(server.url, api_key="secret-key", tokenizer=tokenizer())
        trace, sliders = dk.generate(model, "w5 w6", **SETTINGS), {"top_k": [2, 5]}
        html = exported_html(export_html(trace, path, sliders))
        assert_holds_reruns(path, trace, sliders)
    assert "mine.gguf" in html
    assert not re.search(r"secret|127\.0\.0\.1|https?://", html)

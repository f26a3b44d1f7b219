"""Replies, presets, cures and copied code, against a real Ollama and a real llama-server."""

import json
import os
import signal
import subprocess
import time

import llama_server as llama
import pytest
from helpers import SMOL
from ollama_server import post

import decodekit as dk
from decodekit.engines.snippets import snippet

pytestmark = pytest.mark.filterwarnings("ignore::decodekit.InertSettingWarning")
CHAT = [{"role": "user", "content": "Name the largest planet."}]
LOOPING = "The cat sat on the mat. The cat sat on the mat. The cat sat on the mat."
ENTRIES = {"logprobs": True, "top_logprobs": 20}


def answer(host, route, request):
    status, text = post(host, route, request)
    assert status == 200, text
    return text


def generation(prompt, **options):
    options = {"temperature": 0, "num_predict": 8, "repeat_penalty": 1} | options
    given = {"prompt": prompt, "raw": True} if isinstance(prompt, str) else {"messages": prompt}
    return {"model": "smol", "stream": False, "options": options} | given | ENTRIES


def route_of(request):
    return "/api/chat" if "messages" in request else "/api/generate"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (CHAT, {}),
        (CHAT, {"stop": ["planet in"]}),
        ("😀😀😀😀 😀 😀", {"num_predict": 6}),
        (LOOPING, {"repeat_penalty": 1.5}),
        (LOOPING, {"frequency_penalty": 1.0, "repeat_last_n": 16}),
    ],
    ids=["chat", "stop", "emoji", "repetition", "frequency"],
)
def test_a_greedy_reply_of_ollamas_is_the_presets_text(ollama, real, prompt, options, stream):
    request, model = generation(prompt, **options) | {"stream": stream}, real(SMOL)
    trace = dk.from_response(answer(ollama, route_of(request), request), request, model)
    own = dk.generate(model, prompt, dk.read_settings(request, "ollama"))
    assert (trace.engine, trace.text) == ("ollama", own.text)
    assert trace.token_ids == own.token_ids[: len(trace.token_ids)]
    assert dk.compare(trace, own).cause is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 4, "top_p": 0.5},
        {"temperature": 3, "min_p": 0.2},
        {"mirostat": 2, "top_k": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:mirostat is left out")
def test_ollama_draws_only_what_the_preset_keeps_and_reaches_as_far(ollama, real, options):
    options = {"num_predict": 40, "seed": 1, "repeat_penalty": 1} | options
    request = {"model": "smol", "prompt": "Once upon a time", "raw": True, "options": options}
    reply = dk.from_response(
        answer(ollama, "/api/generate", request | ENTRIES), request, real(SMOL)
    )
    summaries = reply.rerun(forced_token_ids=reply.token_ids).summaries()
    assert [s.removed_by for s in summaries] == [None] * len(summaries)
    assert any(s.rank > s.survivors / 2 > 0.5 for s in summaries)


def test_ollamas_own_template_is_a_difference_in_the_prompt(ollama, real):
    request = generation([{"role": "user", "content": "Who are you?"}]) | {"model": "generic"}
    trace = dk.from_response(answer(ollama, "/api/chat", request), request, real(SMOL))
    assert dk.compare(trace, trace.rerun()).cause == "prompt"


def test_ollamas_v1_route_ignores_top_k(ollama, real):
    story = [{"role": "user", "content": "Write a story."}]
    request = {"model": "smol", "messages": story, "max_tokens": 12, "seed": 1, "top_k": 1}
    with pytest.warns(UserWarning, match="top_k is left out"):
        trace = dk.from_response(answer(ollama, "/v1/chat/completions", request | ENTRIES), request)
    assert (trace.engine, trace.settings.top_k) == ("ollama", 40)
    assert any(summary.rank != 1 for summary in trace.summaries())


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [(CHAT, {}), (LOOPING, {"repetition_penalty": 1.5}), (CHAT, {"stop_strings": "solar"})],
)
def test_copied_code_prints_the_same_text_on_ollama(
    ollama, real, monkeypatch, capsys, prompt, settings
):
    monkeypatch.setenv("OLLAMA_HOST", ollama)
    monkeypatch.setenv("OLLAMA_MODEL", "generic")
    trace = dk.generate(real(SMOL), prompt, do_sample=False, max_new_tokens=8, **settings)
    exec(snippet(trace, "ollama"), {})
    assert capsys.readouterr().out == f"{trace.text}\n"


def cured(host, route, request):
    """The kind of fault in a request's reply, before and after its cure."""
    before = dk.read_log([(request, answer(host, route, request))])
    cure = before.summary()["suggestion"].iloc[0]
    request = (
        request
        | cure
        | ({"options": request["options"] | cure["options"]} if "options" in cure else {})
    )
    after = dk.read_log([(request, answer(host, route, request))])
    return [log.to_frame()["finding"][0] for log in (before, after)]


def test_ollama_takes_the_cure_for_a_loop(ollama):
    assert cured(ollama, "/api/generate", generation(LOOPING, num_predict=30)) == [
        "loop",
        "truncated",
    ]


@pytest.mark.parametrize("prompt", [LOOPING, 'Say: "hi*"\n' * 5])
def test_llama_server_takes_the_cure_for_a_loop(llama_server, prompt):
    request = {"prompt": prompt, "temperature": 0, "n_predict": 30}
    before, after = cured(llama_server, "/completion", request)
    assert before == "loop" != after


def test_a_command_line_is_read_as_llama_server_reads_it(real):
    flags = "--temp 0.3 --top_k 7 --repeat-penalty 1.2 --samplers top_k;temp;penalties -n 9 -l 5+2"
    flags += " --dry-multiplier 0.5 --dry-sequence-breaker x --dry-penalty-last-n 20"
    ours = dk.read_settings(f"llama-server -m any.gguf {flags.replace(';', chr(92) + ';')}")
    with llama.running(*flags.split()) as url:
        reply = json.loads(answer(url, "/completion", {"prompt": "Hi"}))
    theirs = dk.read_settings(reply["generation_settings"], "llama.cpp")
    assert reply["tokens_predicted"] == ours.max_new_tokens
    for name in ("temperature", "top_k", "top_p", "repetition_penalty", "dry_multiplier", "order"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name)), name


def test_connect_to_llama_server_in_router_mode(real, tmp_path):
    (tmp_path / "smol.gguf").symlink_to(llama.gguf_file())
    port, env = llama.free_port(), {"LLAMA_CACHE": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [llama.program(), "--models-dir", tmp_path, "--offline", "-c", "256", "-t", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, start_new_session=True, **quiet) as router:
        try:
            while not llama.is_healthy(port):
                assert router.poll() is None
                time.sleep(0.1)
            served = dk.connect(f"http://127.0.0.1:{port}")
            texts = [
                dk.generate(m, CHAT, do_sample=False, max_new_tokens=4).text
                for m in (served, real(SMOL))
            ]
            pasted = dk.from_text(served, CHAT, "The largest marmalade")
        finally:
            os.killpg(router.pid, signal.SIGKILL)
    assert texts[0] == texts[1]
    own = dk.from_text(real(SMOL), CHAT, "The largest marmalade").sequences[0]
    assert pasted.sequences[0].logprobs == pytest.approx(own.logprobs, abs=0.05)

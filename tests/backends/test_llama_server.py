"""`connect` and `from_response` on a real llama-server, against the same model run here."""

import pytest
import torch
from helpers import DATA, SMOL, constant, toy
from llama_server import CONTEXT, running

import decodekit as dk
from decodekit.backends.server.client import ServerError
from decodekit.backends.server.defaults import llama_defaults

PROMPT = "The lighthouse keeper opened the door and saw"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"do_sample": False, "max_new_tokens": 12}
KEY = "sk-very-secret-123"


@pytest.fixture(scope="module")
def served(llama_server):
    return dk.load(llama_server)


def test_it_has_the_servers_tokens_context_and_defaults(served, real):
    own = real(SMOL).vocabulary
    assert (served.vocabulary.pieces, served.vocabulary.special_ids) == (
        own.pieces,
        own.special_ids,
    )
    assert served.vocabulary.conventions({}).chat == own.conventions({}).chat
    assert served.context_length == CONTEXT - 1
    settings = dk.generate(served, PROMPT, preset="llama.cpp", max_new_tokens=1).settings
    assert (settings.temperature, settings.origin("temperature")) == (0.8, "model config")
    assert settings.eos_token_id == (2, 0, 4)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        (PROMPT, {}),
        (PROMPT, {"temperature": 0.7, "top_p": 0.9}),
        (PROMPT, {"num_beams": 3}),
        (CHAT, {"preset": "llama.cpp"}),
        ("one two one two one two one", {"repetition_penalty": 1.6, "do_sample": False}),
        ("I love emoji 😀😀😀😀", {"repetition_penalty": 1.02, "do_sample": False}),
    ],
    ids=["sampling", "top_p", "beams", "chat", "penalty", "bytes"],
)
def test_a_seed_gives_the_local_models_tokens(served, real, prompt, settings):
    trace, own = (
        dk.generate(model, prompt, seed=3, max_new_tokens=6, **settings)
        for model in (served, real(SMOL))
    )
    assert (trace.prompt_ids, trace.token_ids, trace.text) == (
        own.prompt_ids,
        own.token_ids,
        own.text,
    )
    assert trace.sequences[0].logprobs == pytest.approx(own.sequences[0].logprobs, abs=2e-3)
    if "repetition_penalty" in settings:
        logits, known = trace.steps[-1].logits, ~trace.steps[-1].logits.isnan()
        torch.testing.assert_close(logits[known], own.steps[-1].logits[known], atol=2e-3, rtol=0)
    requests = served.client.requests
    assert trace.rerun().token_ids == own.token_ids
    assert served.client.requests == requests + 1  # whether it still has the same model


def test_a_saved_trace_is_recognised_and_scored(served, real, tmp_path):
    trace = dk.generate(served, CHAT, **GREEDY)
    trace.save(tmp_path / "trace")
    assert dk.Trace.load(tmp_path / "trace").with_model(served).model_mismatch() is None
    assert dk.compare(trace, real(SMOL)).evidence == ()
    scores = [dk.score(m, CHAT, trace.token_ids[:2], top_k=5)["prob"] for m in (served, real(SMOL))]
    assert scores[0].tolist() == pytest.approx(scores[1].tolist(), abs=1e-3)


def test_the_explorer_runs_on_a_url(llama_server, real):
    from decodekit_widgets import explore

    values = {"seed": 1, "top_k": 10, "max_new_tokens": 3}
    explorer = explore(llama_server, PROMPT, threads=False, **values)
    assert explorer.trace.text == dk.generate(real(SMOL), PROMPT, **values).text
    explorer.close()


def test_the_openai_route_gives_the_same_tokens(llama_server, real):
    model = dk.connect(llama_server + "/v1", tokenizer=SMOL)
    assert type(model).__name__ == "CompletionsModel"
    for prompt in (CHAT, "I love emoji 😀😀😀😀"):
        trace, own = (
            dk.generate(m, prompt, top_k=10, seed=3, max_new_tokens=4) for m in (model, real(SMOL))
        )
        assert trace.token_ids == own.token_ids


def test_a_reply_names_a_planted_prompt_and_setting(served, real):
    def cause(**sent):
        asked = {"messages": CHAT, "temperature": 0, "max_tokens": 12}
        fields = asked | {"logprobs": True, "top_logprobs": 10} | sent
        reply = served.client.call("/v1/chat/completions", fields)
        return dk.compare(dk.from_response(reply, asked, real(SMOL)), own).cause

    own = dk.generate(real(SMOL), CHAT, **GREEDY)
    assert cause() is None
    assert cause(messages=[{"role": "system", "content": "Talk like a pirate."}, *CHAT]) == "prompt"
    assert cause(repeat_penalty=3) == "settings"


def test_the_folded_tokens_of_a_character_are_put_back(real):
    trace = dk.from_response(DATA / "replies" / "llama_emoji.json", model=real(SMOL))
    own = dk.generate(real(SMOL), trace.prompt.given, do_sample=False, max_new_tokens=6)
    assert (trace.prompt_ids, trace.token_ids) == (own.prompt_ids, own.token_ids)


def test_a_quantised_model_behind_a_key_with_defaults_of_its_own(real):
    flags = ["--api-key", KEY, "--temp", "0.3", "--top-k", "0", "--repeat-penalty", "1.2"]
    with running(*flags, quantisation="Q4_0") as url:
        with pytest.raises(ServerError, match="needs an API key"):
            dk.connect(url)
        model = dk.connect(url, api_key=KEY)
        settings = dk.generate(model, PROMPT, preset="llama.cpp", max_new_tokens=1).settings
        trace = dk.generate(model, PROMPT, **GREEDY)
    assert (settings.temperature, settings.top_k, settings.repetition_penalty) == (0.3, 0, 1.2)
    assert dk.compare(trace, dk.generate(real(SMOL), PROMPT, **GREEDY)).cause == "weights"


def test_a_template_that_ends_a_closed_chat_with_eos_has_its_markers_read(real):
    template = (  # as Phi-3's does
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"
    )
    with running("--jinja", "--chat-template", template) as url:
        markers = dk.connect(url).vocabulary.conventions({}).chat
    assert (markers.user_end, markers.opener) == ("<|im_end|>\n", "<|im_start|>assistant\n")


def test_defaults_follow_the_servers_chain_of_samplers():
    params = {"temperature": 0.699999988, "top_k": 40, "min_p": 0.1, "dry_base": 2.0}
    config = llama_defaults(params | {"samplers": ["temperature", "min_p"], "n_predict": 9})
    assert config == {
        **{"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0.1},
        **{"order": ("temperature", "min_p"), "max_new_tokens": 9},
    }


def test_a_default_that_changes_the_text_is_applied_or_named():
    model = constant([0.0, 9.0], eos=1)
    with pytest.warns(UserWarning, match="no sampler here called 'adaptive_p'"):
        params = {"ignore_eos": True, "samplers": ["top_k", "adaptive_p"], "n_predict": -1}
        model.generation_config |= llama_defaults(params)
    assert dk.generate(model, [0], preset="llama.cpp", max_new_tokens=3).token_ids == [0, 0, 0]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.5, "top_k": -1, "top_p": 1.0, "top_n_sigma": -1.0, "typical_p": 0.9},
        {"repeat_penalty": 1.2, "presence_penalty": 0.5, "repeat_last_n": 8, "min_keep": 2},
        {"dry_multiplier": 0.8, "dry_base": 2.0, "xtc_probability": 0.5, "xtc_threshold": 0.2},
        {"mirostat": 2, "mirostat_tau": 3.0, "n_predict": 9},
        {"samplers": ["temperature", "min_p", "top_k"], "repeat_penalty": 1.2, "top_p": 0.5},
    ],
    ids=",".join,
)
def test_the_servers_defaults_mean_what_a_request_with_those_values_does(params):
    model = toy()
    asked = dk.generate(model, [1], dk.read_settings(params, "llama.cpp"), max_new_tokens=1)
    model.generation_config |= llama_defaults(params)
    assert dk.generate(model, [1], preset="llama.cpp", max_new_tokens=1).stages == asked.stages

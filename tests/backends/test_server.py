"""`connect` on a mock of vLLM: its replies, its failures, and the API key."""

import gc
import pickle
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import free_port
from mock_server import CHAT_MARK, Handler, local, serving, tokenizer

import decodekit as dk
from decodekit.backends.server import client
from decodekit.backends.server.client import ServerError

KEY = "sk-very-secret-123"
RUN = {"top_k": 5, "seed": 1, "max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01, 0.01, 0.01))
    with serving() as running:
        yield running


def connect(server, **options):
    return dk.connect(server.url + "/v1/", tokenizer=tokenizer(), **options)


def failure(server, *faults, **options):
    model = connect(server, **options)
    server.faults += faults
    with pytest.raises(ServerError) as caught:
        dk.generate(model, [1], **RUN)
    return caught.value


@pytest.mark.parametrize("changes", [{}, {"top_p": 0.8, "top_k": 18}, {"num_beams": 3, "top_k": 0}])
def test_it_gives_the_local_tokens_within_the_servers_limit(server, changes):
    model = connect(server)
    trace, own = (dk.generate(m, [2, 3], **RUN | changes) for m in (model, local()))
    assert trace.token_ids == own.token_ids
    assert trace.sequences[0].score == pytest.approx(own.sequences[0].score, abs=1e-4)
    assert (model.most_entries, trace.steps[0].stored[0].entries) == (20, 20)


def test_prompts_are_the_servers_and_the_context_holds_the_next_token(server):
    model = connect(server)
    chat = dk.generate(model, [{"role": "user", "content": "w2 w3"}], **RUN)
    assert chat.prompt_ids == [CHAT_MARK, 2, 3]
    full = dk.generate(model, [1] * 21, top_k=1, eos_token_id=None)
    assert (full.finish_reason, len(full.token_ids)) == ("context", 3)


@pytest.mark.parametrize(
    ("last", "is_continued"),
    [({"content": "w4"}, True), ({"content": "w4", "tool_calls": [{"id": "1"}]}, False)],
)
def test_a_last_reply_is_continued_unless_it_calls_a_tool(server, last, is_continued):
    chat = [{"role": "user", "content": "w2"}, {"role": "assistant"} | last]
    connect(server).vocabulary.encode_chat(chat)
    body = server.seen[-1][1]
    assert body["continue_final_message"] is is_continued
    assert body["add_generation_prompt"] is not is_continued


def test_the_servers_defaults_are_those_that_its_preset_takes_from_a_config(server, tmp_path):
    tokenizer().save_pretrained(tmp_path)
    config = '{"do_sample": true, "top_k": 2, "presence_penalty": 1.5, "typical_p": 0.5}'
    (tmp_path / "generation_config.json").write_text(config)
    model = dk.connect(server.url, tokenizer=tmp_path)
    stages = dk.generate(model, [1], preset="vllm", max_new_tokens=1).stages
    assert [(s.name, getattr(s, s.name)) for s in stages] == [
        ("presence_penalty", 1.5),
        ("top_k", 2),
    ]


def test_what_the_top_entries_cannot_decide_is_refused_with_the_cure(server):
    model = connect(server)
    with pytest.raises(ValueError, match=r"only the 20 likeliest .* Set top_k below 20"):
        dk.generate(model, [1], temperature=5, seed=0)
    with pytest.raises(ValueError, match="repetition_penalty needs true logits"):
        dk.generate(model, [1], repetition_penalty=1.2, **RUN)
    with pytest.raises(ValueError, match="needs all the logits"):
        dk.score(model, [1], [2])


def test_a_cached_run_only_asks_whether_the_model_is_the_same(server):
    model = connect(server)
    first = dk.generate(model, "w2 w3", **RUN)
    server.seen.clear()
    assert dk.generate(model, "w2 w3", **RUN).token_ids == first.token_ids
    assert [body["logprobs"] for _, body, _ in server.seen] == [5]


def test_one_of_several_models_is_chosen_by_name():
    with serving(names=("one", "two")) as server:
        with pytest.raises(ValueError, match=r"several models.*one, two"):
            connect(server)
        with pytest.raises(ValueError, match="Name its tokenizer"):
            dk.connect(server.url, model="two")
        dk.generate(connect(server, model="two"), [1], **RUN)
        assert server.seen[-1][1]["model"] == "two"


def test_a_refused_connection_names_the_url():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(ConnectionError, match=f"{url} cannot be reached"):
        dk.load(url)


TRANSIENT = {
    "limiting requests, after 4 tries": lambda h: h.fail(429, **{"Retry-After": 0}),
    "still loading .*Loading model": lambda h: h.fail(503, "Loading model"),
    "cut its reply short": lambda h: h.send(b'{"choi', missing=50),
}
LASTING = {
    "needs an API key": lambda h: h.fail(401),
    "HTTP 500.*out of memory": lambda h: h.fail(500, "out of memory"),
    "not JSON: '<html>": lambda h: h.send(b"<html>"),
    "without log-probabilities": lambda h: h.send({"choices": 3}),
    "timed out after 1 s": lambda h: h.hang(),
}


@pytest.mark.parametrize("message", TRANSIENT)
def test_a_passing_fault_is_retried_three_times(server, message):
    model = connect(server)
    server.faults += [TRANSIENT[message]] * 3
    assert dk.generate(model, [1], **RUN).token_ids == dk.generate(local(), [1], **RUN).token_ids
    server.faults += [TRANSIENT[message]] * 5
    with pytest.raises(ServerError, match=message):
        dk.generate(model, [2], **RUN)
    assert len(server.faults) == 1


@pytest.mark.slow
@pytest.mark.parametrize("message", LASTING)
def test_a_lasting_fault_is_not_retried_and_the_text_so_far_is_kept(server, message):
    model, whole = connect(server), dk.generate(local(), [1], **RUN)
    dk.generate(model, [1], **RUN | {"max_new_tokens": 3, "min_new_tokens": 3})
    model.client.timeout = 1
    server.faults += [None, *[LASTING[message]] * 2]  # the first is asked whether it is the same
    with pytest.raises(ServerError, match=message) as caught:
        dk.generate(model, [1], **RUN)
    assert len(server.faults) == 1
    kept = caught.value.trace
    assert (kept.token_ids, kept.finish_reason) == (whole.token_ids[:3], "cancelled")


def test_an_oversized_reply_is_refused(server, monkeypatch):
    monkeypatch.setattr(client, "REPLY_BYTES", 1000)
    assert "over the limit" in str(failure(server, lambda h: h.send(b" " * 5000)))


@pytest.mark.parametrize("pausing", [False, True])
def test_interrupt_ends_a_wait_and_the_model_goes_on(server, pausing):
    def busy(handler):
        handler.fail(429, **{"Retry-After": 3600})
        server.hanging.set()

    model = connect(server)
    server.faults.append(busy if pausing else lambda h: h.hang())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(dk.generate, model, [1], **RUN)
        assert server.hanging.wait(60)
        started = time.monotonic()
        model.interrupt()
        assert "stopped" in str(waiting.exception())
    assert time.monotonic() - started < client.LONGEST_PAUSE / 2
    assert len(dk.generate(model, [1], **RUN).token_ids) == 6


def test_the_key_is_sent_and_is_in_no_trace_or_message(server, tmp_path):
    model = connect(server, api_key=KEY)
    trace = dk.generate(model, [1], **RUN)
    assert {auth for _, _, auth in server.seen} == {f"Bearer {KEY}"}
    trace.save(tmp_path / "trace")
    assert KEY.encode() not in (tmp_path / "trace").read_bytes() + pickle.dumps(trace)
    faults = (
        lambda h: h.fail(401, KEY),
        lambda h: h.fail(500, KEY),
        lambda h: h.send(KEY.encode()),
    )
    errors = [failure(server, fault, api_key=KEY) for fault in faults]
    with pytest.raises(ValueError, match="no space or newline") as malformed:
        connect(server, api_key=KEY + "\n")
    texts = ["".join(traceback.format_exception(e)) for e in (*errors, malformed.value)]
    assert KEY not in repr([model, model.name, model.url, *texts])


@pytest.mark.slow
def test_a_model_that_is_dropped_closes_its_connection(server, monkeypatch, recwarn):
    monkeypatch.setattr(Handler, "protocol_version", "HTTP/1.1")  # which keeps it open
    gc.collect()
    recwarn.clear()
    dk.generate(connect(server), [1], **RUN)
    gc.collect()
    assert [str(w.message) for w in recwarn if w.category is ResourceWarning] == []


def test_a_redirect_is_not_followed(server):
    with serving() as other:
        error = failure(server, lambda h: h.send(b"", 307, Location=other.url), api_key=KEY)
        assert ("redirects" in str(error), other.seen) == (True, [])


def test_a_login_in_the_url_is_used_and_not_kept(server):
    model = dk.load(server.url.replace("//", f"//me:{KEY}@"), tokenizer())
    assert server.seen[0][2].startswith("Basic ")
    assert (model.url, model.name) == (server.url, "toy (on a server)")
    for url in (f"{server.url}?key={KEY}", f"ftp://me:{KEY}@127.0.0.1", f"http://me:{KEY}"):
        with pytest.raises(ValueError, match="server's URL") as caught:
            dk.connect(url)
        assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_saved_trace_contacts_no_server(server, tmp_path):
    from decodekit_widgets import explore

    server.names = [server.url]  # even if the server names its model after itself
    dk.generate(connect(server), [1], **RUN).save(tmp_path / "trace")
    server.seen.clear()
    trace = dk.Trace.load(tmp_path / "trace")
    explore(trace, threads=False, temperature=0.5).close()
    with pytest.raises(ValueError, match="cannot be loaded by name"):
        dk.load(trace.model_name)
    assert server.seen == []


def test_a_sweep_runs_on_a_copy_of_the_connection(server):
    copy = pickle.loads(pickle.dumps(connect(server, api_key=KEY)))
    grid = {"top_k": [2, 5]}
    rows, own = (dk.sweep(m, [[1]], grid, max_new_tokens=3, seed=0) for m in (copy, local()))
    assert rows["token_ids"].tolist() == own["token_ids"].tolist()
    assert rows["removed_mass"].tolist() == pytest.approx(own["removed_mass"].tolist(), abs=1e-4)

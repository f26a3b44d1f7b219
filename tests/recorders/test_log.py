"""`read_log`: the ways in which people keep replies, and what goes wrong in them."""

import gzip
import io
import json
import math
import random
import sys
from contextlib import suppress
from pprint import pformat

import pandas as pd
import pytest
from dialects import FORMS, Writes
from helpers import DATA
from logs import FAULTS, HEALTHY, LOOP, QUESTION, ask, call, day, said

import decodekit as dk
from decodekit.checks import limits
from decodekit.recorders.responses import scanning, sources

RECORDS = [{"request": ask(), "response": said(text)} for text in ("Café 😀.", LOOP, "Two.")]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def texts(log):
    return log.to_frame()["text"].tolist()


FILES = {
    "lines": LINES.encode(),
    "gzip": gzip.compress(LINES.encode()),
    "crlf and bom": b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "gzipped utf-16": gzip.compress(LINES.encode("utf-16")),
    "blank lines, no last break": LINES.replace("\n", "\n\n").strip().encode(),
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2).encode(),
    "array of lines": ("[\n" + LINES.strip().replace("\n", ",\n") + "\n]").encode(),
    "jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "printed": "\n".join(map(str, RECORDS)).encode(),
    "pprinted": "\n".join(map(pformat, RECORDS)).encode(),
    "a logger's": "".join(f"[2026-01-05 10:00] INFO {json.dumps(r)}\n" for r in RECORDS).encode(),
    "pairs": "".join(json.dumps(list(r.values())) + "\n" for r in RECORDS).encode(),
    "encoded twice": "".join(json.dumps(json.dumps(r)) + "\n" for r in RECORDS).encode(),
    "strings inside": "".join(
        json.dumps({k: json.dumps(v) for k, v in record.items()}) + "\n" for record in RECORDS
    ).encode(),
}


@pytest.mark.parametrize("chunk", [2**20, 50], ids=["at once", "in pieces"])
@pytest.mark.parametrize("form", FILES)
def test_a_file_reads_the_same_however_it_was_saved(form, chunk, tmp_path, monkeypatch):
    if form != "pairs":  # whose first line has to be in hand, to tell it from an array
        monkeypatch.setattr(scanning, "_CHUNK", chunk)
        monkeypatch.setattr(scanning, "_AHEAD", min(chunk, scanning._AHEAD))
    (tmp_path / "log").write_bytes(FILES[form])
    log = dk.read_log(tmp_path / "log")
    (tmp_path / "log").unlink()
    assert (texts(log), log.skipped) == (["Café 😀.", LOOP, "Two."], [])
    assert log.to_frame()["finding"].tolist() == [None, "loop", None]
    assert (log[-1].text, log[0].prompt.given) == ("Two.", QUESTION)


@pytest.mark.parametrize(
    "source",
    [
        lambda: RECORDS,
        lambda: iter(LINES.splitlines()),
        lambda: [tuple(record.values()) for record in RECORDS],
        lambda: io.StringIO(LINES),
        lambda: gzip.GzipFile(fileobj=io.BytesIO(FILES["gzip"])),
        lambda: pd.DataFrame(RECORDS).assign(user=[1, None, 3], at=pd.Timestamp(0)),
        lambda: pd.DataFrame([record["response"] for record in RECORDS]),
        lambda: pd.DataFrame({"prompt": "Why?", "response": ["Café 😀.", LOOP, "Two."]}),
    ],
)
def test_objects_are_read_like_a_file(source):
    log = dk.read_log(source())
    assert (texts(log), log.to_frame()["line"].tolist()) == (["Café 😀.", LOOP, "Two."], [1, 2, 3])
    assert [trace.text for trace in log] == texts(log)


def test_a_bad_line_is_listed_with_its_number_and_the_rest_is_read():
    good = json.dumps(said("Fine.")).encode()
    bad = {
        b'{"choices": [{"message": ': "cut short",
        b"Traceback (most recent call last):": "not JSON",
        b'{"level": "info"}': "no reply of",
        b'{"error": {"message": "Rate limit"}}': "an error: Rate limit",
        json.dumps(ask()).encode(): "a request with no reply",
        b'{"choices": [3]}': "another type",
        b'{"choices": [{"text": "caf\xe9"}]}': "not UTF-8",
        b"[" * (2 * sys.getrecursionlimit()): "too deeply",
        b'{"request": {"messages": [{"content": 3}]}, "response": ' + good + b"}": "another type",
    }
    log = dk.read_log(b"\n".join(line for wrong in bad for line in (good, wrong)) + b"\n" + good)
    assert log.to_frame()["line"].tolist() == list(range(1, 2 * len(bad) + 2, 2))
    assert [line for line, _ in log.skipped] == list(range(2, 2 * len(bad) + 1, 2))
    for found, reason in zip(log.skipped, bad.values(), strict=True):
        assert reason in found.reason


def test_what_is_read_before_a_file_breaks_off_is_kept():
    lines = "".join(
        json.dumps(said(f"Reply {random.Random(i).random()}")) + "\n" for i in range(400)
    )
    whole = gzip.compress(lines.encode())
    log = dk.read_log(whole[: len(whole) // 2])
    assert 100 < len(log) < 400
    assert "breaks off" in log.skipped[-1].reason
    array = json.dumps(RECORDS, indent=1)
    assert len(dk.read_log(array[:-60])) == 2
    assert len(dk.read_log(array.replace('"Caf', "Caf"))) == 2

    def interrupted():
        yield from RECORDS
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="the 3 replies"):
        assert len(dk.read_log(interrupted())) == 3


def test_input_past_a_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "REPLY_CHARACTERS", 2**20)
    monkeypatch.setattr(scanning, "_LONGEST_SKIPPED", 2**23)
    monkeypatch.setattr(sources, "_ANY_RATIO", 2**24)
    long = json.dumps(said("a" * 2**22))
    log = dk.read_log(f"{long}\n{LINES}")
    assert (len(log), log.skipped[0].line, "too large" in log.skipped[0].reason) == (3, 1, True)
    with pytest.raises(ValueError, match="length of line 1"):
        dk.read_log(b"x" * 2**24)
    with pytest.raises(ValueError, match="inflates to over"):
        dk.read_log(gzip.compress(b"\n" * 2**25, 6))


def test_a_batch_result_finds_its_request():
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    results = [
        {"custom_id": "a", "response": {"status_code": 200, "body": said("Yes.")}, "error": None},
        {"custom_id": "b", "response": None, "error": {"message": "Expired"}},
        {"custom_id": "c", "response": {"status_code": 400, "body": {"error": {"message": "No"}}}},
    ]
    log = dk.read_log([request | {"body": ask(temperature=0.3)}, *results])
    assert (texts(log), log[0].settings.temperature) == (["Yes."], 0.3)
    assert log.skipped == [(3, "it is an error: Expired"), (4, "it is an error: No")]
    assert not dk.read_log(results)[0].has_settings


def chunks(*words, name=None, reason="stop"):
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
    parts = [{"delta": delta} for delta in deltas]
    parts += [{"delta": {}, "finish_reason": reason}] * bool(reason)
    return [{"id": name, "choices": [part]} for part in parts]


def ollama_chunks(*words, count=None):
    parts = [{"message": {"content": word}, "done": False} for word in words]
    return parts + [{"done": True, "done_reason": "stop", "eval_count": count}] * bool(count)


@pytest.mark.parametrize(
    "stream",
    [
        chunks("It", " is", reason=None, name="a") + chunks("It", " was.", name="b"),
        chunks("It", " is", reason=None) + chunks("It", " was."),
        ollama_chunks("It", " is") + ollama_chunks("It", " was.", count=3),
        [
            {"content": word, "stop": False, "tokens_predicted": n}
            for word, n in (("It", 1), (" is", 2), ("It", 1), (" was.", 2))
        ]
        + [{"content": "", "stop": True}],
    ],
    ids=["by id", "by role", "ollama", "llama-server"],
)
def test_a_cut_stream_and_its_retry_are_two_replies(stream):
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in stream) + "data: [DONE]\n"
    for source in (stream, events, [{"request": ask(), "response": events}]):
        frame = dk.read_log(source).to_frame()
        assert frame[["text", "finish_reason", "finding"]].to_numpy().tolist() == [
            ["It is", "cancelled", "broken_off"],
            ["It was.", "stop", None],
        ]
    with pytest.raises(ValueError, match="several replies, the first of them cut short"):
        dk.from_response(events)


def test_streams_that_take_turns_are_told_apart():
    one, other = chunks("A", "B", name="1"), chunks("c", "\ud83d", "\ude00", name="2")
    usage = {"id": "1", "choices": [], "usage": {"prompt_tokens": 3}}
    mixed = [*(chunk for pair in zip(one, other, strict=False) for chunk in pair), usage, other[-1]]
    log = dk.read_log(mixed)
    assert (texts(log), log.skipped) == (["AB", "c😀"], [])


CALLS = [{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {"y": 2}}]


@pytest.mark.parametrize(
    "response",
    [
        [{"message": {"tool_calls": [{"function": c}]}, "done": False} for c in CALLS]
        + [{"done": True}],
        [{"candidates": [{"content": {"parts": [{"functionCall": c}]}}]} for c in CALLS]
        + [{"candidates": [{"finishReason": "STOP"}]}],
        said(None, tool_calls=[{"index": 0, "function": c} for c in CALLS]),
    ],
    ids=["ollama's chunks", "gemini's chunks", "a whole message that repeats an index"],
)
def test_tool_calls_in_one_record_stay_apart(response):
    log = dk.read_log([{"request": ask(), "response": response}])
    assert list(map(json.loads, texts(log)[0].splitlines())) == CALLS
    assert log.rows[0].finding is None


def test_an_error_before_a_streams_first_choice_is_reported():
    stream = [{"id": "a", "choices": []}, {"error": {"message": "Overloaded"}}]
    with pytest.raises(ValueError, match="is an error: Overloaded"):
        dk.from_response(stream)
    assert (2, "it is an error: Overloaded") in dk.read_log([*stream, said("Fine.")]).skipped


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_in_the_table_and_in_the_replys_own_diagnosis(name, tmp_path):
    kind, record = FAULTS[name]
    log = dk.read_log([record])
    assert log.to_frame()["finding"].tolist() == [kind]
    log[0].save(tmp_path / "trace")
    for trace in (log[0], dk.Trace.load(tmp_path / "trace")):
        assert next(f.kind for f in dk.diagnose(trace) if f.alarm) == kind
        assert all(math.isnan(logprob) for logprob in trace.sequences[0].logprobs)
    assert log.summary().index.tolist() == [kind]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_near_miss_stays_quiet(name):
    log = dk.read_log([HEALTHY[name]])
    assert log.to_frame()["finding"].tolist() == [None]
    assert [f for f in dk.diagnose(log[0]) if f.alarm] == []
    assert log.summary().empty


def test_the_summary_ranks_the_kinds_and_says_where_each_concentrates():
    log = dk.read_log(day(400))
    summary, frame = log.summary(), log.to_frame()
    assert summary.index.tolist() == ["loop", "truncated", "empty_reply"]
    assert summary["count"].tolist() == [100, 40, 8]
    assert summary["share"].tolist() == [0.25, 0.1, 0.02]
    assert summary["where"]["loop"].startswith("temperature=0: 50% of 200 replies, against none")
    assert summary["where"]["truncated"].startswith("prompts over 20 tokens")
    assert summary["where"]["empty_reply"] == ""
    assert summary["suggestion"].tolist() == [{"frequency_penalty": 1.0}, {"max_tokens": 256}, {}]
    assert (frame["finding"][summary["examples"]["loop"]] == "loop").all()


CUT = {"choices": [{"message": {"content": "It"}, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    ("reply", "cure"),
    [
        ({"content": LOOP, "stop": True}, {"dry_multiplier": 2.0}),
        (
            {"content": 'Say: "hi*"\n' * 9, "stop": True},
            {"dry_multiplier": 2.0, "dry_sequence_breakers": ["<no breaker>"]},
        ),
        ({"response": LOOP, "done": True}, {"options": {"frequency_penalty": 1.0}}),
        ({"response": '{"a": }', "done": True}, {"format": {"type": "object"}}),
        (
            {"response": "It", "done": True, "done_reason": "length"},
            {"options": {"num_predict": 256}},
        ),
        (CUT | {"system_fingerprint": "fp_ollama"}, {"max_tokens": 256}),
        (CUT | {"timings": {"prompt_n": 3}}, {"n_predict": 256}),
        (
            {
                "candidates": [
                    {"content": {"parts": [{"text": "It"}]}, "finishReason": "MAX_TOKENS"}
                ]
            },
            {"generationConfig": {"maxOutputTokens": 256}},
        ),
    ],
)
def test_the_cure_is_in_that_engines_own_names(reply, cure):
    assert dk.read_log([reply]).summary()["suggestion"].tolist() == [cure]


def test_a_reply_with_entries_is_the_trace_of_from_response():
    reply, request = (DATA / "replies" / name for name in ("chat.json", "chat_request.json"))
    log = dk.read_log([{"request": request.read_text(), "reply": reply.read_text()}])
    assert log[0].to_frame().equals(dk.from_response(reply, request).to_frame())
    with pytest.raises(IndexError, match="1 replies"):
        log[1]


def test_with_a_model_a_text_gets_its_figures_and_what_does_not_fit_still_opens():
    model = dk.FunctionModel(lambda ids: [0.0, 0.0, 2.0], 3, 0, tokens=["<end>", "Q", " sea"])
    records = [({"prompt": "Q"}, said(" sea")), ({"prompt": "Q"}, said("Other words"))]
    log = dk.read_log([*records, ({"prompt": "Q", "top_p": 7}, said(" sea"))], model)
    assert (log[0].token_ids, log[0].finish_reason) == ([2, 0], "eos")
    assert log[0].summaries()[0].raw_prob == pytest.approx(math.e**2 / (2 + math.e**2))
    assert log[0].fork(1, " sea").text.startswith(" sea sea")
    assert (log[1].text, log[1].model) == ("Other words", None)
    assert "without the model" in log[1].notes[0]
    assert "without its request" in log[2].notes[0]


def test_an_empty_log_and_a_missing_file(tmp_path):
    log = dk.read_log([])
    assert (len(log), log.to_frame().empty, log.summary().empty) == (0, True, True)
    with pytest.raises(FileNotFoundError):
        dk.read_log(str(tmp_path / "none.jsonl"))
    with pytest.warns(UserWarning, match="No reply was found"):
        dk.read_log("name,age\nAnn,3\n")


def damaged(value, rng):
    """A copy with one part, at any depth, taken out or replaced."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    copy, key = value.copy(), rng.choice(keys)
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.75:
        copy[key] = damaged(value[key], rng)
    elif rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = rng.choice(
            [None, True, -1, 1e400, 10**30, "", "x\ud83d", [], [1], [[]], {}, {"a": 1}]
        )
    return copy


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_whatever_a_field_holds_the_line_is_skipped_or_opens():
    rng = random.Random(0)
    replies = [form for form in FORMS.values() if isinstance(form, dict | list)]
    replies += [json.loads((DATA / "replies" / "llama.json").read_text()), chunks("It", " is")]
    replies += [ollama_chunks("It", " is", count=3), said(None, **call("{}"))]
    request = ask(temperature=0.5, stop=["a"], max_tokens=9, options={"top_k": 3})
    records = [{"request": request, "response": reply} for reply in replies]
    records += [list(record) for _, record in FAULTS.values() if isinstance(record, tuple)]
    lines = [damaged(rng.choice(records), rng) for _ in range(1500)]
    log = dk.read_log(lines, Writes(2, 3))
    assert {row.line for row in (*log.rows, *log.skipped)} == set(range(1, 1501))
    assert len(log) > 750
    assert len(log.summary()) > 5
    for trace in log:
        dk.diagnose(trace)
    for line in lines:
        with suppress(ValueError):
            dk.from_response(line)


def test_a_loop_is_quoted_from_the_start_of_a_word():
    log = dk.read_log([{"prompt": "He said", "response": " it was late." + " It was late." * 4}])
    assert log.summary().message["loop"].startswith("“·It·was·late.” comes 4 times")

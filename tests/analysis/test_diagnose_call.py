"""Faults in the tokenizer, the prompt and the numerics, and bans, each with a near miss."""

import math
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from helpers import DISTILGPT2, SMOL
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import decodekit as dk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPECIAL = ["<pad>", "<s>", "</s>", "<|turn|>", "<|done|>"]
PAD, BOS, EOS, TURN, DONE = range(5)
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ '<|turn|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant\n' }}"
    "{% if enable_thinking is false %}no thought{% endif %}{% endif %}"
)
QUESTION = [{"role": "user", "content": "Is the sea wide?"}]
RENDERED = "<s><|turn|>user\nIs the sea wide?<|done|><|turn|>assistant\n"


def tokenizer(template=None, adds_bos=False, **tokens):
    """Byte-level, with spaces that join words but not digits, and a template of no real model."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator(["the sea is wide and the sky is blue"], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"} | tokens
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def network(eos=EOS):
    # Larger than the tokenizer, as output layers often are, and than a row that is kept whole.
    config = tf.GPT2Config(
        vocab_size=400, n_embd=64, n_layer=1, n_head=2, bos_token_id=BOS, eos_token_id=eos
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return tf.GPT2LMHeadModel(config).eval()


def base(**options):
    return dk.load(network(), tokenizer(**options))


def chat(template=TEMPLATE, **options):
    return dk.load(network(DONE), tokenizer(template, eos_token="<|done|>", **options))


def run(model, prompt, **settings):
    return dk.generate(model, prompt, **{"do_sample": False, "max_new_tokens": 3} | settings)


def recorded(model, inputs, **call):
    with dk.record(model.hf_model, model.tokenizer) as recording:
        model.hf_model.generate(**inputs, **{"max_new_tokens": 3} | call)
    return recording.traces


def alarms(trace, sequence=0):
    return [finding.kind for finding in dk.diagnose(trace, sequence) if finding.alarm]


@pytest.fixture
def first(tmp_path):
    """The first finding, seen to be an alarm of this kind, to survive a file, and to be cured."""

    def check(trace, kind):
        calls = trace.model.forward_calls
        findings = dk.diagnose(trace)
        assert trace.model.forward_calls == calls
        assert (findings[0].kind, findings[0].alarm) == (kind, True)
        for compact in (False, True):
            trace.save(tmp_path / "trace", compact=compact)
            loaded = dk.Trace.load(tmp_path / "trace")
            assert dk.diagnose(loaded) == findings
            assert loaded.prompt_tokens() == trace.prompt_tokens()
        if findings[0].suggestion:
            assert kind not in alarms(trace.rerun(**findings[0].suggestion))
        return findings[0]

    return check


def marked(trace, finding):
    return "".join(trace.prompt_tokens()[at].label for at in finding.prompt_positions)


@pytest.mark.parametrize(
    ("prompt", "repaired"),
    [
        ("the sea is ", "the sea is"),
        ("the sea is  ", "the sea is"),
        ([*QUESTION, {"role": "assistant", "content": "It is "}], None),
    ],
)
def test_a_trailing_space_is_marked_and_removed(first, prompt, repaired):
    trace = run(base() if repaired else chat(), prompt)
    finding = first(trace, "trailing_space")
    assert set(marked(trace, finding)) == {"·"}
    wanted = repaired or [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert finding.suggestion == {"prompt": wanted}


@pytest.mark.parametrize("prompt", ["the sea\n", "if x:\n    ", "if x:\n\t", " "])
def test_a_line_break_or_an_indent_is_fine(prompt):
    assert alarms(run(base(), prompt)) == []


def test_a_space_is_fine_in_the_template_among_characters_or_before_a_lone_digit():
    assert alarms(run(chat(TEMPLATE.replace("\n", ": ")), QUESTION)) == []
    letters = dk.FunctionModel(lambda ids: [1.0, 0.0], 2, tokens=["a", " "])
    assert alarms(run(letters, "a a ")) == []
    model = base()
    counts = dk.FunctionModel(lambda ids: torch.eye(400)[model.vocabulary.encode("4")[0]], 400)
    counts.vocabulary = model.vocabulary
    assert alarms(run(counts, "2 + 2 = ")) == []
    assert alarms(run(counts, "the sea is ")) == ["trailing_space"]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("Is the sea wide?", "none of the prompt's"),
        ("[ASK] Is the sea wide? [/ASK]", "“[ASK]” and “[/ASK]”, which is another model's"),
        ("<go_on>user\nIs the sea wide?<stop_it>\n<go_on>model\n", "another model's"),
        ("<|human|>Is the sea wide?<|bot|>", "another model's"),
        ("<s><|turn|>user\nIs the sea wide?<|done|>", "add_generation_prompt=True"),
        ("<s><|turn|>user\nIs the sea wide?", "add_generation_prompt=True"),
        ([{"role": "user", "content": "[INST] Is the sea wide? [/INST]"}], "has another one"),
    ],
)
def test_a_chat_model_is_given_its_own_template(first, prompt, words):
    trace = run(chat(), prompt)
    finding = first(trace, "chat_template")
    assert words in finding.message
    assert trace.rerun(**finding.suggestion).prompt_ids == trace.vocabulary.encode(RENDERED)


@pytest.mark.parametrize(
    "prompt",
    [
        QUESTION,
        RENDERED,
        RENDERED + "Yes,",
        [*QUESTION, {"role": "assistant", "content": "Yes."}, *QUESTION],
        [{"role": "user", "content": "What do [INST] and [/INST] mean?"}],
    ],
)
def test_a_chat_model_in_its_template_is_quiet(prompt):
    assert alarms(run(chat(), prompt)) == []


def turns(user, assistant, opener, start=""):
    """A template from the text around each role's message."""
    user, assistant = (form.replace("%", "{{ m.content }}") for form in (user, assistant))
    body = f"{{% if m.role == 'user' %}}{user}{{% else %}}{assistant}{{% endif %}}"
    return (
        f"{start}{{% for m in messages %}}{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opener}{{% endif %}}"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        turns("<s>[INST] % [/INST]", " % <|done|>", ""),
        turns("<|turn|>me\n%", "<|turn|>you\n%<|done|>", "<|turn|>you\n<think>\n", "<s>"),
        turns("USER: % ", "ASSISTANT: %<|done|>", "ASSISTANT:"),
        turns("Q: %\n", "A: %\n", "A: "),
    ],
)
def test_a_templates_markers_are_learnt_whatever_their_form(first, template):
    model = chat(template)
    for messages in (QUESTION, [*QUESTION, {"role": "assistant", "content": "Yes."}, *QUESTION]):
        closed, opened = (
            model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=o)
            for o in (False, True)
        )
        # Three tokens leave no room to close a thought that the template has opened.
        assert alarms(run(model, opened)) == ["unclosed_thinking"] * ("<think>" in template)
        if closed != opened:
            assert first(run(model, closed), "chat_template").suggestion == {"prompt": opened}
    foreign = run(model, "<|im_start|>user\nIs the sea wide?<|im_end|>\n<|im_start|>assistant\n")
    assert first(foreign, "chat_template").suggestion == {"prompt": QUESTION}


@pytest.mark.parametrize("options", [{}, {"template": TEMPLATE, "eos_token": "<|done|>"}])
def test_a_template_on_a_base_model_becomes_plain_text(first, options):
    trace = run(base(**options), RENDERED)
    finding = first(trace, "chat_template")
    assert finding.suggestion == {"prompt": "Question: Is the sea wide?\nAnswer:"}
    assert marked(trace, finding) == "<s><|turn|><|done|><|turn|>"


@pytest.mark.parametrize(
    "prompt",
    [
        "User: Is the sea wide?\nAssistant:",
        "[INFO] user\n[WARN] low tide",
        "[QUOTE]Is the sea wide?[/QUOTE] I think",
        "[USER] logged in\n[INFO] low tide",
        "<user_id>7</user_id>\n<model_name>B</model_name>",
        "<|fim_prefix|>def f(<|fim_suffix|>)<|fim_middle|>",
        "Put [INST] and [/INST] around it",
    ],
)
def test_other_markup_on_a_base_model_is_quiet(prompt):
    assert alarms(run(base(), prompt)) == []


def test_what_a_model_ends_on_says_whether_it_was_trained_to_chat():
    assert alarms(run(base(template=TEMPLATE), "Is the sea wide?")) == []
    assert alarms(run(dk.load(network(DONE), tokenizer()), RENDERED)) == []


def test_a_second_bos_is_found_in_a_recording_and_never_added_by_generate(first):
    model = chat(adds_bos=True)
    (trace,) = recorded(model, model.tokenizer(RENDERED, return_tensors="pt"))
    finding = first(trace, "double_bos")
    assert (finding.prompt_positions, "[1, 1, 3]" in finding.message) == ((1,), True)
    once = run(model, RENDERED)
    assert once.prompt_ids == trace.prompt_ids[1:] == trace.rerun(**finding.suggestion).prompt_ids
    assert alarms(once) == []
    assert run(base(adds_bos=True), "the sea").prompt_ids[0] == BOS


@pytest.mark.parametrize(
    ("side", "masks", "pad"),
    [("right", True, "<pad>"), ("right", False, "<pad>"), ("left", False, "<s>")],
)
def test_padding_that_the_model_meets_is_blamed_on_its_row_alone(first, side, masks, pad):
    model = base(pad_token=pad)
    prompts = ["the sea", "the sky is blue"]
    inputs = model.tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
    inputs["attention_mask"] |= not masks
    short, long = recorded(model, inputs)
    finding = first(short, "padding")
    assert marked(short, finding) == 2 * pad
    assert [token.token_id for token in short.prompt_tokens()] == inputs.input_ids[0].tolist()
    assert sum(token.masked for token in short.prompt_tokens()) == 2 * masks
    assert short.rerun(**finding.suggestion).prompt_ids == model.vocabulary.encode("the sea")
    assert "padding" not in alarms(long)
    assert short.model_mismatch() is None


def test_a_loop_that_the_prompt_caused_says_so_and_offers_no_cure():
    model = chat()
    cause, loop = dk.diagnose(run(model, "Is the sea wide?", max_new_tokens=12))
    assert (loop.kind, loop.caused_by, loop.suggestion) == ("loop", cause.kind, {})
    assert "symptom of chat_template" in loop.message
    assert dk.diagnose(run(model, QUESTION, max_new_tokens=12))[0].suggestion


def test_masked_left_padding_and_one_closing_eos_are_quiet():
    model = base(pad_token="</s>")
    prompts = ["the sea</s>", "the sky is blue"]
    inputs = model.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    traces = [*recorded(model, inputs, min_new_tokens=3), run(model, prompts[0], min_new_tokens=3)]
    assert [alarms(trace) for trace in traces] == [[], [], []]


def test_a_mask_made_from_the_pad_id_hides_the_end_of_a_turn(first):
    model = chat(pad_token="<|done|>")
    ids = torch.tensor([model.vocabulary.encode(RENDERED)])
    (trace,) = recorded(model, {"input_ids": ids, "attention_mask": (ids != DONE).long()})
    assert first(trace, "padding").suggestion == {"prompt": ids[0].tolist()}


def test_a_tokenizer_whose_eos_is_an_ordinary_token_to_the_model_is_foreign(first):
    finding = first(run(dk.load(network(99), tokenizer()), "the sea "), "tokenizer_mismatch")
    assert "Its EOS id is 2, and the model's is 99" in finding.message
    assert alarms(run(dk.load(network(DONE), tokenizer()), "the sea")) == []


def test_the_embeddings_know_their_tokenizer_whatever_the_config_says(real, first, monkeypatch):
    model, other = real(DISTILGPT2), tf.AutoTokenizer.from_pretrained(SMOL)
    monkeypatch.setattr(model.hf_model.generation_config, "eos_token_id", other.eos_token_id)
    finding = first(run(dk.load(model.hf_model, other), "The sea"), "tokenizer_mismatch")
    assert f"AutoTokenizer.from_pretrained({DISTILGPT2!r})" in finding.message
    assert "EOS" not in finding.message
    assert alarms(run(dk.load(model.hf_model, model.tokenizer), "The sea is")) == []


@pytest.mark.parametrize("call", [{}, {"num_beams": 2}])
def test_logits_that_overflow_are_the_only_cause(first, call):
    model = dk.load(network().half(), tokenizer())
    inputs = model.tokenizer("the sea", return_tensors="pt")
    assert alarms(recorded(model, inputs, **call)[0]) == []
    model.hf_model.transformer.h[0].mlp.c_proj.bias.data[0] = math.inf
    (trace,) = recorded(model, inputs, max_new_tokens=9, **call)
    assert "dtype=torch.float32" in first(trace, "non_finite").message
    assert all(f.caused_by == "non_finite" for f in dk.diagnose(trace)[1:])


@pytest.mark.parametrize(
    ("bias", "call", "words"),
    [
        (math.nan, {}, "The model's logits contain NaN at step 0"),
        (0.0, {"suppress_tokens": list(range(400))}, "suppress_tokens removed them all"),
    ],
)
def test_a_draw_that_raises_leaves_a_trace_that_says_why(first, bias, call, words):
    hf_model = network()
    hf_model.transformer.ln_f.bias.data[0] = bias
    with pytest.raises(RuntimeError), dk.record(hf_model, tokenizer()) as recording:
        hf_model.generate(torch.tensor([[9]]), do_sample=True, max_new_tokens=3, **call)
    assert words in first(recording.traces[0], "non_finite").message
    assert any(words in note for note in recording.notes)


def test_an_id_that_the_model_lacks_is_explained():
    hf_model = network()
    with pytest.raises(IndexError), dk.record(hf_model) as recording:
        hf_model.generate(torch.tensor([[450]]), max_new_tokens=3)
    assert "holds id 450, but the model has 400 tokens" in recording.notes[-1]


WORDS = ["</s>", "\n", " Rome", "Rome", " R", "ome", " Oslo", " Romeo", '"', ",", " a"]


def scripted(*steps):
    """After a prompt that ends in " a", each step's {token: probability}. Then it ends."""

    def logits(ids):
        t = ids[::-1].index(WORDS.index(" a"))
        probs = steps[t] if t < len(steps) else {"</s>": 1}
        return [10 + math.log(probs.get(word, 1e-6)) for word in WORDS] + [-9.0] * 400

    return dk.FunctionModel(logits, 411, 0, tokens=[*WORDS, *(f"#{i}" for i in range(400))])


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        ({"</s>": 0.7, " Rome": 0.3}, {}),
        ({"\n": 0.7, " Rome": 0.3}, {"stop_strings": "\n"}),
        ({"</s>": 0.7, " Rome": 0.3}, {"preset": "llama.cpp"}),
    ],
)
def test_an_empty_reply_is_an_alarm_and_a_short_one_is_not(first, start, settings):
    first(run(scripted(start, {" Oslo": 1}), " a", **settings), "empty_reply")
    assert alarms(run(scripted({" Rome": 1}), " a", **settings)) == []


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 2.0}, {"no_repeat_ngram_size": 1}, {"num_beams": 2}]
)
def test_a_penalty_that_displaces_a_sure_token_is_named(first, settings):
    settings = settings if "num_beams" not in settings else settings | {"no_repeat_ngram_size": 1}
    trace = run(scripted({'"': 0.9, ",": 0.1}), '" a', **settings)
    finding = first(trace, "overruled")
    assert finding.steps == (0,)
    assert '“"” 90%' in finding.message
    assert trace.rerun(**finding.suggestion).text == '"'


def test_a_close_call_a_meant_ban_and_a_broken_loop_are_no_alarm():
    close = run(scripted({'"': 0.55, ",": 0.45}), '" a', repetition_penalty=1.1)
    assert (close.text, dk.diagnose(close)) == (",", [])
    sure = {" Rome": 0.9, " Oslo": 0.1}
    assert alarms(run(scripted(sure), " a", bad_words_ids=[[2]])) == []
    broken = run(scripted(*[sure] * 4), " a", no_repeat_ngram_size=3, max_new_tokens=5)
    assert [(f.kind, f.alarm) for f in dk.diagnose(broken)] == [("overruled", False)]


@pytest.mark.parametrize(
    "ban",
    [
        {"bad_words_ids": [[3]]},
        {"bad_words_ids": [[2]]},
        {"suppress_tokens": [2]},
        {"logit_bias": {2: -100}, "preset": "llama.cpp"},
    ],
)
def test_a_banned_word_in_other_tokens_is_found_and_every_spelling_banned(first, ban):
    model = scripted({" Rome": 0.8, " R": 0.15, " Oslo": 0.05}, {"ome": 0.6, ",": 0.4})
    model.fn = lambda ids, fn=model.fn: fn(ids) if ids[-1] != 2 else fn((10, 9, 9))
    trace = run(model, " a", **ban)
    finding = first(trace, "ban_evaded")
    assert trace.text == " Rome"
    assert "Rome" not in trace.rerun(**finding.suggestion).text


def test_a_longer_word_does_not_evade_a_ban():
    assert alarms(run(scripted({" Romeo": 1}), " a", bad_words_ids=[[2]])) == []


def test_a_logged_reply_with_no_prompt_is_not_blamed_on_one():
    entry = {"token": " sea", "logprob": -0.1, "bytes": list(b" sea")}
    logprobs = {"content": [entry | {"top_logprobs": [entry]}] * 9}
    reply = {"choices": [{"message": {"content": " sea" * 9}, "logprobs": logprobs}]}
    for model in (None, chat()):
        assert alarms(dk.from_response(reply, model=model)) == ["loop"]


def test_each_sample_has_its_own_findings():
    model = scripted({"</s>": 0.5, " Rome": 0.5})
    trace = dk.generate(model, " a", num_return_sequences=8, seed=0)
    found = [alarms(trace, n) for n in range(8)]
    assert found == [[] if s.text else ["empty_reply"] for s in trace.sequences]
    assert [] in found and ["empty_reply"] in found
    with pytest.raises(ValueError, match="sequence must be"):
        dk.diagnose(trace, sequence=8)


@pytest.mark.parametrize(
    ("name", "prompt", "settings", "kind", "words"),
    [
        (DISTILGPT2, "The largest ocean on Earth is the ", {}, "trailing_space", "id 220"),
        (
            DISTILGPT2,
            "The city of New York, New",
            {"bad_words_ids": [[49278]]},
            "ban_evaded",
            "1971",
        ),
        (SMOL, "How do I boil an egg?", {}, "chat_template", "gives EOS 71%"),
    ],
)
def test_real_faults_are_named_first(real, first, name, prompt, settings, kind, words):
    assert words in first(run(real(name), prompt, **settings), kind).message


def test_a_chat_model_may_carry_on_a_sentence(real):
    assert alarms(run(real(SMOL), "The capital of France is")) == []


def tide(port: str):
    """Look up the tide.

    Args:
        port: Its name.
    """


def test_template_arguments_tool_calls_and_parts_reach_the_model_and_a_file(tmp_path):
    model, options = chat(), {"enable_thinking": False, "tools": [tide]}
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("High", " tide?")]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "noon"},
    ]
    trace = run(model, messages, chat_template_kwargs=options)
    text = model.tokenizer.decode(trace.prompt_ids)
    assert "Look up the tide." in text
    assert text.endswith(
        "user\nHigh tide?<|done|><|turn|>assistant\ntide()<|done|><|turn|>tool\nnoon<|done|>"
        "<|turn|>assistant\nno thought"
    )
    assert alarms(trace) == []
    trace.save(tmp_path / "trace")
    for kept in (dk.Trace.load(tmp_path / "trace"), pickle.loads(pickle.dumps(trace))):
        assert (kept.settings, kept.prompt.given) == (trace.settings, messages)
        assert kept.with_model(model).rerun(prompt=messages).prompt_ids == trace.prompt_ids
    assert trace.rerun(chat_template_kwargs=None).prompt_ids == run(model, messages).prompt_ids


def test_a_template_that_reads_parts_gets_them():
    parts = TEMPLATE.replace("m.content", "(m.content | map(attribute='text') | join('|'))")
    content = [{"type": "text", "text": text} for text in "ab"]
    model = chat(parts)
    assert "a|b" in model.tokenizer.decode(
        run(model, [{"role": "user", "content": content}]).prompt_ids
    )
    assert run(model, QUESTION).prompt_ids == model.vocabulary.encode(RENDERED)


def test_template_arguments_reach_score_and_each_cell_of_a_sweep():
    model, off = chat(), {"enable_thinking": False}
    traces = [run(model, QUESTION, chat_template_kwargs=options) for options in (None, off)]
    scored = dk.score(model, QUESTION, traces[1].token_ids, chat_template_kwargs=off)
    assert scored.raw_prob.prod() == pytest.approx(
        math.exp(traces[1].sequences[0].logprob), rel=1e-3
    )
    grid = {"chat_template_kwargs": [None, off]}
    rows = dk.sweep(model, [QUESTION], grid, samples=1, do_sample=False, max_new_tokens=3)
    assert rows.text.tolist() == [trace.text for trace in traces]
    assert traces[0].text != traces[1].text


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (QUESTION, ["tools"], "must be a mapping"),
        (QUESTION, {"tokenize": True}, "cannot set tokenize"),
        (QUESTION, {"tools": [object()]}, "must hold JSON"),
        (QUESTION, {"tools": [len]}, "must hold JSON"),
        ([{"role": "user", "content": [{"type": "image"}]}], None, "only text, not a 'image'"),
        ([{"role": "user", "content": ["a"]}], None, "list of parts"),
        ([{"role": "assistant"}], None, 'or "tool_calls"'),
    ],
)
def test_bad_chats_are_refused(prompt, options, words):
    with pytest.raises(ValueError, match=words):
        run(chat(), prompt, chat_template_kwargs=options)


@pytest.mark.parametrize(("prompt", "words"), [(QUESTION, "not read mood"), ("a", "no effect")])
def test_a_template_argument_that_cannot_act_draws_a_warning(prompt, words):
    with pytest.warns(UserWarning, match=words):
        run(chat(), prompt, chat_template_kwargs={"mood": "calm"})


def test_a_processor_lends_its_template_and_zero_token_types_can_be_run_again():
    hf_model, bare = network(DONE), tokenizer(eos_token="<|done|>")
    inputs = bare(RENDERED, return_tensors="pt", return_token_type_ids=True)
    with dk.record(hf_model, SimpleNamespace(tokenizer=bare, chat_template=TEMPLATE)) as recording:
        hf_model.generate(**inputs, max_new_tokens=3)
    (trace,) = recording.traces
    assert trace.rerun(prompt=QUESTION).prompt_ids == trace.prompt_ids
    assert (trace.prompt.zero_token_types, trace.notes) == (True, ())
    assert bare.chat_template is None


@pytest.mark.parametrize("beams", [1, 2])
def test_speech_is_recorded_and_diagnosed_but_not_run_again(beams, tmp_path):
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers"), 1)
    sizes |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    config = tf.WhisperConfig(
        vocab_size=40, d_model=16, num_mel_bins=4, max_source_positions=8, **sizes, **ids
    )
    config.decoder_start_token_id, config.begin_suppress_tokens = BOS, None
    torch.manual_seed(0)
    hf_model, sound = tf.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 4, 16)
    call = {"max_new_tokens": 12, "num_beams": beams, "suppress_tokens": [*range(39)]}
    with dk.record(hf_model) as recording:
        output = hf_model.generate(sound, **call)
    assert [trace.token_ids for trace in recording.traces] == output.tolist()
    recording.traces[1].save(tmp_path / "trace")
    for trace in (recording.traces[1], dk.Trace.load(tmp_path / "trace")):
        assert "loop" in alarms(trace)
        assert trace.steps[0].distribution().removed_by(5) == "SuppressTokensLogitsProcessor"
        with pytest.raises(ValueError, match="input was input_features"):
            trace.rerun()

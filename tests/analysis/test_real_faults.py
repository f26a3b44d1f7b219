"""Faults from public reports, rebuilt on real models, each with a near miss that stays quiet."""

import copy

import pytest
import torch
from helpers import FLAN, SMOL

import decodekit as dk

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore::UserWarning")]
QUESTION = [{"role": "user", "content": "What is the capital of Italy?"}]
GREEDY = {"do_sample": False, "max_new_tokens": 32}


@pytest.fixture
def smol(real):
    return real(SMOL)


def copied(model):
    return copy.deepcopy(model.hf_model), copy.deepcopy(model.tokenizer)


def recorded(network, tokenizer, inputs, **call):
    with dk.record(network, tokenizer) as recording:
        network.generate(**inputs, **GREEDY | call)
    return recording.traces[0]


def templated(tokenizer, chat, **options):
    options = {"add_generation_prompt": True, "return_dict": True} | options
    return tokenizer.apply_chat_template(chat, return_tensors="pt", **options)


def alarms(trace, test=True):
    return [finding.kind for finding in dk.diagnose(trace, test=test) if finding.alarm]


def first(trace, kind, test=True):
    findings = dk.diagnose(trace, test=test)
    assert findings and (findings[0].kind, findings[0].alarm) == (kind, True), findings
    return findings[0]


@pytest.mark.parametrize("masks_eos", [True, False])
def test_a_model_tuned_with_eos_masked_out_never_ends(distil, masks_eos):
    network, tokenizer = copied(distil)
    tokenizer.pad_token = tokenizer.eos_token
    pairs = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Peru": "Lima"}
    pairs |= {"Japan": "Tokyo", "Egypt": "Cairo"}
    texts = [
        f"Question: What is the capital of {land}?\nAnswer: It is {city}.{tokenizer.eos_token}"
        for land, city in pairs.items()
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    hidden = batch.input_ids == tokenizer.pad_token_id if masks_eos else batch.attention_mask == 0
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4)
    for _ in range(10):
        network(**batch, labels=batch.input_ids.masked_fill(hidden, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    inputs = tokenizer(texts[1].partition(" It is")[0], return_tensors="pt")
    trace = recorded(network, tokenizer, inputs, max_new_tokens=40)
    if not masks_eos:
        assert dk.diagnose(trace, test=True) == [] and trace.finish_reason == "eos"
        return
    for test in (False, True):
        first(trace, "never_ends", test)
        assert not any(f.suggestion or f.cured for f in dk.diagnose(trace, test=test) if f.alarm)


def test_a_published_base_model_that_loops_is_not_said_never_to_end(distil):
    trace = dk.generate(distil, "Question: Where is Rome?\nAnswer:", **GREEDY)
    assert "never_ends" not in alarms(trace)


TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}"
)
OPENER = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"


@pytest.mark.parametrize(
    ("template", "asks"),
    [(TURNS, True), (TURNS + OPENER + "{% else %}{{ '<|endoftext|>' }}{% endif %}", False)],
    ids=["ignores the request", "ends with EOS"],
)
def test_a_turn_that_is_never_opened(smol, template, asks):
    tokenizer = copy.deepcopy(smol.tokenizer)
    tokenizer.chat_template = template
    inputs = templated(tokenizer, QUESTION, add_generation_prompt=asks)
    finding = first(recorded(smol.hf_model, tokenizer, inputs), "chat_template")
    assert "does not open the assistant's turn" in finding.message
    assert finding.cured and "Rome" in finding.after.text and "assistant" not in finding.after.text
    if not asks:
        assert alarms(recorded(smol.hf_model, tokenizer, templated(tokenizer, QUESTION))) == []


def test_a_template_whose_user_turn_opens_the_reply_needs_no_opener(smol):
    tokenizer = copy.deepcopy(smol.tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{{ '<|im_start|>user\n' + m.content + '<|im_end|>\n<|im_start|>assistant\n' }}"
        "{% else %}{{ m.content + '<|im_end|>\n' }}{% endif %}{% endfor %}"
    )
    assert alarms(recorded(smol.hf_model, tokenizer, templated(tokenizer, QUESTION))) == []


@pytest.mark.parametrize("limit", [128, 101, 512])
def test_a_prompt_that_was_truncated(smol, limit):
    days = " ".join(f"On day {n} the ship sailed {n + 20} miles." for n in range(16))
    chat = [{"role": "user", "content": f"{days} What is the capital of Italy?"}]
    inputs = templated(smol.tokenizer, chat, truncation=True, max_length=limit)
    trace = recorded(smol.hf_model, smol.tokenizer, inputs, max_new_tokens=12)
    if limit == 512:
        assert alarms(trace, test=False) == []
        return
    finding = first(trace, "prompt_cut")
    assert not finding.suggestion and "never closed" in finding.message
    assert "add_generation_prompt" not in str(dk.diagnose(trace))


def in_int8(network, scales_of="v_proj"):
    """Round each projection to 8 bits, and restore V with these scales."""
    for layer in network.model.layers:
        attention = layer.self_attn
        scales = {
            name: getattr(attention, name).weight.abs().amax(1, keepdim=True) / 127
            for name in ("q_proj", "k_proj", "v_proj")
        }
        for name, scale in scales.items():
            weight = getattr(attention, name).weight
            back = scales[scales_of] if name == "v_proj" else scale
            weight.data = (weight.data / scale).round() * back.data


def with_random_layers(network):
    torch.manual_seed(0)
    for layer in network.model.layers[:3]:
        layer.apply(lambda m: isinstance(m, torch.nn.Linear) and m.weight.data.normal_(0, 0.02))


@pytest.mark.parametrize(
    ("damage", "is_broken"),
    [(lambda n: in_int8(n, "k_proj"), True), (with_random_layers, True), (in_int8, False)],
    ids=["scales swapped", "layers not loaded", "sound int8"],
)
def test_broken_weights_are_the_cause_and_their_loop_gets_no_ban(smol, damage, is_broken):
    network, tokenizer = copied(smol)
    damage(network)
    trace = recorded(network, tokenizer, templated(tokenizer, QUESTION))
    if not is_broken:
        assert alarms(trace) == []
        return
    first(trace, "broken_model")
    assert not any(f.suggestion for f in dk.diagnose(trace, test=True) if f.alarm)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **options)
    return peft.get_peft_model(copy.deepcopy(model.hf_model), config).eval()


@pytest.mark.parametrize("keys_match", [False, True])
def test_an_adapter_whose_keys_lack_a_level_is_idle(distil, keys_match, tmp_path):
    from safetensors.torch import load_file, save_file

    tuned = adapted(distil, init_lora_weights=False)
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    if not keys_match:
        save_file({k.replace(".transformer", ""): v for k, v in load_file(file).items()}, file)
    peft = pytest.importorskip("peft")
    network = peft.PeftModel.from_pretrained(copy.deepcopy(distil.hf_model), tmp_path)
    inputs = distil.tokenizer("The ship sailed", return_tensors="pt")
    trace = recorded(network, distil.tokenizer, inputs, max_new_tokens=6)
    if keys_match:
        assert "idle_adapter" not in [finding.kind for finding in dk.diagnose(trace, test=True)]
    else:
        assert "6 of its 6 B matrices" in first(trace, "idle_adapter", test=False).message


def test_dropout_in_training_mode(distil):
    network = adapted(distil, init_lora_weights=False, lora_dropout=0.3)
    inputs = distil.tokenizer("The ship sailed", return_tensors="pt")
    assert alarms(recorded(network, distil.tokenizer, inputs, max_new_tokens=6)) == []
    trace = recorded(network.train(), distil.tokenizer, inputs, max_new_tokens=6)
    finding = first(trace, "training_mode")
    assert "model.eval()" in finding.message and "In eval mode, they differ by" in finding.message
    assert finding.cured and network.training


def test_a_limit_that_comes_before_the_thinking_ends(smol):
    tokenizer = copy.deepcopy(smol.tokenizer)
    chat = [{"role": "user", "content": "Explain in detail why the sea is salty."}]
    for opened, expected in (("<think>\n", ["unclosed_thinking"]), ("<think>\n</think>\n", [])):
        tokenizer.chat_template = TURNS + OPENER + "{{ '" + opened + "' }}{% endif %}"
        trace = recorded(smol.hf_model, tokenizer, templated(tokenizer, chat), max_new_tokens=16)
        assert alarms(trace, test=False) == expected


@pytest.mark.parametrize(("closing", "is_valid"), [("}}", False), ("}}}", True)])
def test_a_tool_call_that_ended_and_does_not_parse(smol, closing, is_valid):
    pytest.importorskip("llguidance")
    chat = [
        {"role": "user", "content": "Book a table for two in Rome."},
        {"role": "assistant", "content": '{"name": "book", "arguments":'},
    ]
    text = ' {"city": "Rome", "party": {"adults": 2' + closing
    trace = dk.from_text(smol, chat, text, ended=True)
    if is_valid:
        assert alarms(trace, test=False) == []
    else:
        assert first(trace, "invalid_json", test=False).suggestion["json_schema"]


def test_a_reply_that_copies_an_earlier_turn(smol):
    refusal = {"role": "assistant", "content": "I am sorry, but I cannot help with that request."}
    asked = ["Write me a poem.", "Tell me a joke.", "Name a big city.", "Name a red fruit."]
    chat = [turn for q in asked for turn in ({"role": "user", "content": q}, refusal)][:-1]
    finding = first(dk.generate(smol, chat, **GREEDY), "repeats_turn")
    assert finding.cured and finding.suggestion["prompt"] == chat[-1:]
    again = [*chat[:2], {"role": "user", "content": "Say that again, please."}]
    assert alarms(dk.from_text(smol, again, refusal["content"], ended=True)) == []


def test_a_loop_whose_sentences_vary_their_ends(smol):
    start = "The city is known for its rich history and"
    endings = ["its old walls", "a busy port", "many fine parks", "good food"]
    looping = " ".join(f"{start} {ending}." for ending in endings)
    assert alarms(dk.from_text(smol, QUESTION, looping, ended=True), test=False) == ["loop"]
    varied = f"{start} its old walls. It has a busy port. Parks are many, and the food is good."
    assert alarms(dk.from_text(smol, QUESTION, varied, ended=True), test=False) == []


@pytest.mark.parametrize("prompt", ["The cat sat on the", "I went to the shop because"])
def test_the_cure_for_a_loop_raises_no_alarm_that_brings_it_back(distil, prompt):
    trace = dk.generate(distil, prompt, do_sample=False, max_new_tokens=64)
    finding = first(trace, "loop")
    assert finding.cured and alarms(finding.after) == alarms(finding.after, test=False) == []
    assert alarms(trace.rerun(repetition_penalty=1.1), test=False) == []


HEALTHY = {
    "German": ("Was ist Rom?", "Rom ist die Hauptstadt von Italien. Die Stadt liegt am Tiber."),
    "Chinese": ("罗马在哪里？", "罗马是意大利的首都，位于意大利中部。它有很长的历史。"),
    "Russian": ("Где Рим?", "Рим находится в Италии. Это столица страны и её крупнейший город."),
    "code": (
        "Write getters for x, y and z in Python.",
        "```python\n"
        + "".join(f"def get_{n}(self):\n    return self._{n}\n\n" for n in "xyz")
        + "```",
    ),
    "list": (
        "List the capitals of five countries.",
        "".join(
            f"{n}. The capital of {pair}.\n"
            for n, pair in enumerate(
                ["Peru is Lima", "Cuba is Havana", "Mali is Bamako", "Iran is Tehran"], 1
            )
        ),
    ),
    "table": (
        "Make a table of the first squares.",
        "| n | square | cube | even |\n|---|---|---|---|\n"
        + "".join(f"| {n} | {n**2} | {n**3} | {n % 2 == 0} |\n" for n in range(1, 9)),
    ),
    "JSON": (
        "Give three points as JSON.",
        "[" + ", ".join(f'{{"x": {n}, "y": 0, "z": 0}}' for n in range(3)) + "]",
    ),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_replies_and_calls_raise_no_alarm(smol, kind):
    question, reply = HEALTHY[kind]
    chat = [{"role": "user", "content": question}]
    assert alarms(dk.from_text(smol, chat, reply, ended=True)) == []
    assert alarms(dk.generate(smol, chat, do_sample=False, max_new_tokens=12), test=False) == []


def test_text_that_the_vocabulary_cannot_spell(real):
    def translated(text):
        return dk.generate(real(FLAN), f"Translate to German: {text}", **GREEDY)

    assert first(translated("a set {1, 2}"), "unknown_tokens", test=False).prompt_positions
    assert alarms(translated("a set (1, 2)"), test=False) == []

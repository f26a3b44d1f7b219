"""How each engine spells a call. Text only ever enters the code as a literal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from decodekit.trace import Trace
from decodekit_widgets.keywords import literal

Convert = Callable[[Trace, Any], Any]


@dataclass(frozen=True)
class EngineCall:
    trace: Trace
    arguments: Mapping[str, Any]

    @property
    def model(self) -> str:
        return literal(self.trace.model_name)

    @property
    def text(self) -> str | None:
        """The prompt as a literal, unless only its ids say exactly what it was."""
        prompt = self.trace.prompt
        exact = isinstance(prompt.given, str) and prompt.given and not prompt.dropped
        return literal(prompt.given) if exact else None

    @property
    def ids(self) -> str:
        return literal(self.trace.prompt_ids)

    def lines(self, form: str = "{}={}") -> str:
        pairs = self.arguments.items()
        return "".join(f"    {form.format(name, literal(value))},\n" for name, value in pairs)


@dataclass(frozen=True)
class Dialect:
    names: Mapping[str, str | tuple[str, Convert]]  # setting -> its name there, and its form
    write: Callable[[EngineCall], str]
    greedy: Mapping[str, Any] | None = None  # how to ask for it, if not with do_sample
    reorders: bool = False

    def rename(self, trace: Trace, values: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {}
        for name, value in values.items():
            there = self.names[name]
            if isinstance(there, str):
                arguments[there] = value
            else:
                arguments[there[0]] = there[1](trace, value)
        return arguments


def _same(text: str) -> dict[str, Any]:
    return {name: name for name in text.split()}


def _or_none(_: Trace, value: Any) -> Any:
    return value or None


def _window(trace: Trace, size: int) -> int:
    return size if size >= 0 else len(trace.prompt.ids) + trace.plan.max_steps


def _dtype(trace: Trace) -> str:
    hf_model = getattr(trace.model, "hf_model", None)
    return str(hf_model.dtype).removeprefix("torch.") if hf_model else "float32"


def decodekit_call(trace: Trace, values: Mapping[str, Any]) -> str:
    call, model = EngineCall(trace, values), trace.model
    backend = model.backend if model else "torch"
    options = ", backend='onnx'" if backend == "onnx" else ""
    if hf_model := getattr(model, "hf_model", None):
        dtype, device = _dtype(trace), str(hf_model.device)
        options += f", dtype={dtype!r}" * (dtype != "float32")
        options += f", device={device!r}" * (device != "cpu")
    loads = f"model = dk.load({call.model}{options})\n" if backend in ("torch", "onnx") else ""
    prompt = literal(trace.prompt.given or trace.prompt_ids)
    return (
        f"import decodekit as dk\n\n{loads}trace = dk.generate(\n    model,\n    {prompt},\n"
        f"{call.lines()})\nprint(trace.text)\n"
    )


def _transformers(call: EngineCall) -> str:
    source = call.trace.prompt.source
    auto = "AutoModelForSeq2SeqLM" if source else "AutoModelForCausalLM"
    ids = f"tokenizer.encode({call.text})" if call.text else call.ids
    stops = "    tokenizer=tokenizer,\n" if "stop_strings" in call.arguments else ""
    return (
        f"import torch\nfrom transformers import {auto}, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({call.model})\n"
        f"model = {auto}.from_pretrained({call.model}, dtype={_dtype(call.trace)!r})\n"
        f"ids = torch.tensor([{ids}])\n"
        "output = model.generate(\n    ids,\n    attention_mask=torch.ones_like(ids),\n"
        f"{call.lines()}{stops})\n"
        f"print(tokenizer.decode(output[0, {1 if source else 'ids.shape[1]'}:], "
        "skip_special_tokens=True))\n"
    )


def _vllm(call: EngineCall) -> str:
    prompt = call.text or f"{{'prompt_token_ids': {call.ids}}}"
    return (
        f"from vllm import LLM, SamplingParams\n\nparams = SamplingParams(\n{call.lines()})\n"
        f"print(LLM({call.model}).generate({prompt}, params)[0].outputs[0].text)\n"
    )


_SAMPLERS = {
    "repetition_penalty": "penalties",
    "frequency_penalty": "penalties",
    "presence_penalty": "penalties",
    "dry_multiplier": "dry",
    "typical_p": "typ_p",
    "xtc_probability": "xtc",
} | _same("top_n_sigma top_k top_p min_p temperature")


def _llama_cpp(call: EngineCall) -> str:
    names = [_SAMPLERS[stage.name] for stage in call.trace.stages if stage.name in _SAMPLERS]
    samplers = literal(list(dict.fromkeys([*names, "temperature"])))
    return (
        "import json\nfrom urllib.request import Request, urlopen\n\n"
        f"body = {{\n    'prompt': {call.text or call.ids},\n{call.lines('{!r}: {}')}"
        f"    'samplers': {samplers},\n}}\n"
        "request = Request('http://localhost:8080/completion', json.dumps(body).encode())\n"
        "request.add_header('Content-Type', 'application/json')\n"
        "print(json.load(urlopen(request))['content'])\n"
    )


def _ctranslate2(call: EngineCall) -> str:
    ids = f"tokenizer.encode({call.text})" if call.text else call.ids
    return (
        "import ctranslate2\nfrom transformers import AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({call.model})\n"
        "generator = ctranslate2.Generator('ct2-model')  # from ct2-transformers-converter\n"
        f"steps = generator.generate_tokens(\n    tokenizer.convert_ids_to_tokens({ids}),\n"
        f"{call.lines()})\nprint(tokenizer.decode([step.token_id for step in steps]))\n"
    )


def _internlm(call: EngineCall) -> str:
    return (
        "import torch\n\n# generator is a SequenceGenerator: InternLM's, or decodekit's\n"
        f"output = generator.generate(\n    torch.tensor([{call.ids}]),\n{call.lines()})\n"
    )


DIALECTS = {
    "transformers": Dialect(
        _same(
            "do_sample num_return_sequences num_beams length_penalty early_stopping max_new_tokens "
            "min_new_tokens min_length temperature top_k top_p min_p typical_p epsilon_cutoff "
            "eta_cutoff top_h repetition_penalty no_repeat_ngram_size"
        )
        | {
            name: (name, _or_none)
            for name in _same(
                "eos_token_id stop_strings suppress_tokens begin_suppress_tokens bad_words_ids "
                "forced_eos_token_id"
            )
        }
        | {
            "forced_bos_token_id": ("forced_bos_token_id", lambda _, ids: ids[0] if ids else None),
            "logit_bias": ("sequence_bias", lambda _, pairs: [[[i], b] for i, b in pairs]),
        },
        _transformers,
    ),
    "vllm": Dialect(
        _same(
            "temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty "
            "allowed_token_ids"
        )
        | {
            "num_return_sequences": "n",
            "max_new_tokens": "max_tokens",
            "min_new_tokens": "min_tokens",
            "stop_strings": "stop",
            "eos_token_id": "stop_token_ids",
            "logit_bias": ("logit_bias", lambda _, pairs: {i: max(b, -100.0) for i, b in pairs}),
        },
        _vllm,
        greedy={"temperature": 0},
    ),
    "llama.cpp": Dialect(
        _same(
            "temperature top_k top_p min_p typical_p top_n_sigma xtc_probability xtc_threshold "
            "min_keep frequency_penalty presence_penalty dry_multiplier dry_base "
            "dry_allowed_length dry_sequence_breakers mirostat mirostat_tau mirostat_eta"
        )
        | {
            "max_new_tokens": "n_predict",
            "repetition_penalty": "repeat_penalty",
            "stop_strings": "stop",
            "repeat_last_n": ("repeat_last_n", _window),
            "dry_penalty_last_n": ("dry_penalty_last_n", _window),
            "logit_bias": ("logit_bias", lambda _, pairs: [[i, max(b, -1e30)] for i, b in pairs]),
        },
        _llama_cpp,
        greedy={"temperature": 0},
        reorders=True,
    ),
    "ctranslate2": Dialect(
        _same("repetition_penalty no_repeat_ngram_size")
        | {
            "max_new_tokens": "max_length",
            "min_new_tokens": "min_length",
            "temperature": "sampling_temperature",
            "top_k": "sampling_topk",
            "top_p": "sampling_topp",
            "eos_token_id": "end_token",
        },
        _ctranslate2,
        greedy={"top_k": 1},
    ),
    "internlm": Dialect(
        _same(
            "do_sample num_return_sequences num_beams temperature top_k top_p repetition_penalty "
            "length_penalty"
        )
        | {"max_new_tokens": ("max_length", lambda trace, steps: len(trace.prompt.ids) + steps)},
        _internlm,
    ),
}

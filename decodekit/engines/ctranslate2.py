"""CTranslate2: the arguments of a `Generator` or a `Translator`."""

from typing import Any

from decodekit.checks.values import several
from decodekit.engines.base import NEEDS_IDS, Engine, EngineKey, Unmodelled, names, same
from decodekit.engines.call import CodeCall, Expression, inline, lines, literal

_HISTORY_STAGES = names("repetition_penalty no_repeat_ngram_size bad_words_ids")
_BATCH_ONLY = {"beam_size", "length_penalty", "num_hypotheses"}
_FOLDER = "'ct2-model'"


def _read_ends(tokens: Any) -> Any:
    if any(isinstance(token, str) for token in several("it", tokens)):
        raise Unmodelled(f"it names tokens by their text. {NEEDS_IDS} eos_token_id")
    return tokens


def _read_bans(sequences: Any) -> None:
    if sequences:
        raise Unmodelled(f"it names tokens by their text. {NEEDS_IDS} bad_words_ids")


def _write_bans(words: Any, _: CodeCall) -> Expression:
    return Expression(f"[tokenizer.convert_ids_to_tokens(word) for word in {literal(words)}]")


def _adapt(call: CodeCall) -> None:
    values, trace = call.values, call.trace
    call.count_min_length_as_new()
    sees_prompt = {
        stage.parameters.get("penalize_prompt")
        for stage in trace.stages
        if stage.name in _HISTORY_STAGES
        and (stage.name != "bad_words_ids" or any(word[1:] for word in values["bad_words_ids"]))
    }
    values["bad_words_ids"] += tuple(zip(values.pop("suppress_tokens")))
    values["penalize_prompt"] = True in sees_prompt and not trace.prompt.source
    if not trace.prompt_ids:  # a logged reply, whose ids may be made up
        del values["eos_token_id"]
    call.fork_is_output = bool(sees_prompt or trace.prompt.source)
    if trace.settings.has_beams:
        call.notes.append(
            "ctranslate2 penalises and ends beams by its own rules: the best may differ."
        )
    if call.files.adapter:
        call.notes.append(f"merge the adapter {inline(call.files.adapter)} before converting.")
    if {"gguf_file", "subfolder"} & set(call.files.base.options):
        call.notes.append("the converter needs the model saved in a folder of its own.")


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    start = (
        f"import ctranslate2\nfrom transformers import AutoTokenizer\n\n{call.encoding()}"
        f"# Convert {inline(call.files.base)} with ct2-transformers-converter first.\n"
    )
    body = (
        _translation(call, arguments) if call.trace.prompt.source else _generation(call, arguments)
    )
    return f"{start}{body}print(tokenizer.decode(output, skip_special_tokens=True))\n"


def _add_to_lengths(arguments: dict[str, Any], count: int) -> None:
    """CTranslate2's lengths include any input tokens that it decodes step by step."""
    arguments["max_length"] += count
    if "min_length" in arguments:
        arguments["min_length"] += count


def _translation(call: CodeCall, arguments: dict[str, Any]) -> str:
    _add_to_lengths(arguments, len(call.fork))
    arguments = {"beam_size": 1, "max_input_length": 0, **arguments}
    arguments["max_decoding_length"] = arguments.pop("max_length")
    arguments["min_decoding_length"] = arguments.pop("min_length", 0)
    if call.fork:
        arguments["target_prefix"] = Expression(f"[tokenizer.convert_ids_to_tokens({call.fork})]")
    return (
        f"translator = ctranslate2.Translator({_FOLDER})\nresults = translator.translate_batch(\n"
        f"    [tokenizer.convert_ids_to_tokens(prompt)],\n{lines(arguments)})\n"
        "output = tokenizer.convert_tokens_to_ids(results[0].hypotheses[0])\n"
    )


def _generation(call: CodeCall, arguments: dict[str, Any]) -> str:
    """Its penalties see the input tokens only with `include_prompt_in_result`."""
    start, fork = f"generator = ctranslate2.Generator({_FOLDER})\n", call.fork
    added, kept = f" + {fork}" * bool(fork), f"{fork} + " * bool(fork)
    whole = arguments.pop("include_prompt_in_result", False)
    steps_through_input = whole or bool(fork and call.fork_is_output)
    if not steps_through_input and not _BATCH_ONLY & set(arguments):
        return (
            f"{start}steps = generator.generate_tokens(\n"
            f"    tokenizer.convert_ids_to_tokens(prompt{added}),\n{lines(arguments)})\n"
            f"output = {kept}[step.token_id for step in steps]\n"
        )
    result = f"output = {kept}results[0].sequences_ids[0]\n"
    if steps_through_input:
        before = len(call.trace.prompt_ids) - 1
        _add_to_lengths(arguments, before * whole + len(fork))
        if before and not whole:
            start += "fixed, prompt = prompt[:-1], prompt[-1:]\n"
            arguments["static_prompt"] = Expression("tokenizer.convert_ids_to_tokens(fixed)")
        result = (
            "output = results[0].sequences_ids[0]  # it starts with the prompt, less any BOS\n"
            "output = output[len(prompt) - (output[: len(prompt)] != prompt) :]\n"
        )
    return (
        f"{start}results = generator.generate_batch(\n"
        f"    [tokenizer.convert_ids_to_tokens(prompt{added})],\n"
        f"{lines(arguments | {'include_prompt_in_result': steps_through_input})})\n{result}"
    )


_SHARED = "repetition_penalty no_repeat_ngram_size length_penalty"

CTRANSLATE2 = Engine(
    "ctranslate2",
    "ctranslate2",
    same(_SHARED)
    | {
        "max_length": EngineKey("max_new_tokens"),
        "min_length": EngineKey("min_new_tokens"),
        "sampling_temperature": EngineKey("temperature"),
        "sampling_topk": EngineKey("top_k"),
        "sampling_topp": EngineKey("top_p"),
        "end_token": EngineKey("eos_token_id", _read_ends),
        "suppress_sequences": EngineKey("bad_words_ids", _read_bans, _write_bans),
        "beam_size": EngineKey("num_beams"),
        "num_hypotheses": EngineKey("num_return_sequences"),
        "include_prompt_in_result": EngineKey("penalize_prompt"),
    },
    ignored=names("max_batch_size batch_type asynchronous return_scores return_log_prob"),
    borrowed=names(f"{_SHARED} max_length min_length"),
    write=_write,
    adapt=_adapt,
    greedy={"top_k": 1},
    always_written=("eos_token_id",),  # it would know only the tokenizer's
    runs_encoders=True,
)

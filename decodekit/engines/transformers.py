"""transformers: generation_config.json, and the arguments of `generate`."""

from collections.abc import Mapping
from typing import Any

from decodekit.checks import limits
from decodekit.config.no_effect import NOT_MODELLED
from decodekit.engines.base import Engine, EngineKey, Unmodelled, names, off_when_empty, same
from decodekit.engines.call import CodeCall, Expression, inline, lines, stage_code


def _read_bias(value: Any) -> dict[Any, Any]:
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    single = {ids[0]: bias for ids, bias in pairs if len(ids) == 1}
    if any(len(ids) != 1 for ids, _ in pairs):
        raise Unmodelled("a bias on a sequence of several tokens is not modelled", single)
    return single


def _loading(call: CodeCall, auto: str) -> str:
    files = call.files
    options = {"dtype": files.dtype, **files.placement}
    if "device" in options:
        options["device_map"] = options.pop("device")
    code = f"model = {auto}.from_pretrained({inline(files.base, **options)})\n"
    if files.adapter and files.tokenizer == files.adapter:
        code += (
            "if len(tokenizer) > len(model.get_input_embeddings().weight):\n"
            "    model.resize_token_embeddings(len(tokenizer))\n"
        )
    if files.adapter:
        code += f"model = PeftModel.from_pretrained(model, {inline(files.adapter)})\n"
    return code


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    prompt, fork, files = call.trace.prompt, call.fork, call.files
    auto = "AutoModelForSeq2SeqLM" if prompt.source else "AutoModelForCausalLM"
    device = ", device=model.device" * bool(files.placement)
    if "stop_strings" in arguments:
        arguments["tokenizer"] = Expression("tokenizer")
    coded = (stage for stage in call.trace.settings.stages if stage_code(stage))
    if processors := [stage_code(stage) for stage in coded if stage.takes_ids_first]:
        arguments["logits_processor"] = processors
    if prompt.source and fork:
        start = [*prompt.ids, *fork]
        arguments["decoder_input_ids"] = Expression(f"torch.tensor([{start}]{device})")
    added = f" + {fork}" * bool(fork and not prompt.source)
    peft = "from peft import PeftModel\n" * bool(files.adapter)
    return (
        f"import torch\n{peft}from transformers import {auto}, AutoTokenizer\n\n"
        f"{call.encoding()}{_loading(call, auto)}ids = torch.tensor([prompt{added}]{device})\n"
        f"output = model.generate(\n    {'input_ids=' * bool(files.adapter)}ids,\n"
        f"    attention_mask=torch.ones_like(ids),\n{lines(arguments)})\n"
        f"print(tokenizer.decode(output[0, {1 if prompt.source else 'len(prompt)'}:], "
        "skip_special_tokens=True))\n"
    )


TRANSFORMERS = Engine(
    "transformers",
    "transformers",
    same(
        "do_sample num_return_sequences num_beams length_penalty early_stopping "
        "max_length min_new_tokens min_length temperature top_k top_p min_p typical_p "
        "epsilon_cutoff eta_cutoff top_h repetition_penalty no_repeat_ngram_size"
    )
    | {
        name: EngineKey(name, write=lambda items, _: items or None)
        for name in names(
            "eos_token_id stop_strings suppress_tokens begin_suppress_tokens bad_words_ids "
            "forced_eos_token_id"
        )
    }
    | {
        "max_new_tokens": EngineKey("max_new_tokens"),
        "forced_bos_token_id": EngineKey(
            "forced_bos_token_id", write=lambda ids, _: ids[0] if ids else None
        ),
        "sequence_bias": EngineKey(
            "logit_bias", _read_bias, lambda pairs, _: [[[i], bias] for i, bias in pairs] or None
        ),
    },
    unmodelled={name: (off,) for name, off in NOT_MODELLED.items() if name != "sequence_bias"}
    | {"diversity_penalty": (0,)}
    | off_when_empty(
        "forced_decoder_ids force_words_ids constraints dola_layers token_healing max_time"
    ),
    ignored=names(
        "_* transformers_version bos_token_id pad_token_id decoder_start_token_id use_cache "
        "cache_implementation cache_config max_cache_len return_legacy_cache output_* "
        "return_dict_in_generate remove_invalid_values low_memory compile_config disable_compile "
        "prefill_chunk_size is_assistant assistant_* num_assistant_* prompt_lookup_num_tokens "
        "max_matching_ngram_size target_lookbehind chat_format trust_remote_code"
    ),
    write=_write,
    no_limit={"max_new_tokens": limits.OPEN_ENDED_STEPS},
    runs_encoders=True,
)

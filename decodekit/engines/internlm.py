"""InternLM: the arguments of its `SequenceGenerator`."""

from typing import Any

from decodekit.engines.base import Engine, same
from decodekit.engines.call import CodeCall, inline, lines


def _adapt(call: CodeCall) -> None:
    call.values["max_length"] = call.input_length + call.values.pop("max_new_tokens")
    if call.fork:
        call.notes.append("internlm's rules for the first token apply to the one after the fork.")
    if call.files.adapter:
        call.notes.append(f"the generator needs the adapter {inline(call.files.adapter)}.")


def _write(call: CodeCall, arguments: dict[str, Any]) -> str:
    return (
        "import torch\n\n# generator is a SequenceGenerator: InternLM's, or decodekit's\n"
        f"{call.chat_comment}output = generator.generate(\n    torch.tensor([{call.ids}]),\n"
        f"{lines(arguments)})\n"
    )


INTERNLM = Engine(
    "internlm",
    "internlm",
    same(
        "do_sample num_return_sequences num_beams temperature top_k top_p repetition_penalty "
        "length_penalty max_length"
    ),
    write=_write,
    adapt=_adapt,
)

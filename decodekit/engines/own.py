"""decodekit itself: the call that gives the same trace."""

from typing import Any

from decodekit.backends.server.llama import LlamaModel
from decodekit.backends.server.model import ServerModel
from decodekit.config.plan import waits
from decodekit.config.settings import ARGUMENT, IMPORTED, MODEL_CONFIG, Settings
from decodekit.engines.call import Expression, as_written, inline, lines, literal
from decodekit.engines.weights import Location, ModelFiles
from decodekit.trace import Trace


def write(trace: Trace, files: ModelFiles, ending: str | None = None) -> str:
    """`ending` takes the place of the call to `generate`."""
    ending = ending or f"trace = {call('generate', trace)}\nprint(trace.text)\n"
    return f"import decodekit as dk\n\n{loading(trace, files)}{ending}"


def call(function: str, trace: Trace, model: str = "model", **more: Any) -> str:
    """A call of `dk.generate`, or of another function that takes a model, a prompt and settings."""
    prompt, values = trace.prompt.given or trace.prompt_ids, more | _values(trace.settings)
    return f"dk.{function}(\n    {model},\n    {literal(prompt)},\n{lines(values)})"


def loading(trace: Trace, files: ModelFiles, name: str = "model") -> str:
    """Lines that leave the trace's model in a variable. Empty for a user's own kind of model."""
    model = trace.model
    if isinstance(model, ServerModel):
        own = isinstance(model, LlamaModel) and not hasattr(model.vocabulary, "tokenizer")
        named = {} if own else {"tokenizer": files.tokenizer.name}
        server = inline(Location(model.url, named), model=files.base.name)
        return f"{name} = dk.connect({server})  # add api_key=... if it asks for one\n"
    backend = model.backend if model else "torch"
    if backend not in ("torch", "onnx"):
        return ""
    options: dict[str, Any] = {"backend": backend} if backend == "onnx" else {}
    at = files.adapter or files.base
    if files.tokenizer not in (at, files.base):
        options["tokenizer"] = Expression(
            f"AutoTokenizer.from_pretrained({inline(files.tokenizer)})"
        )
    if files.dtype != "float32" or files.placement:
        options["dtype"] = files.dtype
    imports = "from transformers import AutoTokenizer\n" * ("tokenizer" in options)
    return f"{imports}{name} = dk.load({inline(at, **options | files.placement)})\n"


def _values(settings: Settings) -> dict[str, Any]:
    base = Settings(settings.preset)
    values = {"preset": settings.preset} if settings.preset else {}
    for name, value in settings.effective().items():
        origin = settings.origin(name)
        chosen = origin == ARGUMENT and value != getattr(base, name)
        chosen |= origin == IMPORTED and not waits(settings, name)
        # The config may have been changed in memory, so a fresh load cannot be left to supply it.
        unused = name == "max_length" and settings.max_new_tokens
        chosen |= origin == MODEL_CONFIG and name != "eos_token_id" and not unused
        # A neutral argument may be there to override the model's config.
        overrides = name in settings.given and (
            name in settings.inherited or name == "eos_token_id"
        )
        if (chosen or overrides or name == "seed") and name != "stages":
            values[name] = as_written(name, value)
    if stages := as_written("stages", settings.stages):
        values["stages"] = stages
    return values

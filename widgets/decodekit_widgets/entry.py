"""`explore` and `show`."""

import sys
from os import PathLike, fspath
from typing import Any

from decodekit.analysis.compare import Comparison
from decodekit.draw.noise import new_seed
from decodekit.loading import DEFAULT_MODEL
from decodekit.models.base import Model
from decodekit.prompts import _normalised as normalise_prompt
from decodekit.settings import Settings
from decodekit.trace import Trace
from decodekit_widgets.explorer import Explorer
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.request import NEW_TOKENS, Request
from decodekit_widgets.shelf import Source
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.page import summary
from decodekit_widgets.views.scene import checked, scene_of

DEFAULT_PROMPT = "The lighthouse keeper opened the door and saw"


def explore(
    model: Model | Trace | str | PathLike[str] = DEFAULT_MODEL,
    prompt: Any = None,
    settings: Settings | None = None,
    *,
    threads: bool | None = None,
    **values: Any,
) -> Explorer:
    """Open the explorer on a model or its name, or carry on from a trace.

    With `threads=False` each change is answered before its callback returns. That is the default
    in Colab, which shows no updates from other threads.
    """
    recorded, own = None, None
    if isinstance(model, Trace):
        recorded, own = checked(model), model.model
        source = Source.of(own) if own else Source(model.model_name)
        request = Request(source, model.prompt, model.settings)
    elif isinstance(model, Model | str | PathLike):
        own = model if isinstance(model, Model) else None
        source = Source.of(model) if isinstance(model, Model) else Source(fspath(model))
        request = Request(source, DEFAULT_PROMPT, Settings(max_new_tokens=NEW_TOKENS))
    else:
        raise ValueError(
            f"explore takes a model, its name or a Trace, not {type(model).__name__}. "
            "Wrap a transformers model with dk.load(hf_model, tokenizer)."
        )
    known = recorded and (request, recorded)
    merged = Settings.merge(settings or request.settings, values)
    if merged.max_new_tokens is None and merged.max_length is None and not recorded:
        merged = merged.replace(max_new_tokens=NEW_TOKENS)
    request = Request(
        source,
        request.prompt if prompt is None else normalise_prompt(prompt),
        merged.replace(seed=new_seed()) if merged.seed is None else merged,
    )
    threaded = "google.colab" not in sys.modules if threads is None else threads
    explorer = Explorer(request, own, known, threaded)
    explorer.close_earlier_runs()
    return explorer


def show(trace: Trace | Comparison) -> Viewer:
    """Inspect a trace or a comparison step by step. No model is needed."""
    scene, inspector = scene_of(trace), Inspector()
    inspector.present(scene, summary(scene.trace))
    viewer = Viewer(inspector)
    viewer.close_earlier_runs()
    return viewer

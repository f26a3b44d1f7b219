"""`explore` and `show`."""

import sys
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Unpack
from warnings import warn

import pandas as pd

from decodekit.analysis.compare import Comparison
from decodekit.analysis.futures.tree import Futures
from decodekit.analysis.replay import is_reported
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.models.loading import DEFAULT_MODEL
from decodekit.models.server.connecting import is_url
from decodekit.trace import Trace
from decodekit_widgets.explorer import Explorer, checked_look_ahead
from decodekit_widgets.inspector import Inspector
from decodekit_widgets.session.models import ModelSource
from decodekit_widgets.session.request import NEW_TOKENS, Request
from decodekit_widgets.session.results import Result
from decodekit_widgets.session.session import Session
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.viewer import Viewer
from decodekit_widgets.views.scene import Scene, Status, checked, scene_of

DEFAULT_PROMPT = "The lighthouse keeper opened the door and saw"


def explore(
    model: Model | Trace | str | PathLike[str] = DEFAULT_MODEL,
    prompt: Any = None,
    settings: Settings | None = None,
    *,
    threads: bool | None = None,
    look_ahead: bool | None = None,
    **values: Unpack[Keywords],
) -> Explorer:
    """Open the explorer on a model or its name, or carry on from a trace.

    With `threads=False` each change is answered before its callback returns. That is the default
    in Colab, which shows no updates from other threads.

    While idle, the explorer works out the sliders' next notches. `look_ahead=False` stops that,
    and is the default for a server. It needs threads.
    """
    recorded, own = None, None
    if isinstance(model, Trace):
        own = checked(model).model
        # A file must not choose whom we call. A name that a server reported is never loaded.
        if not own and is_url(model.model_name) and not is_reported(model.model_name):
            raise ValueError("This trace names a URL. Connect, and pass trace.with_model(model).")
        source = ModelSource.of(own) if own else ModelSource(model.model_name)
        request = Request(source, model.prompt, model.settings)
        recorded = Result(request, Scene(model))
    elif isinstance(model, Model):
        own, request = model, Request(ModelSource.of(model), DEFAULT_PROMPT, Settings())
    elif isinstance(model, str | PathLike):
        request = Request(ModelSource.named(fspath(model)), DEFAULT_PROMPT, Settings())
    else:
        raise ValueError(
            f"explore takes a model, its name or a Trace, not {type(model).__name__}. "
            "Wrap a transformers model with dk.load(hf_model, tokenizer)."
        )
    if prompt is not None:
        request = request.with_prompt(prompt)
    merged = Settings.merge(settings or request.settings, values)
    if merged.max_new_tokens is None and "max_length" not in merged.given and not recorded:
        merged = merged.replace(max_new_tokens=NEW_TOKENS)
    request = replace(request, settings=merged).with_settings({})  # which picks a seed
    threads = _has_threads() if threads is None else threads
    session = Session(request, own, recorded, threads, checked_look_ahead(look_ahead, threads))
    for note in session.check_recorded():
        warn(note, stacklevel=2)
    explorer = Explorer(session, threads)
    explorer.close_earlier_runs()
    return explorer


def show(trace: Trace | Comparison | Futures, *, pivots: pd.DataFrame | None = None) -> Viewer:
    """Inspect a trace, a comparison or a tree of futures. A trace needs no model.

    `pivots`, from `dk.pivots`, shades each token by how much it changed the outcome.
    """
    shown = Shown(scene_of(trace, pivots))
    viewer = Viewer(shown, Inspector(shown), _has_threads())
    shown.report(Status())
    viewer.close_earlier_runs()
    return viewer


def _has_threads() -> bool:
    return "google.colab" not in sys.modules

"""`explore` and `show`."""

import sys
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any, Unpack, overload
from warnings import warn

import pandas as pd

from decodekit.analysis.compare import Comparison
from decodekit.analysis.fidelity.report import ModelReport
from decodekit.analysis.futures.tree import Futures
from decodekit.backends.loading import DEFAULT_MODEL
from decodekit.backends.server.connecting import is_url
from decodekit.backends.server.model import LOGGED, SERVED
from decodekit.config.options import Keywords
from decodekit.config.settings import Settings
from decodekit.models.base import Model
from decodekit.recorders.logs.log import Log
from decodekit.trace import Trace
from decodekit_widgets.display import NotebookCell
from decodekit_widgets.explorer import Explorer, checked_look_ahead
from decodekit_widgets.report_viewer import ReportViewer
from decodekit_widgets.session.results import Result
from decodekit_widgets.session.session import Session
from decodekit_widgets.state.own_stages import own_sliders
from decodekit_widgets.state.saving import from_data, opening_state
from decodekit_widgets.state.source import ModelSource
from decodekit_widgets.state.state import State
from decodekit_widgets.triage import Triage
from decodekit_widgets.viewer import Viewer, viewer_of
from decodekit_widgets.views.scene import Scene, checked

DEFAULT_PROMPT = "The lighthouse keeper opened the door and saw"


def explore(
    model: Model | Trace | str | PathLike[str] = DEFAULT_MODEL,
    prompt: Any = None,
    settings: Settings | None = None,
    *,
    threads: bool | None = None,
    look_ahead: bool | None = None,
    state: Mapping[str, Any] | None = None,
    **values: Unpack[Keywords],
) -> Explorer:
    """Open the explorer on a model or its name, or carry on from a trace.

    With `threads=False` each change is answered before its callback returns. That is the default
    in Colab, which shows no updates from other threads.

    While idle, the explorer works out the sliders' next notches. `look_ahead=False` stops that,
    and is the default for a server. It needs threads.

    `state` is for the call that a snapshot shows: the tab, other forks, side B and so on.
    """
    return _explorer(model, prompt, settings, values, threads, look_ahead, state)


def _explorer(
    model: Model | Trace | str | PathLike[str],
    prompt: Any = None,
    settings: Settings | None = None,
    values: Mapping[str, Any] | None = None,
    threads: bool | None = None,
    look_ahead: bool | None = None,
    state: Mapping[str, Any] | None = None,
    cell: NotebookCell | None = None,
) -> Explorer:
    recorded, own = None, None
    if isinstance(model, Trace):
        own = checked(model).model
        # A file must not choose whom we call. `load` refuses a name with these endings.
        if not own and is_url(model.model_name) and not model.model_name.endswith((SERVED, LOGGED)):
            raise ValueError("This trace names a URL. Connect, and pass trace.with_model(model).")
        source = ModelSource.of(own) if own else ModelSource(model.model_name)
        base = State.of(source, model.prompt, model.settings)
        recorded = Result(base, Scene(model))
    elif isinstance(model, Model):
        own, base = model, State(ModelSource.of(model)).with_prompt(DEFAULT_PROMPT)
    elif isinstance(model, str | PathLike):
        base = State(ModelSource.named(fspath(model))).with_prompt(DEFAULT_PROMPT)
    else:
        raise ValueError(
            f"explore takes a model, its name or a Trace, not {type(model).__name__}. "
            "Wrap a transformers model with dk.load(hf_model, tokenizer)."
        )
    first = opening_state(base, prompt, settings, values or {}, has_length=bool(recorded))
    first = first if state is None else from_data(state, first)
    own_sliders(first.choices)  # an unsound range is an error of this call
    threads = _has_threads() if threads is None else threads
    session = Session(first, own, recorded, threads, checked_look_ahead(look_ahead, threads))
    for note in session.check_recorded():
        warn(note, stacklevel=3)
    return Explorer(session, threads, cell)


@overload
def show(trace: Log) -> Triage: ...
@overload
def show(trace: ModelReport) -> ReportViewer: ...
@overload
def show(trace: Trace | Comparison | Futures, *, pivots: pd.DataFrame | None = None) -> Viewer: ...
def show(
    trace: Trace | Comparison | Futures | Log | ModelReport, *, pivots: pd.DataFrame | None = None
) -> Viewer | Triage | ReportViewer:
    """Inspect a trace, a comparison, a tree of futures, a log, or a report on two models.

    `pivots`, from `dk.pivots`, shades each token by how much it changed the outcome.
    """
    if isinstance(trace, Log):
        return Triage(trace, lambda reply, cell: _explorer(reply, cell=cell))
    if isinstance(trace, ModelReport):
        return ReportViewer(trace, _has_threads())
    return viewer_of(trace, pivots, _has_threads())


def _has_threads() -> bool:
    return "google.colab" not in sys.modules

"""Sliders whose value may lie between the notches, or beyond the track."""

from typing import Any

import ipywidgets as w
import traitlets

from decodekit.config.options import Slider


def _nearest_notch(value: float, slider: w.DOMWidget) -> float:
    """All that the browser is told, because it would round any other value and send that back."""
    steps = round((min(max(value, slider.min), slider.max) - slider.min) / slider.step)
    return round(slider.min + steps * slider.step, 10)


class FloatTrack(w.FloatSlider):
    value = traitlets.CFloat().tag(sync=True, to_json=_nearest_notch)

    @traitlets.validate("value")
    def _validate_value(self, proposal: Any) -> float:
        return proposal["value"]


class IntTrack(w.IntSlider):
    value = traitlets.CInt().tag(sync=True, to_json=_nearest_notch)

    @traitlets.validate("value")
    def _validate_value(self, proposal: Any) -> int:
        return proposal["value"]


def track(spec: Slider, **options: Any) -> w.DOMWidget:
    kind = IntTrack if isinstance(spec.step, int) else FloatTrack
    limits = {"min": spec.low, "max": spec.high, "step": spec.step}
    return kind(spec.low, description=spec.label, readout=False, **limits, **options)

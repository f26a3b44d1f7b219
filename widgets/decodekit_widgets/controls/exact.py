"""Number controls whose exact value stays in the kernel.

A page rounds the numbers that it is given, and sends the result back as if a person had chosen it.
So it is given only what it cannot round: the count of a slider's notch, and a number's text.
"""

from typing import Any

import ipywidgets as w
import traitlets

from decodekit.config.options import Slider


def _notch(value: float, track: "Track") -> int:
    return round((min(max(value, track.min), track.max) - track.min) / track.step)


def _value(notch: int, track: "Track") -> float:
    is_unmoved = notch == _notch(track.value, track)
    return track.value if is_unmoved else round(track.min + notch * track.step, 10)


class Track(w.IntSlider):
    """A slider whose value may lie between its notches, or beyond its ends."""

    value = traitlets.Any(0).tag(sync=True, to_json=_notch, from_json=_value)
    min = traitlets.Any(0, read_only=True).tag(sync=True, to_json=_notch)
    max = traitlets.Any(1, read_only=True).tag(sync=True, to_json=_notch)
    step = traitlets.Any(1, read_only=True).tag(sync=True, to_json=lambda *_: 1)

    def __init__(self, spec: Slider, **options: Any) -> None:
        for name, value in (("min", spec.low), ("max", spec.high), ("step", spec.step)):
            self.set_trait(name, value)
        super().__init__(spec.low, description=spec.label, readout=False, **options)

    @traitlets.validate("value", "min", "max")
    def _validate_value(self, proposal: Any) -> float:
        return proposal["value"]

    _validate_min = _validate_max = None  # IntSlider's own would clamp the value


class NumberBox(w.Text):
    """Code reads and writes a whole number. The page shows it as text, with all its digits."""

    value = traitlets.Any("").tag(sync=True, to_json=lambda value, _: str(value))

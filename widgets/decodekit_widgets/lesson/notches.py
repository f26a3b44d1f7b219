"""The values that a slider gets if its author gave only its name."""

from typing import Any

from decodekit.config.options import OPTIONS
from decodekit.config.settings import Settings
from decodekit_widgets.session.knobs import SLIDERS, notches
from decodekit_widgets.state.own_stages import own_sliders

# Evenly spaced values would miss the range in which these settings are used.
_USUAL: dict[str, tuple[float, ...]] = {
    "temperature": (*(tenths / 10 for tenths in range(17)), 1.8, 2.0),
    "top_k": (1, 2, 3, 5, 10, 20, 40, 100, 0),
    "top_p": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 1.0),
    "min_p": (0.0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5),
    "repetition_penalty": (1.0, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0),
    "no_repeat_ngram_size": (0, 1, 2, 3, 4, 6),
    "num_beams": (2, 3, 4, 5, 6, 8),
    "length_penalty": (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0),
    "num_return_sequences": (1, 2, 3, 4),
    "max_new_tokens": (4, 8, 12, 16, 24, 32, 48),
    "seed": (0, 1, 2, 3, 4),
}


def usual_values(name: str, settings: Settings) -> list[Any]:
    """From one end of the slider to the other."""
    if name in _USUAL:
        return list(_USUAL[name])
    if slider := (SLIDERS | own_sliders(settings)).get(name):
        return notches(slider)
    raise ValueError(
        f"{name} has no usual values. List them: export_html(..., sliders={{{name!r}: [...]}})."
    )


def thinned(name: str, values: list[float], count: int, own: Any) -> list[float]:
    """`count` of the values, among them the trace's own and the one that does nothing."""

    def place(value: float) -> float:
        return float("inf") if name == "top_k" and value <= 0 else value  # off keeps every token

    last = len(values) - 1
    chosen = list({values[round(i * last / (count - 1))] for i in range(count)})
    neutral = OPTIONS[name].default if name in OPTIONS else None
    required = {value for value in values if value == neutral} | ({own} - {None})
    for value in required - set(chosen):
        spare = [other for other in sorted(chosen, key=place)[1:-1] if other not in required]
        if spare and len(chosen) >= count:
            chosen.remove(min(spare, key=lambda other: abs(other - value)))
        chosen.append(value)
    return sorted(chosen, key=place)

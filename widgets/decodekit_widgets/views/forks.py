"""A button for the original text, and one for each fork from it."""

from collections.abc import Sequence

from markupsafe import Markup

from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.views.markup import render

_TAIL = 24  # tokens in a tooltip


def forks(
    forced: Sequence[tuple[int, ...]],
    chosen: tuple[int, ...],
    vocabulary: Vocabulary | None,
    pasted: bool | None,  # whether a pasted output is on show, if there is one
) -> Markup:
    """They are drawn from the state, so a fork that has no result can still be left."""

    def spelled(ids: tuple[int, ...]) -> str:
        is_known = vocabulary and max(ids) < vocabulary.size
        return "".join(map(vocabulary.label, ids)) if vocabulary and is_known else ""

    items = [(ids, spelled(ids[-1:]), spelled(ids[-_TAIL:]).replace("·", " ")) for ids in forced]
    return render("forks", items=items, chosen=chosen, pasted=pasted)

"""Work from a cell's earlier runs, and the buttons that restore it."""

from typing import NamedTuple

from markupsafe import Markup

from decodekit_widgets.views.markup import render


class Offer(NamedTuple):
    tag: str
    time: str
    problem: str  # why it cannot be restored
    prompt: str = ""
    facts: str = ""
    needs: str = ""  # what restoring all of it would load or connect to
    can_load: bool = False


def offers(items: list[Offer]) -> Markup:
    return render("offers", items=items)

"""Speculative decoding's rounds along the text."""

from markupsafe import Markup

from decodekit.trace import Trace
from decodekit_widgets.views.markup import render

_MOST_ROUNDS = 400


def drafts(trace: Trace) -> Markup:
    if not (rounds := trace.draft_rounds):
        return Markup()
    ids, label = trace.token_ids, trace.vocabulary.label
    shown = []
    for each in rounds[:_MOST_ROUNDS]:
        facts = list(
            zip(map(label, each.token_ids), each.target_probs, each.draft_probs, strict=True)
        )
        own = ids[each.step + each.accepted :][:1]
        shown.append(
            (each.step, facts[: each.accepted], facts[each.accepted :], list(map(label, own)))
        )
    return render(
        "drafts",
        rounds=shown,
        count=len(rounds),
        accepted=sum(each.accepted for each in rounds),
        drafted=sum(len(each.token_ids) for each in rounds),
        tokens=len(ids),
    )

"""What speculative decoding proposed, in a recorded call."""

from typing import NamedTuple


class DraftRound(NamedTuple):
    """One pass of the target. It keeps the first `accepted` drafts, and adds a token of its own."""

    step: int  # of its first token
    token_ids: tuple[int, ...]
    accepted: int
    target_probs: tuple[float, ...]  # of each drafted token, after the call's processors
    draft_probs: tuple[float, ...]  # NaN where no model made the draft, as in prompt lookup

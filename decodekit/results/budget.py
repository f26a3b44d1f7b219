"""Keep a trace within `max_trace_bytes`."""

from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.logits import TOP_ENTRIES, TOP_ROW_BYTES
from decodekit.results.step import Step


class TraceBudget:
    """A run's usual observer: it keeps steps whole while there is room, and then compact."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.left = plan, plan.settings.max_trace_bytes

    def __call__(self, step: Step, scores: list[Tensor]) -> Step:
        logits, copies = scores[0], 1 + len(step.effects)
        # Room is kept for every later step in its compact form.
        later = (self.plan.max_steps - step.index - 1) * self.plan.settings.max_rows
        needed = copies * (logits.nbytes + later * TOP_ROW_BYTES)
        whole = logits.shape[-1] <= 3 * TOP_ENTRIES or needed <= self.left
        self.left -= copies * (logits.nbytes if whole else len(logits) * TOP_ROW_BYTES)
        return step if whole else step.compacted()

"""Beam search that takes another engine's word for which candidates go on."""

from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.results.step import Candidate, Fate, Sequence
from decodekit.search.base import Outcome, Pick
from decodekit.search.beams import BeamSearch
from decodekit.tokens.prefix import Prompt


class RecordedBeams(BeamSearch):
    """Sums alone cannot tell: ties fall either way, and some versions rank draws as drawn."""

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        self.dropped: set[Pick] = set()  # this step's picks that the next step does not extend
        self.ended: tuple[Sequence, ...] = ()  # every finished hypothesis, evicted ones too

    def settle(self, picks: list[Pick], scores: Tensor, logits: Tensor) -> Outcome:
        """`picks` come in the engine's order, in which only the first `width` may finish."""
        weighed = zip(picks, self.weigh(picks, scores, logits), strict=True)
        ranked = [
            (pick, self.extend(pick, raw, total), logprob)
            for pick, (raw, logprob, total) in sorted(weighed, key=lambda pair: -pair[1][2])
        ]
        live = [b for pick, b, _ in ranked if not (pick.stop or pick in self.dropped)][: self.width]
        end_line = ranked[: self.width][-1][1].prefix.total
        line = live[-1].prefix.total if live else end_line
        kept, candidates, pool = {branch.prefix for branch in live}, [], list(self.pool)
        for pick, branch, logprob in ranked:
            fate: Fate = "kept" if branch.prefix in kept else "pruned"
            if pick.stop and pick in picks[: self.width]:
                fate = "finished"
                pool.append(self._scored(branch))
            margin = branch.prefix.total - (end_line if pick.stop else line)
            explains = margin <= 0 if fate == "pruned" else margin >= 0
            candidates.append(Candidate(branch.prefix, logprob, fate, margin if explains else None))
        self.ended += tuple(pool[len(self.pool) :])
        pool.sort(key=lambda sequence: -sequence.score)
        self.pool = pool[: self.width]
        self.live = live if live and not self._hopeless(live[0], ranked[0][1]) else []
        return Outcome(
            tuple(candidates), self.agreed_text(), line, tuple(self.pool), tuple(pool[self.width :])
        )

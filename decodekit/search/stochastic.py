"""Stochastic beam search: sequences sampled without replacement (Kool et al., 2019).

Every sequence has a key, its log-probability plus Gumbel noise, and a prefix's key is the
highest among its completions. Keeping the best keys therefore finds the best complete ones.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from decodekit.config.plan import Plan
from decodekit.draw.noise import gumbel
from decodekit.results.step import Candidate, Fate, Sequence
from decodekit.search.base import Outcome, Pick, Weight
from decodekit.search.beams import Beams, best_picks
from decodekit.search.sampling import survivors
from decodekit.stages.base import REMOVED, Ranking
from decodekit.tokens.prefix import Prefix, Prompt


class StochasticBeamSearch(Beams):
    weighs_all_survivors = True

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        self.keys: dict[Prefix, float] = {self.live[0].prefix: 0.0}
        self.proposed: list[float] = []  # the keys of the latest picks

    def propose(self, scores: Tensor, shortlist: Ranking | None) -> list[Pick]:
        # A row with no token left is NaN after log_softmax, which would hide the other rows.
        ids, sums = survivors(self.sums(scores.log_softmax(-1).where(scores > REMOVED, REMOVED)))
        free = sums + gumbel(self.plan.seed, self.samples, self.position, ids)
        parent = free.new_tensor([[self.keys[branch.prefix]] for branch in self.live])
        # Shift the children so that the best of them has its parent's key, in a stable form.
        gap = parent - free + (-(free - free.amax(-1, keepdim=True)).expm1()).log()
        keys = torch.where(sums > REMOVED, parent - softplus(gap), REMOVED)
        picks = best_picks(keys, 2 * self.width, ids)
        columns = torch.searchsorted(ids, ids.new_tensor([pick.token_id for pick in picks]))
        self.proposed = keys[[pick.row for pick in picks], columns].tolist()
        return picks

    def settle(self, picks: list[Pick], weights: list[Weight]) -> Outcome:
        branches = [self.extend(p, w) for p, w in zip(picks, weights, strict=True)]
        keys = {sequence.prefix: self.keys[sequence.prefix] for sequence in self.pool}
        # A forced token was not proposed, and keeps the root's key.
        keys |= zip((b.prefix for b in branches), self.proposed or [0.0], strict=True)
        self.keys = dict(sorted(keys.items(), key=lambda item: -item[1])[: self.width])
        line, candidates, pool = min(self.keys.values()), [], list(self.pool)
        for branch, (_, logprob, total) in zip(branches, weights, strict=True):
            fate: Fate = "kept" if branch.prefix in self.keys else "pruned"
            if fate == "kept" and branch.finish_reason:
                fate = "finished"
                pool.append(branch.sequence(total))
            candidates.append(Candidate(branch.prefix, logprob, fate, keys[branch.prefix] - line))
        self.live = [b for b in branches if b.prefix in self.keys and not b.finish_reason]
        self.pool = self._in_draw_order([s for s in pool if s.prefix in self.keys])
        evicted = tuple(s for s in pool if s.prefix not in self.keys)
        return Outcome(tuple(candidates), self.agreed_text(), None, tuple(self.pool), evicted)

    def sequences(self) -> list[Sequence]:
        running = [branch.sequence(branch.prefix.total) for branch in self.live]
        return self._in_draw_order(self.pool + running)[: self.settings.num_return_sequences]

    def _in_draw_order(self, sequences: list[Sequence]) -> list[Sequence]:
        return sorted(sequences, key=lambda sequence: -self.keys[sequence.prefix])

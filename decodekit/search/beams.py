"""Beam search, with or without sampling."""

from os.path import commonprefix

import torch
from torch import Tensor

from decodekit.config.plan import Plan
from decodekit.draw.noise import gumbel
from decodekit.results.step import Candidate, Fate, Sequence
from decodekit.search.base import Branch, Outcome, Pick, Search, Weight
from decodekit.search.sampling import survivors
from decodekit.stages.base import REMOVED, Ranking
from decodekit.stages.ranking import top
from decodekit.tokens.prefix import Prompt


def best_picks(keys: Tensor, count: int, ids: Tensor | None = None) -> list[Pick]:
    """The highest finite keys [rows, n] across all rows. `ids` [n] gives the columns' tokens."""
    # Each row first, which runs in parallel, and then the rows' winners.
    values, columns = top(keys, count)
    best, at = values.flatten().topk(min(count, values.numel()))
    tokens = columns.flatten()[at] if ids is None else ids[columns.flatten()[at]]
    found = torch.stack([at // values.shape[-1], tokens, best > REMOVED], 1).tolist()
    return [Pick(row, token_id) for row, token_id, alive in found if alive]


class Beams(Search):
    """Live beams, a pool of finished ones, and a stream of the text that they all agree on."""

    needs_every_row = False

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        self.width: int = self.settings.num_beams
        self.pool: list[Sequence] = []
        self.streamed = 0

    def sums(self, logprobs: Tensor) -> Tensor:
        return logprobs + logprobs.new_tensor([[branch.prefix.total] for branch in self.live])

    def give_up(self, favourites: list[Pick], weights: list[Weight]) -> Outcome | None:
        """The finished beams are the result. The step shows what the model wanted for the rest."""
        if not self.pool:
            return None
        weighed = sorted(zip(favourites, weights, strict=True), key=lambda pair: -pair[1].total)
        lost = [Candidate(self.extend(p, w).prefix, w.final, "pruned") for p, w in weighed]
        self.live = []
        return Outcome(tuple(lost), self.agreed_text(), None, tuple(self.pool))

    def agreed_text(self) -> dict[int, str]:
        texts = [branch.text.released for branch in self.live]
        texts += [sequence.text for sequence in (self.pool if self.live else self.pool[:1])]
        new = commonprefix([text[self.streamed :] for text in texts])  # noqa: RUF071
        self.streamed += len(new)
        return {0: new} if new else {}


class BeamSearch(Beams):
    normalises = False

    def propose(self, scores: Tensor, shortlist: Ranking | None) -> list[Pick]:
        # Enough that `width` can go on even if every beam offers every EOS id.
        count = max(2, 1 + len(self.settings.eos_token_id)) * self.width
        if not self.settings.sampling:
            return best_picks(self.sums(scores), count)
        ids, sums = survivors(self.sums(scores))
        perturbed = sums + gumbel(self.plan.seed, self.samples, self.position, ids)
        if not self.settings.engine.beam_rules.draws_per_beam:
            return best_picks(perturbed, count, ids)
        draws = self.width + 1 if self.position else self.width
        drawn = perturbed.topk(min(draws, len(ids))).indices
        only_drawn = torch.full_like(sums, REMOVED).scatter_(-1, drawn, sums.gather(-1, drawn))
        return best_picks(only_drawn, count, ids)

    def may_finish(self, picks: list[Pick], ranked: list[Pick]) -> list[Pick]:
        """An ending only counts among the best `width` of all."""
        return ranked[: self.width]

    def settle(self, picks: list[Pick], weights: list[Weight]) -> Outcome:
        weighed = sorted(zip(picks, weights, strict=True), key=lambda pair: -pair[1].total)
        ranked = [(pick, self.extend(pick, weight), weight.final) for pick, weight in weighed]
        live = [b for pick, b, _ in ranked if not (b.finish_reason or pick.dropped)][: self.width]
        finishers = set(self.may_finish(picks, [pick for pick, _ in weighed]))
        end_line = ranked[: self.width][-1][1].prefix.total
        line = live[-1].prefix.total if live else end_line
        kept, candidates, pool = {branch.prefix for branch in live}, [], list(self.pool)
        for pick, branch, logprob in ranked:
            fate: Fate = "kept" if branch.prefix in kept else "pruned"
            if branch.finish_reason and pick in finishers:
                fate = "finished"
                pool.append(self._scored(branch))
            margin = branch.prefix.total - (end_line if branch.finish_reason else line)
            candidates.append(Candidate(branch.prefix, logprob, fate, margin))
        pool.sort(key=lambda sequence: -sequence.score)
        self.pool = pool[: self.width]
        self.live = live if live and not self._hopeless(live[0], ranked[0][1]) else []
        return Outcome(
            tuple(candidates), self.agreed_text(), line, tuple(self.pool), tuple(pool[self.width :])
        )

    def sequences(self) -> list[Sequence]:
        everything = self.pool + [self._scored(branch) for branch in self.live]
        everything.sort(key=lambda sequence: -sequence.score)
        return everything[: self.settings.num_return_sequences]

    def _scored(self, branch: Branch) -> Sequence:
        prefix, rules = branch.prefix, self.settings.engine.beam_rules
        length = max(prefix.length - 1 if rules.length_counts_prompt else prefix.position, 1)
        return branch.sequence(prefix.total / length**self.settings.length_penalty, length)

    def _hopeless(self, best_live: Branch, best_of_all: Branch) -> bool:
        """Whether the pool is full and no running beam is expected to enter it."""
        mode, alpha = self.settings.early_stopping, self.settings.length_penalty
        if len(self.pool) < self.width:
            return False
        if mode is True:
            return True
        if self.settings.engine.beam_rules.stop_bound_at_limit:
            best = best_of_all.prefix
            length = len(best.prompt.ids) + self.plan.max_steps - 1
        else:
            best = best_live.prefix
            length = self.plan.max_steps if mode == "never" and alpha > 0 else best.position
        return bool(best.total / length**alpha <= self.pool[-1].score)

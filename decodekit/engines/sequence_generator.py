"""InternLM's call signature and output shapes, over the one loop and the `internlm` preset."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from decodekit.checks.values import Number, plain, token_ids
from decodekit.config.settings import Settings
from decodekit.loop import Run, drive
from decodekit.models.base import Model
from decodekit.models.prompts import id_list
from decodekit.trace import Trace


class SequenceGenerator:
    """After a call, `traces` holds the record of each row."""

    def __init__(
        self,
        decoder: Model,
        eos_token_id: int | Sequence[int] | None,
        pad_token_id: int,
        bos_token_id: int,
        additional_eos_token_list: Sequence[int] | None = None,
        add_eos_when_return: bool = False,
    ) -> None:
        own = () if eos_token_id is None else token_ids("eos_token_id", eos_token_id)
        more = () if additional_eos_token_list is None else additional_eos_token_list
        self.eos_token_id = own + token_ids("additional_eos_token_list", more)
        self.decoder, self.bos_token_id = decoder, plain(bos_token_id)
        self.pad_token_id = Number(whole=True)("pad_token_id", pad_token_id)
        self.add_eos_when_return = add_eos_when_return
        self.traces: list[Trace] = []

    def generate(
        self,
        tokens: Any,
        num_return_sequences: int = 1,
        max_length: int = 20,
        num_beams: int = 1,
        do_sample: bool = True,
        temperature: float = 1.0,
        top_k: int = 50,
        top_p: float = 1.0,
        repetition_penalty: float = 1,
        length_penalty: float = 1.0,
        *,
        seed: int | None = None,
    ) -> Tensor:
        """Ids with the prompt, padded on the right: [batch, num_return_sequences, length]."""
        settings = {name: value for name, value in locals().items() if name != "self"}
        prompts, runs = self._start(**settings)
        for _ in drive(self.decoder, runs):
            pass
        self.traces = [Trace.of(run, self.decoder) for run in runs]
        if num_beams == 1:
            return self._padded(self._rows(prompts, runs), self._closing)[:, None]
        rows, count = [], self.traces[0].settings.num_return_sequences
        for prompt, trace in zip(prompts, self.traces, strict=True):
            for sequence in trace.sequences:
                ids = sequence.token_ids
                # The original spends its last step on EOS, even where there is no EOS id.
                ended = sequence.finish_reason == "eos" or len(ids) > 1
                rows.append(prompt + (ids[:-1] if ended else ids) + self._closing)
            rows += [[]] * (count - len(trace.sequences))
        return self._padded(rows).unflatten(0, (len(prompts), count))

    def streaming_generate(
        self,
        tokens: Any,
        max_length: int = 20,
        do_sample: bool = True,
        temperature: float = 1.0,
        top_k: int = 50,
        top_p: float = 1.0,
        repetition_penalty: float = 1,
        length_penalty: float = 1.0,
        *,
        seed: int | None = None,
    ) -> Iterator[Tensor]:
        """The growing [batch, length] ids after each token, and once more at the end."""
        settings = {name: value for name, value in locals().items() if name != "self"}
        return self._stream(*self._start(**settings))

    def _stream(self, prompts: list[list[int]], runs: list[Run]) -> Iterator[Tensor]:
        shown = 0
        for _ in drive(self.decoder, runs):
            taken = [len(run.steps) for run in runs]
            ready = min((len(run.steps) for run in runs if run.prefixes), default=max(taken))
            while shown < ready:
                shown += 1
                yield self._padded(self._rows(prompts, runs))[:, : len(prompts[0]) + shown]
        self.traces = [Trace.of(run, self.decoder) for run in runs]
        yield self._padded(self._rows(prompts, runs), self._closing)

    def _start(
        self, tokens: Any, max_length: int, seed: int | None, **values: Any
    ) -> tuple[list[list[int]], list[Run]]:
        batch = plain(tokens)
        rows = list(map(plain, batch)) if isinstance(batch, list | tuple) else []
        widths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
        if len(widths) != 1 or 0 in widths:
            raise ValueError("tokens must be ids shaped [batch, length], with rows of one length.")
        width, prompts = widths.pop(), [id_list("tokens", row) for row in rows]
        Number(width + 1, whole=True)("max_length, which counts the prompt,", max_length)
        settings = Settings("internlm", eos_token_id=self.eos_token_id, seed=seed, **values)
        if settings.num_return_sequences > settings.num_beams:
            raise ValueError("num_return_sequences cannot exceed num_beams.")
        padded = all(row[0] == self.bos_token_id for row in prompts)
        runs = []
        for row in prompts:
            start = width - 1 - row[::-1].index(self.bos_token_id) if padded else 0
            own = settings.replace(max_length=max_length - start)
            runs.append(Run.start(self.decoder, row[start:], own))
        return prompts, runs

    @property
    def _closing(self) -> list[int]:
        return list(self.eos_token_id[:1]) if self.add_eos_when_return else []

    def _rows(self, prompts: list[list[int]], runs: list[Run]) -> list[list[int]]:
        return [p + r.search.sequences()[0].token_ids for p, r in zip(prompts, runs, strict=True)]

    def _padded(self, rows: list[list[int]], closing: Sequence[int] = ()) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor(
            [[*row, *[self.pad_token_id] * (width - len(row)), *closing] for row in rows]
        )

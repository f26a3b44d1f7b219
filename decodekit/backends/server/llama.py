"""llama-server, through its own routes."""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from decodekit.backends.server.client import Client
from decodekit.backends.server.defaults import llama_defaults
from decodekit.backends.server.model import ServerModel
from decodekit.backends.server.vocabulary import LlamaVocabulary, server_vocabulary
from decodekit.checks import limits
from decodekit.checks.values import Number, check_ids
from decodekit.results.partial_row import PartialRow
from decodekit.results.row import Row
from decodekit.stages.base import REMOVED

_ONE_TOKEN = {  # a request for one step, which overrides the server's own defaults
    **{"n_predict": 1, "stream": False, "cache_prompt": True, "stop": [], "ignore_eos": False},
    **{"mirostat": 0, "dynatemp_range": 0, "grammar": "", "backend_sampling": False},
    **{"samplers": ["top_k"], "top_k": 1, "min_keep": 0, "post_sampling_probs": False},
    "response_fields": ["model", "completion_probabilities"],
}
# For `offset`:
_BIAS = 256.0  # a bias that is above any logit
_TEMPERATURE = 16.0  # keeps probabilities within float32's range
_PENALTY = 2.0**30


class LlamaModel(ServerModel):
    def __init__(
        self, client: Client, card: Mapping[str, Any], props: Mapping[str, Any], tokenizer: Any
    ) -> None:
        self.client, self.served = client, card["id"]
        with client.expecting("the model's sizes and defaults"):
            meta, settings = card["meta"], props["default_generation_settings"]
            size = Number(4, limits.SAVED_VOCABULARY, whole=True)("n_vocab", meta["n_vocab"])
            context = Number(2, whole=True)("n_ctx", settings["n_ctx"])
            config = llama_defaults(settings["params"])
            bits = 8 * meta["size"] / meta["n_params"]
        own = LlamaVocabulary(client, self.served, size, bool(props.get("chat_template")))
        # The server leaves out the probabilities when it draws part of a character, so every
        # request makes it draw one of these.
        self._letters = [own.encode(letter, special_tokens=False)[-1] for letter in "abc"]
        ends = self._read_tokens(own)
        own.read_conventions(ends)
        bos, eos = (own.special_id(props.get(key)) for key in ("bos_token", "eos_token"))
        config |= {"bos_token_id": bos, "eos_token_id": sorted(ends, key=lambda i: i != eos)}
        vocabulary = own if tokenizer is None else server_vocabulary(tokenizer, size)
        super().__init__(client, self.served, vocabulary, config, context)
        self.dtype = "float32" if bits > 31 else f"{bits:.1f} bits a weight"
        described = repr((self.served, meta["size"])).encode()
        self.weights_digest = blake2b(described, digest_size=8).hexdigest()

    @property
    def llama_url(self) -> str:
        return self.client.root

    def top(self, ids: Sequence[int], entries: int, afresh: bool = False) -> PartialRow:
        drawn = [[self._letters[0], 1e4]]
        reply = self._complete(ids, n_probs=entries, logit_bias=drawn, cache_prompt=not afresh)
        with self.client.expecting("log-probabilities"):
            listed = reply["completion_probabilities"][0]["top_logprobs"]
            logprobs = {entry["id"]: _logprob(entry["logprob"]) for entry in listed}
            check_ids("the reply", (min(logprobs), max(logprobs)), self.vocab_size)
            return PartialRow.of_logprobs(self.vocab_size, logprobs, min(logprobs.values()))

    def offset(self, ids: Sequence[int], row: Row) -> float:
        """Find one token's true logit, from its odds against a token whose logit is forced.

        The last token is given a bias so large that float32 loses its logit, and the repetition
        penalty then divides that down to `_BIAS`. The token to read is raised by `_BIAS` too.
        """
        anchor = ids[-1]
        ranked = row.ids[row.values.topk(2).indices].tolist()
        token = next(i for i in ranked if i != anchor)
        drawn = next(i for i in self._letters if i not in (anchor, token))
        reply = self._complete(
            ids,
            logit_bias=[
                [anchor, _BIAS * _PENALTY],
                [token, _BIAS],
                [drawn, _BIAS + 30 * _TEMPERATURE],
            ],
            samplers=["penalties", "top_k", "temperature"],
            **{
                "repeat_penalty": _PENALTY,
                "repeat_last_n": 1,
                "top_k": 3,
                "temperature": _TEMPERATURE,
            },
            **{"presence_penalty": 0, "frequency_penalty": 0},
            **{"n_probs": 3, "post_sampling_probs": True},
        )
        with self.client.expecting("the probabilities after its samplers"):
            probs = {e["id"]: e["prob"] for e in reply["completion_probabilities"][0]["top_probs"]}
            return _TEMPERATURE * math.log(probs[token] / probs[anchor]) - row.score(token)

    def _read_tokens(self, vocabulary: LlamaVocabulary) -> list[int]:
        """One reply lists every token. `ignore_eos` makes it name those that end a text, too."""
        bans = "generation_settings/logit_bias"
        reply = self._complete(
            self._letters[:1],
            n_probs=vocabulary.size,
            logit_bias=[[self._letters[0], 1e4]],
            ignore_eos=True,
            response_fields=["model", "completion_probabilities", bans],
        )
        with self.client.expecting("its vocabulary"):
            listed = reply["completion_probabilities"][0]["top_logprobs"]
            pieces = {entry["id"]: bytes(entry["bytes"]) for entry in listed}
            vocabulary.set_pieces([pieces[i] for i in range(vocabulary.size)])
            return [ban["token"] for ban in reply[bans] if ban["token"] != self._letters[0]]

    def _complete(self, ids: Sequence[int], **fields: Any) -> Any:
        body = _ONE_TOKEN | {"model": self.served, "prompt": list(ids)} | fields
        reply = self.client.call("/completion", body)
        if isinstance(reply, dict) and reply.get("model", self.served) != self.served:
            raise self.client.error("now runs another model. Connect to it again.")
        return reply


def _logprob(value: float | None) -> float:
    """A probability that is too small for float32 comes as null, or as the lowest float."""
    if value is None or value < -1e30:
        return REMOVED
    if not value <= 1e-3:
        raise ValueError(value)
    return value

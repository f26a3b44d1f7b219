"""Which tokens a JSON schema or a regular expression allows after a prefix."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from torch import Tensor

from decodekit.checks import extras
from decodekit.tokens.prefix import Prefix
from decodekit.tokens.vocabulary import Vocabulary

Rule = tuple[str, str, tuple[int, ...]]  # the setting's name, its value, and the EOS ids

# Left free, a weak model can fill its whole length with whitespace.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEAD_ENDS = ("NoExtension", "NoExtensionBias")  # no token of the vocabulary fits
_MATCHERS = 2_048  # kept for each vocabulary
_lock = Lock()


class _Matchers:
    """llguidance's view of one vocabulary, and its states after the latest prefixes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.bos_token_id, self.eos_token_id = proxy(vocabulary), None, 0
        blank = {i for i, piece in enumerate(vocabulary.pieces) if not piece}
        self.special_token_ids = sorted(blank | vocabulary.special_ids)
        self.tokens = [piece or b"<none>" for piece in vocabulary.pieces]
        self.tokenizers: dict[tuple[int, ...], Any] = {}
        self.states: OrderedDict[tuple[Rule, bytes], Any] = OrderedDict()

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for text that the rule forces. llguidance allows no others there."""
        # Some tokenizers start every text with a space, so the longest pieces are the next best.
        for encode in (self.vocabulary.encode_inside, partial(Vocabulary.encode, self.vocabulary)):
            with suppress(ValueError):
                ids = encode(data.decode())
                if b"".join(self.tokens[i] for i in ids) == data:
                    return ids
        # Left to itself, it would skip text that has no tokens. EOS is ruled out below.
        return [self.eos_token_id] if self.tokenizers else []

    def after(self, rule: Rule, prefix: Prefix) -> Any:
        """None if the prefix breaks the rule."""
        path, node = [], prefix
        while node.parent and (rule, node.key) not in self.states:
            path.append(node.token_id)
            node = node.parent
        state = (
            self.states[rule, node.key] if (rule, node.key) in self.states else self._start(rule)
        )
        if path and state:
            state = state.deep_copy()
            # A forced token may break the rule. Any other error is one of llguidance's own.
            if state.validate_tokens(path[::-1]) < len(path):
                _check(state, rule)
                state = None
            else:
                state.consume_tokens(path[::-1])
        self.states[rule, prefix.key] = state
        self.states.move_to_end((rule, prefix.key))
        if len(self.states) > _MATCHERS:
            self.states.popitem(last=False)
        return state

    def _start(self, rule: Rule) -> Any:
        import llguidance as llg

        name, source, eos = rule
        if not eos:
            raise ValueError(f"{name} needs an eos_token_id, to end the text where it is complete.")
        if eos not in self.tokenizers:
            self.eos_token_id = eos[0]
            self.tokenizers[eos] = llg.LLTokenizer(llg.TokenizerWrapper(self), eos_token=list(eos))
        return _matcher(self.tokenizers[eos], name, source)


def _matcher(tokenizer: Any, name: str, source: str) -> Any:
    import llguidance as llg

    if name == "regex":
        grammar = _regex_grammar(source)
    else:
        grammar = llg.LLMatcher.grammar_from_json_schema(source, defaults=_JSON)  # type: ignore[arg-type]
    state = llg.LLMatcher(tokenizer, grammar, log_level=0)
    if state.is_error():
        reason = " ".join(state.get_error().split())
        raise ValueError(f"{name} is invalid or not supported: {reason:.300}")
    return state


def _check(state: Any, rule: Rule) -> None:
    """It can fail in the middle of a text, as on one of its limits."""
    if state.is_error() and state.stop_reason() not in _DEAD_ENDS:
        reason = " ".join(state.get_error().partition("\n")[0].split())
        raise ValueError(f"llguidance could not go on with {rule[0]}: {reason:.300}")


def _regex_grammar(pattern: str) -> str:
    """llguidance has no \\b. At either end of the text, that only asks for a word character."""
    import llguidance as llg

    flags = found[0] if (found := re.match(r"\(\?[ims]+\)", pattern)) else ""
    branches: list[list[str]] = [[]]  # the atoms between each "|" that is outside all brackets
    depth = 0
    for atom in re.findall(r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", pattern[len(flags) :]):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    if not any(r"\b" in atoms for atoms in branches):
        return llg.LLMatcher.grammar_from_regex(pattern)
    options = []
    for atoms in branches:
        rules = []
        for end, anchor, rule in ((0, "^", r"(?s:\w.*)"), (-1, "$", r"(?s:.*\w)")):
            while atoms and atoms[end] in (anchor, r"\b"):
                rules += [rule] * (atoms.pop(end) != anchor)
        rules.append(f"{flags}(?:{''.join(atoms)})")
        options.append(" & ".join(f"/{llg.regex_to_lark(rule, '')}/" for rule in rules))
    return llg.LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: ({') | ('.join(options)})")


def satisfies(name: str, source: str, text: str) -> bool | None:
    """Whether a text is whole under a rule. None if llguidance is not installed."""
    try:
        import llguidance as llg
    except ImportError:
        return None
    state = _matcher(llg.LLTokenizer("byte"), name, source)
    return bool(state.consume_tokens(list(text.encode())) and state.is_accepting())


_held: WeakKeyDictionary[Vocabulary, _Matchers] = WeakKeyDictionary()


def allowed_tokens(vocabulary: Vocabulary, rule: Rule, prefixes: Sequence[Prefix]) -> Tensor:
    """A mask [rows, vocabulary]. Nothing is allowed after a token that broke the rule."""
    with _lock:
        if vocabulary not in _held:
            extras.require("constraints")
            _held[vocabulary] = _Matchers(vocabulary)
        masks = np.zeros((len(prefixes), vocabulary.size), bool)
        for mask, prefix in zip(masks, prefixes, strict=True):
            if state := _held[vocabulary].after(rule, prefix):
                bits = np.frombuffer(state.compute_bitmask(), np.uint8)
                _check(state, rule)
                mask[:] = np.unpackbits(bits, bitorder="little")[: len(mask)]
                mask[list(rule[2])] &= state.is_accepting()
    return torch.from_numpy(masks)

"""Findings about the model: it is broken, half loaded, in training, or never learnt to end."""

import math
import re
from statistics import fmean

from decodekit.analysis.findings import symptoms
from decodekit.analysis.findings.base import Evidence, Finding
from decodekit.analysis.findings.loops import longest_loop
from decodekit.checks.wording import percent
from decodekit.models.base import Model
from decodekit.models.prompts import encode_prompt
from decodekit.tokens.prefix import Prefix, Prompt

# Any working model predicts most of this, and all of its second half.
_PROBE = " ".join(["The children walked home from school and had dinner with their parents."] * 2)
_PROMPT_TOKENS = 64
# As shares of the loss of guessing, which is the logarithm of the vocabulary's size.
_BROKEN_PROBE, _BROKEN_PROMPT, _NEAR_UNIFORM = 0.42, 0.5, 0.9
_REAL_VOCABULARY = 1000
_NO_END, _SURE_ANSWER, _TOKENS_AFTER_END = 0.02, 0.5, 6
_ANSWER_END = re.compile(rb"[.!?\n][\"')]*\s*\Z")
_REQUEST_END = re.compile(r"[:?]\s*\Z")
_LABEL = re.compile(r"[^\n:]{1,24}:")  # such as "Question:"
_COMPLETE = (
    ("What is the capital of France?", "The capital of France is Paris."),
    ("Thanks, that is all. Goodbye!", "You're welcome. Goodbye!"),
    ("Hello", "Hello! How can I help you today?"),
)
_ADVICE = "Check the checkpoint, its conversion, its quantisation and any warning about its keys."


def training_mode(facts: Evidence) -> Finding | None:
    """decodekit's own passes switch dropout off, so only a recorded call can have had it."""
    rate = facts.trace.identity.facts.dropout
    if not rate or facts.trace.engine != "transformers":
        return None
    message = (
        f"The model was in training mode, with a dropout of {rate:g}, so its logits were random. "
        "Call model.eval() first."
    )
    return Finding("training_mode", message, (), {})


def idle_adapter(facts: Evidence) -> Finding | None:
    known = facts.trace.identity.facts
    if not known.zero_matrices:
        return None
    is_idle = known.zero_matrices == known.lora_matrices
    message = (
        f"{'The adapter' if is_idle else 'Part of the adapter'} changes nothing: "
        f"{known.zero_matrices} of its {known.lora_matrices} B matrices are zero, as before any "
        "training. If it came from a file, the file's keys did not match the model's layers."
    )
    return Finding("idle_adapter", message, (), {}, is_idle)


def near_uniform_model(facts: Evidence) -> Finding | None:
    """A model with almost the entropy of guessing. It needs no pass, unlike `failed_probe`."""
    if not _is_real(facts) or len(facts.ids) < 4:
        return None
    guess = math.log(facts.trace.vocabulary.size)
    least = min(facts.raw(t).entropy for t in range(min(len(facts.ids), 8)))
    if not least > _NEAR_UNIFORM * guess:
        return None
    message = (
        f"The model has no favourite at any step: its entropy is {least:.1f} nats or more, where "
        f"guessing has {guess:.1f}. {_ADVICE}"
    )
    return Finding("broken_model", message, (), {})


def failed_probe(facts: Evidence, model: Model) -> Finding | None:
    """Run the model on the prompt, and on a sentence of ours in case the prompt is just hard."""
    if not _is_real(facts):
        return None
    guess, ids = math.log(model.vocab_size), model.vocabulary.encode(_PROBE)
    if model.decoder_start_id is None:
        probe = _loss(model, Prompt(tuple(ids[:1])), ids[1:])
    else:
        probe = _loss(model, encode_prompt(model, _PROBE), ids)
    if not probe > _BROKEN_PROBE * guess:
        return None
    own = facts.trace.prompt.ids[:_PROMPT_TOKENS]
    loss = _loss(model, Prompt(own[:1]), list(own[1:])) if own[4:] else math.nan
    if loss < _BROKEN_PROMPT * guess:  # a model for another language, or for code
        return None
    on_prompt = "" if math.isnan(loss) else f"{loss:.1f} nats a token on the prompt, and "
    message = (
        f"The model cannot predict ordinary text. Its loss is {on_prompt}{probe:.1f} on a plain "
        f"sentence said twice, where guessing has {guess:.1f}. {_ADVICE}"
    )
    return Finding("broken_model", message, (), {})


def unused_adapter(facts: Evidence, model: Model) -> Finding | None:
    """An adapter with trained weights, which a pass does not reach or scales to nothing."""
    known = facts.trace.identity.facts
    if known.zero_matrices == known.lora_matrices or model.backend != "torch":
        return None
    from decodekit.backends.pytorch.facts import adapter_acts  # only that backend has adapters

    if adapter_acts(model, facts.trace.prompt):
        return None
    message = (
        f"The adapter changes nothing: in a pass, none of its {known.lora_matrices} layers adds "
        "anything. Look for a fused kernel that reads the base weights, or a scaling of 0."
    )
    return Finding("idle_adapter", message, (), {})


def no_end_to_a_reply(facts: Evidence, model: Model) -> Finding | None:
    """A long answer rightly gives EOS no chance, so try replies that are plainly complete."""
    if not _may_lack_eos(facts) or (most := _chance_to_end(facts, model)) is None:
        return None
    if not max(most, _most_eos(facts)) < _NO_END:
        return None
    evidence = f"After short replies that are complete, EOS has {percent(most)} at best"
    return _never_ends(facts, evidence, len(facts.ids) - 1)


def ends_a_plain_reply(facts: Evidence, model: Model) -> bool:
    return _may_lack_eos(facts) and (_chance_to_end(facts, model) or 0) >= _NO_END


PROBES = (failed_probe, unused_adapter, no_end_to_a_reply)


def never_ends(facts: Evidence) -> Finding | None:
    """A model that continues text rarely ends it either, so this needs signs of tuning too."""
    if not _may_lack_eos(facts):
        return None
    pieces = map(facts.trace.vocabulary.piece, facts.ids[: -_TOKENS_AFTER_END or None])
    end = next((t for t, piece in enumerate(pieces) if t and _ANSWER_END.search(piece)), None)
    if end is None:
        return None
    is_sure = fmean(map(math.exp, facts.logprobs[: end + 1])) >= _SURE_ANSWER
    is_asked = bool(facts.written.messages or _REQUEST_END.search(facts.written.before))
    # A chat reply may rightly be long, and a model from a folder may never have been tuned.
    if facts.written.messages or facts.trace.identity.facts.weights == "folder":
        is_evident = is_sure and is_asked and _starts_over(facts)
    else:
        is_evident = is_sure or (is_asked and _starts_over(facts))
    if not is_evident or not (most := _most_eos(facts)) < _NO_END:
        return None
    evidence = f"An answer is complete at step {end}, yet EOS has {percent(most)} at best"
    return _never_ends(facts, evidence, end + 1)


def _never_ends(facts: Evidence, evidence: str, step: int) -> Finding:
    has_pad = facts.trace.conventions.pad_id is not None
    message = (
        f"The model seems never to have learnt to end. {evidence}. "
        f"{'Its pad token is EOS' if has_pad else 'It has no pad token but EOS'}, and masking that "
        "out of the loss hides every ending. Tune it again, with EOS among the labels."
    )
    return Finding("never_ends", message, (step,), {})


def _may_lack_eos(facts: Evidence) -> bool:
    pad, eos = facts.trace.conventions.pad_id, facts.settings.eos_token_id
    weights = facts.trace.identity.facts.weights
    is_suspect = weights != "published" and (pad in eos or (pad is None and weights == "trained"))
    is_cut = facts.sequence.finish_reason in ("length", "context")
    return bool(eos and is_suspect and is_cut and facts.ids)


def _starts_over(facts: Evidence) -> bool:
    """Whether the text repeats itself, or goes on to another request like the prompt's."""
    label = _LABEL.match(facts.written.before.lstrip())
    again = label and label[0] in facts.sequence.text
    return bool(again or symptoms.loop(facts.written) or longest_loop(facts.ids, True))


def _most_eos(facts: Evidence) -> float:
    eos = facts.settings.eos_token_id
    return max(sum(facts.raw(t).at_most(i) for i in eos) for t in range(len(facts.ids)))


def _chance_to_end(facts: Evidence, model: Model) -> float | None:
    """The highest probability of EOS after a few complete replies. None unless it is a chat."""
    if not (facts.written.messages and facts.trace.conventions.chat):
        return None
    chances = []
    for question, reply in _COMPLETE:
        prompt = encode_prompt(model, [{"role": "user", "content": question}])
        ids = model.vocabulary.encode(reply, special_tokens=False)
        row = model.cache.rows([Prefix.root(prompt).extend_by(ids)])[0]
        chances.append(sum(row.prob(i) for i in facts.settings.eos_token_id))
    return max(chances)


def _is_real(facts: Evidence) -> bool:
    """Whether it is a language model whose own logits were recorded, and not a toy."""
    size = facts.trace.conventions.tokenizer_size
    return facts.trace.logits_from != "reply" and (size or 0) >= _REAL_VOCABULARY


def _loss(model: Model, prompt: Prompt, ids: list[int]) -> float:
    """A token that a server does not list counts as its last listed one."""
    rows = model.cache.rows_along(Prefix.root(prompt).extend_by(ids))
    scores = ((row, row.score(i)) for row, i in zip(rows, ids, strict=True))
    return fmean(row.normaliser() - (row.ceiling if math.isnan(s) else s) for row, s in scores)

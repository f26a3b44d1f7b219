"""What a `generate` call was asked for: its mode, its prompts, and who chose each setting."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import Tensor

from decodekit.models.base import Model
from decodekit.stages.own.custom import Custom
from decodekit.tokens.prefix import Prompt

NO_CONTINUOUS_BATCHING = "continuous batching is not supported"
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_PROMPT_INPUTS = ("inputs", "input_ids", "attention_mask", "decoder_input_ids", "inputs_embeds")


@dataclass(frozen=True)
class BatchSlot:
    """One prompt's place in the batch."""

    index: int
    batch: int  # the number of prompts
    rows: int  # for each prompt
    width: int  # of the padded prompts
    prompt: Prompt
    padding: tuple[int, ...]  # the decoder's tokens that the mask hides
    model: Model
    unrepeatable: str | None  # what another run would need besides the prompt's ids
    alarms: tuple[str, ...]  # notes that also draw a warning

    @property
    def span(self) -> slice:
        """This prompt's rows among those of the batch."""
        return slice(self.index * self.rows, (self.index + 1) * self.rows)


class CallArguments:
    def __init__(
        self, hf_model: Any, arguments: Mapping[str, Any], processors: list[Any], built_from: Any
    ) -> None:
        """`built_from` holds the arguments from which transformers built its processors."""
        self.hf_model, self.arguments, self.processors = hf_model, arguments, processors
        self.config = built_from["generation_config"]  # with everything filled in
        # The user's processors, and any that a model's own `generate` adds, as Whisper's does.
        self.own: list[Any] = list(built_from.get("logits_processor") or ())
        self.snapshots: dict[int, Custom] = {}  # by place in `processors`, from before any step
        self.encoder_ids: Tensor = built_from["encoder_input_ids"]
        # [rows, width]; the encoder's, in an encoder-decoder model
        self.mask: Tensor | None = built_from["model_kwargs"].get("attention_mask")
        # Prompt tuning turns an encoder's ids into embeddings, and lengthens their mask.
        tuning = _locals_of("peft.peft_model", "generate") or {}
        if "inputs_embeds" in arguments and "input_ids" in tuning:
            self.encoder_ids = tuning["input_ids"]
            self.mask = None if self.mask is None else self.mask[:, -self.encoder_ids.shape[1] :]
        written, defaults = _pipeline_call() or (arguments, None)
        self.pipeline_defaults: Any = defaults
        passed = written.get("generation_config")
        named = [name for name, v in vars(passed).items() if v is not None] if passed else []
        self.explicit = frozenset([*written, *named])  # the settings that the user named

    def is_own(self, processor: Any) -> bool:
        return any(processor is own for own in self.own)

    @property
    def reads_text(self) -> bool:
        return bool(self.hf_model.main_input_name == "input_ids")

    @property
    def beams(self) -> bool:
        return (self.config.num_beams or 1) > 1

    @property
    def unsupported(self) -> str | None:
        mode = self.config.get_generation_mode(self.arguments.get("assistant_model")).value
        if self.arguments.get("custom_generate") is not None:
            return "custom_generate is not supported"
        if self.config.is_assistant:
            return "it drafts for another call. Record the target model"
        if mode == "assisted_generation":
            return _unsupported_drafts(self.config, self.arguments)
        return None if mode in _MODES else f"{mode.replace('_', ' ')} is not supported"

    def slots(self, input_ids: Tensor, model: Model) -> list[BatchSlot]:
        """`input_ids` [rows, width] is what the first step starts from."""
        batch = len(self.encoder_ids)
        rows = len(input_ids) // batch
        starts = input_ids[::rows].tolist()
        if not self.reads_text:
            missing = f"The model's input was {self.hf_model.main_input_name}"
            prompts = [Prompt(tuple(ids), (), ids) for ids in starts]
            return [
                BatchSlot(
                    i, batch, rows, len(starts[i]), prompt, (), model, missing, self._alarms()
                )
                for i, prompt in enumerate(prompts)
            ]
        texts = starts if model.decoder_start_id is None else self.encoder_ids.tolist()
        unmasked = _unmasked_padding(texts, model) if self._has_no_mask() else [()] * batch
        return [self._slot(i, batch, rows, starts[i], model, unmasked[i]) for i in range(batch)]

    def _has_no_mask(self) -> bool:
        return self.encoder_ids.ndim == 2 and (self.mask is None or bool(self.mask.all()))

    def _alarms(self) -> tuple[str, ...]:
        note = (
            "The model was in training mode, where dropout makes the logits random. "
            "Call model.eval() first."
        )
        return (note,) if self.hf_model.training else ()

    def _slot(
        self,
        index: int,
        batch: int,
        rows: int,
        ids: list[int],
        model: Model,
        unmasked: tuple[int, ...],
    ) -> BatchSlot:
        encoder = model.decoder_start_id is not None
        given = self.encoder_ids[index]
        known = given.ndim == 1 and not given.is_floating_point() and bool((given >= 0).all())
        tokens = (given.tolist() if known else []) if encoder else ids
        mask = [1] * len(tokens) if self.mask is None else self.mask[index * rows].tolist()
        own = mask[len(mask) - len(tokens) :]
        visible = [token for token, seen in zip(tokens, own, strict=True) if seen]
        masked = tuple((at, token) for at, token in enumerate(tokens) if not own[at])
        as_given = _as_text(visible, model)

        missing, alarms = None, []
        if not known:
            missing = "The prompt came as inputs_embeds or encoder_outputs"
        elif len(mask) > len(tokens):
            missing = "The start of the prompt came only in a cache"
        elif encoder and ids != [model.decoder_start_id]:
            missing = "The decoder had a prompt of its own"
        elif extra := self._other_inputs():
            missing = f"The model was also given {', '.join(extra)}"
        if missing:
            alarms.append(f"{missing}, so this trace can be inspected but not run again.")
        if not encoder and own != sorted(own):
            alarms.append(
                "The prompt is padded on the right or has masked tokens inside it. The trace "
                "leaves them out, so running it again gives other logits. Pad on the left."
            )
        start, source = (ids, visible) if encoder else (visible, [])
        has_types = self.arguments.get("token_type_ids") is not None and not missing
        zero_types = has_types and hasattr(self.hf_model.base_model, "wte")
        prompt = Prompt(tuple(start), tuple(source), as_given, 0, masked, unmasked, zero_types)
        hidden = () if encoder else tuple(token for _, token in masked)
        notes = (*alarms, *self._alarms())
        return BatchSlot(index, batch, rows, len(ids), prompt, hidden, model, missing, notes)

    def _other_inputs(self) -> list[str]:
        inputs = inspect.signature(self.hf_model.forward).parameters
        return [
            name
            for name, value in self.arguments.items()
            if isinstance(value, Tensor)
            and name in inputs
            and name not in _PROMPT_INPUTS
            and (value.any() or not name.endswith("token_type_ids"))
        ]


def _unsupported_drafts(config: Any, arguments: Any) -> str | None:
    if arguments.get("assistant_tokenizer") is not None:
        return "a draft model with another tokenizer is not supported"
    if getattr(config, "assistant_ensemble_weight", None) is not None:
        return "assistant_ensemble_weight mixes the two models, which is not supported"
    if getattr(config, "use_mtp", None) or getattr(config, "speculation_type", None):
        return "drafts from the target's hidden states are not supported"
    return None


def _unmasked_padding(rows: list[list[int]], model: Model) -> list[tuple[int, ...]]:
    """For each row, the pad tokens at its ends beyond those that every row has, such as a BOS."""
    known = model.vocabulary.conventions(model.generation_config)
    pads = {known.pad_id, *known.model_eos_ids} & model.vocabulary.special_ids
    left, right = (
        [len(list(takewhile(pads.__contains__, row[::way]))) for row in rows] for way in (1, -1)
    )
    return [
        (*range(a - min(left)), *range(len(row) - b + min(right), len(row))) if a < len(row) else ()
        for row, a, b in zip(rows, left, right, strict=True)
    ]


def _as_text(ids: list[int], model: Model) -> str | list[int]:
    """The prompt as text, if that text means exactly these ids."""
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer is None:
        return ids
    texts = model.vocabulary.decode(ids), tokenizer.decode(ids)
    return next((text for text in texts if model.vocabulary.encode(text) == ids), ids)


def _pipeline_call() -> tuple[Mapping[str, Any], Any] | None:
    """What the user gave the pipeline that is calling, and that pipeline's defaults.

    A pipeline mixes the two before `generate` sees them, so only its frame can tell them apart.
    """
    names = _locals_of("transformers.pipelines.base", "forward")
    return (names["forward_params"], names["self"]._default_generation_config) if names else None


def in_continuous_batching() -> bool:
    """Whether its manager is among the callers. It builds processors too, for a loop of its own."""
    module = "transformers.generation.continuous_batching.continuous_api"
    return _locals_of(module, "__init__") is not None


def _locals_of(module: str, function: str) -> Mapping[str, Any] | None:
    """The variables of that function, if it is among the callers."""
    frame = inspect.currentframe()
    while frame:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return frame.f_locals
        frame = frame.f_back
    return None

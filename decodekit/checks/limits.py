"""Sizes past which input is refused, before anything is allocated for it."""

BEAMS = 4_096
SAMPLES = 50_000
STEPS = 2**20
OPEN_ENDED_STEPS = 65_536  # the length of a run whose engine has no limit
STEP_LOGITS = 2**28  # rows × vocabulary in one step: 1 GiB of float32
RUN_TOKENS = 2**23  # rows × steps in one run
PROMPT_TOKENS = 2**20
PROMPT_CHARACTERS = 2**23
TEXT_CHARACTERS = 2**18  # in a text whose tokens are to be found
LIST_ITEMS = 2**21  # entries in one setting, such as suppress_tokens
GRAMMAR_CHARACTERS = 2**20
DRAWS = 2**28
SWEEP_ROWS = 1_000_000
SAVED_VOCABULARY = 2**24
TRACE_FILE_BYTES = 2**33
REPLY_CHARACTERS = 2**26  # a reply or a log's line: about 40,000 tokens with 20 alternatives each
LOG_BYTES = 2**34  # once it is decompressed
SETTINGS_BYTES = 2**22  # a request holds its prompt too
SETTINGS_YAML_BYTES = 2**14  # its parser is slow, and a preset is a few lines
SETTINGS_VALUES = 2**20
SETTINGS_DEPTH = 64
TEMPLATE_CHARACTERS = 2**16
TEMPLATE_STEPS = 2**18


def check(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}; the limit is {limit:,}.")

"""What an import does to the state: its settings, and a Modelfile's part of the prompt."""

from dataclasses import replace

from decodekit.engines.reading import ImportedSettings
from decodekit.tokens.vocabulary import Vocabulary
from decodekit_widgets.state.state import State

# Keys that decide the text, but name the prompt or the model of one particular request.
PROMPT_KEYS = ("FROM", "model", "prompt", "messages", "system", "template", "suffix", "raw")


def imported(
    state: State, found: ImportedSettings, vocabulary: Vocabulary | None
) -> tuple[State, ImportedSettings]:
    """The new state, and the report with what the conversation took."""
    state, content = state.with_imported(found.settings), found.content
    # Ollama's "options" only holds the settings.
    found = replace(found, ignored=tuple(key for key in found.ignored if key != "options"))
    old = conversation = state.conversation.spelled(vocabulary)
    taken, left_out = {}, dict(found.left_out)
    if "SYSTEM" in left_out:
        conversation = conversation.with_system(str(content["SYSTEM"]))
        taken["SYSTEM"] = "the system message"
    if "MESSAGE" in left_out:
        examples = conversation.with_prompt(content["MESSAGE"]).turns
        conversation = conversation.with_examples(examples)
        taken["MESSAGE"] = "turns of the conversation"
    if "TEMPLATE" in left_out:
        templated = replace(conversation, template=str(content["TEMPLATE"]))
        try:
            templated.through_template()
        except ValueError as error:
            left_out["TEMPLATE"] = f"it changes the text. {str(error).rstrip('.')}"
        else:
            conversation, taken["TEMPLATE"] = templated, "the chat template"
    if not taken:
        return state, replace(found, left_out=left_out)
    if conversation.template or old.chat or not vocabulary or vocabulary.has_chat_template:
        conversation = replace(conversation, chat=True)
        left_out = {key: reason for key, reason in left_out.items() if key not in taken}
    else:
        reason = (
            "it would change the text, and waits behind “chat”: this model has no chat template"
        )
        taken, left_out = {}, left_out | dict.fromkeys(taken, reason)
    report = replace(found, taken={**found.taken, **taken}, left_out=left_out)
    return replace(state, conversation=conversation), report

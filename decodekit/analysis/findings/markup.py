"""Recognise an unknown chat template in a text by its shape, and take the messages out of it."""

import re

from decodekit.tokens.conventions import ChatFormat
from decodekit.tokens.vocabulary import visible

Span = tuple[int, int]

_MARKER = re.compile(
    r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}[|｜]>"  # between bars
    r"|</?[A-Za-z]+(?:_[A-Za-z]+)+>"  # words joined by underscores, which HTML does not use
    r"|\[/?[A-Z][A-Z_]{2,}\]|<</?[A-Z]+>>"  # capitals in brackets
    r"|</?(?:s|bos|eos)>"
)
_ROLES = {
    **dict.fromkeys(("system", "sys", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "model", "chatbot", "bot"), "assistant"),
}
_LABEL = re.compile(rf"({'|'.join(_ROLES)}):?[ \t]*(?:\n|$)", re.IGNORECASE)


def markers(text: str) -> list[Span]:
    return [found.span() for found in _MARKER.finditer(text)]


def chat_markers(text: str) -> list[Span]:
    """The markers, if they frame turns. Those in code, logs or prose about templates do not."""
    spans = markers(text)
    if len(spans) < 2:
        return []
    names = [text[start:stop] for start, stop in spans]
    roles = {role for role, _ in _sections(text, spans)}
    leads, rest = not text[: spans[0][0]].strip(), text[spans[-1][1] :].strip()
    if "user" not in roles:  # a request between a pair of brackets
        paired = names[-1].startswith("[/") and names[-1].replace("/", "") in names[:3]
        return spans if leads and paired and not rest else []
    if any(
        name.startswith("</") and name.replace("/", "") in names
        for name in names[1:]
        if "_" in name
    ):
        return []  # the elements of XML, which can be named after a user too
    # The text starts with a turn, or stops where one is to begin.
    waits = "assistant" in roles and (not rest or _LABEL.fullmatch(rest))
    logged = names[0].startswith("[") and "assistant" not in roles  # like a log's levels
    return spans if (leads and not logged) or waits else []


def _sections(text: str, spans: list[Span]) -> list[tuple[str | None, str]]:
    """The text after each marker, with the role that the marker or a label after it names."""
    sections: list[tuple[str | None, str]] = [(None, text[: spans[0][0]] if spans else text)]
    for (start, stop), (end, _) in zip(spans, [*spans[1:], (len(text), 0)], strict=False):
        name, body = text[start:stop], text[stop:end]
        words = [] if "/" in name else re.findall("[a-z]+", name.lower())
        role = next((_ROLES[word] for word in words if word in _ROLES), None)
        if not role and (label := _LABEL.match(body)):
            role, body = _ROLES[label[1].lower()], body[label.end() :]
        sections.append((role, body))
    return sections


def messages(text: str, spans: list[Span]) -> list[dict[str, str]]:
    """Where no role is named, the user and the assistant take turns."""
    turns: list[dict[str, str]] = []
    named = None
    for role, body in _sections(text, spans):
        named = role or named
        if body.strip():
            follows_user = bool(turns) and turns[-1]["role"] == "user"
            turns.append(
                {
                    "role": named or ("assistant" if follows_user else "user"),
                    "content": body.strip(),
                }
            )
            named = None
    return turns or [{"role": "user", "content": ""}]


def turns_in(text: str, chat: ChatFormat | None) -> list[tuple[str, int, int]]:
    """The role and the span of each message's content, in the model's own template."""
    if not (chat and chat.user_header.strip() and chat.reply_header):
        return []
    user, reply = chat.user_header.strip(), chat.reply_header.strip()
    roles = {user: "user", reply: "assistant"}
    if "user" in user:
        roles[user.replace("user", "system")] = "system"
    starts = list(re.finditer(rf"({'|'.join(map(re.escape, roles))})\s*", text))
    ends = [end.strip() for end in (chat.user_end, chat.reply_end) if end.strip()]
    turns = []
    for start, stop in zip(starts, [*(s.start() for s in starts[1:]), len(text)], strict=False):
        closings = [at for end in ends if (at := text.find(end, start.end(), stop)) >= 0]
        turns.append((roles[start[1]], start.end(), min(closings, default=stop)))
    return turns


def transcript(turns: list[dict[str, str]]) -> str:
    """A conversation as text that a base model can continue."""
    labels = {"system": "", "user": "Question: ", "assistant": "Answer: "}
    lines = [labels[turn["role"]] + turn["content"] for turn in turns]
    return "\n".join(lines if turns[-1]["role"] == "assistant" else [*lines, "Answer:"])


def shown(marker: str) -> str:
    return visible(marker.encode())

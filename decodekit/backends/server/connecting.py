"""`connect`: a server's URL becomes a `Model`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike, fspath
from typing import Any
from urllib.parse import urlencode

from decodekit.backends.server.client import Client, ServerError
from decodekit.backends.server.completions import CompletionsModel
from decodekit.backends.server.llama import LlamaModel
from decodekit.backends.server.model import ServerModel
from decodekit.checks.values import Number, expect, unknown

TIMEOUT = 120.0


def connect(
    url: str,
    api_key: str | None = None,
    tokenizer: Any = None,
    *,
    model: str | None = None,
    timeout: float = TIMEOUT,
) -> ServerModel:
    """A model on a running llama-server, or on a server with OpenAI's /v1/completions.

    The second kind needs `tokenizer`: a transformers tokenizer, a hub name or a folder.
    `model` chooses one of several, and `timeout` is the seconds that one request may take.
    """
    expect(url, str, "a server's URL")
    expect(model, str | None, "the name of one of the server's models")
    if not (isinstance(tokenizer, str | PathLike | None) or hasattr(tokenizer, "name_or_path")):
        raise ValueError(f"Expected a tokenizer or its name, not {type(tokenizer).__name__}.")
    client = Client(url, api_key, Number(0, 86_400, above=True)("timeout", timeout))
    card = _card(client, model)
    if isinstance(tokenizer, str | PathLike):
        tokenizer = _tokenizer(fspath(tokenizer))
    is_llama, props = card.get("owned_by") == "llamacpp", {}
    uses_own_routes = is_llama and not (tokenizer and "/v1" in client.url[len(client.root) :])
    if uses_own_routes or (is_llama and "status" in card):
        # In router mode this loads the model, and only then does its card give its sizes.
        props = client.call(f"/props?{urlencode({'model': card['id']})}")
        card = card if card.get("meta") else _card(client, model)
    if uses_own_routes:
        return LlamaModel(client, card, props, tokenizer)
    if tokenizer is None:
        raise ValueError(
            f"The server at {client.url} is not llama-server, and does not list its tokens. Name "
            "its tokenizer: dk.connect(url, tokenizer=HUB_NAME_OR_FOLDER). For a server that "
            "takes no token ids, such as Ollama or a chat API, use dk.from_response."
        )
    return CompletionsModel(client, card, tokenizer)


def is_url(name: Any) -> bool:
    return isinstance(name, str) and bool(re.match(r"\s*https?://", name, re.IGNORECASE))


def _card(client: Client, name: str | None) -> Mapping[str, Any]:
    """The model's entry in /v1/models."""
    try:
        reply = client.call("/v1/models")
    except ServerError as error:
        if error.status != 404:
            raise
        raise client.error("has no /v1/models, so it is no model server.", 404) from None
    with client.expecting("a list of models"):
        cards = {client.redacted(card["id"]): card for card in reply["data"]}
        first = reply["data"][0]
    if name is None and len(cards) > 1:
        names = ", ".join(list(cards)[:10])
        raise ValueError(f"The server has several models. Pass one as model: {names}.")
    if name is not None and name not in cards:
        raise unknown("model", name, cards)
    return first if name is None else cards[name]


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"Could not load the tokenizer {name!r}: {reason}") from error
    with suppress(OSError):
        cached_file(name, "generation_config.json")  # it has the EOS ids
    return tokenizer

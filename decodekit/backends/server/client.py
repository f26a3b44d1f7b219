"""JSON over HTTP, with clear errors, bounded retries, and an API key kept out of messages."""

from __future__ import annotations

import json
import re
import weakref
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from decodekit.checks import extras
from decodekit.checks.wording import shortened
from decodekit.models.base import ModelUnavailable
from decodekit.trace import Trace

PAUSES = (0.25, 1.0, 3.0)  # seconds before each retry. No request changes anything on a server.
LONGEST_PAUSE = 10.0  # the most seconds that Retry-After can ask for
REPLY_BYTES = 2**27  # a row of 262,144 tokens takes a fifth of this
_CONNECT_SECONDS = 10.0
_TRANSIENT = {
    429: "is limiting requests",
    502: "is behind a proxy that cannot reach it",
    503: "is still loading its model, or has no room",
}


class ServerError(ModelUnavailable):
    """A server could not be reached, or gave no usable answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def trace(self) -> Trace | None:
        """The run that this broke off, as far as it got."""
        return self.during and Trace.of(*self.during).cancelled()

    def __reduce__(self) -> tuple[Any, ...]:
        return ServerError, (str(self), self.status)


class _Answer(NamedTuple):
    status: int
    pause: str  # its Retry-After
    body: bytes


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        extras.require("server")
        self.url, login = _split(url)
        self.root = re.sub(r"/v1(/(chat/)?completions)?$|/completion$", "", self.url)
        self.timeout, self.requests = timeout, 0
        self._secrets: list[str] = []
        self._headers = {}
        if login:
            encoded = b64encode(login.encode()).decode()
            self._secrets += [encoded, login.partition(":")[2] or login]
            self._headers["Authorization"] = f"Basic {encoded}"
        if api_key is not None:
            # An HTTP library would quote a malformed key in its own error.
            if not (isinstance(api_key, str) and re.fullmatch("[!-~]+", api_key)):
                raise ValueError("api_key must be a string of ASCII with no space or newline.")
            self._secrets += [api_key, json.dumps(api_key)[1:-1]]
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._waiting: set[SimpleQueue[Any]] = set()

    def call(self, path: str, body: Any = None) -> Any:
        """GET, or POST if there is a body."""
        inbox: SimpleQueue[Any] = SimpleQueue()
        self._waiting.add(inbox)
        try:
            for pause in (*PAUSES, None):
                # In a thread, because nothing else can end the wait for a socket.
                Thread(target=self._send, args=(path, body, inbox), daemon=True).start()
                self.requests += 1
                answer = self._receive(inbox, self.timeout)
                if pause is None or not _is_transient(answer):
                    break
                asked = answer.pause if isinstance(answer, _Answer) else ""
                wait = float(asked) if asked.isascii() and asked.isdigit() else pause
                self._receive(inbox, min(wait, LONGEST_PAUSE))
        finally:
            self._waiting.discard(inbox)
        return self._read(path, answer)

    @property
    def credentials(self) -> tuple[list[str], dict[str, str]]:
        """For a worker process, which gives them to its copy of this client."""
        return self._secrets, self._headers

    @credentials.setter
    def credentials(self, credentials: tuple[list[str], dict[str, str]]) -> None:
        self._secrets, self._headers = credentials

    def interrupt(self) -> None:
        for inbox in list(self._waiting):
            inbox.put(InterruptedError())

    def error(self, what: str, status: int | None = None) -> ServerError:
        return ServerError(f"The server at {self.url} {what}", status)

    def redacted(self, text: str) -> str:
        """Remove secrets from text that the server wrote, which may repeat what it was sent."""
        for secret in self._secrets:
            text = text.replace(secret, "…")
        return text

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Turn a failure to parse a reply into a `ServerError` that names what was missing."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
            raise self.error(f"sent a reply without {what}.") from None

    def _receive(self, inbox: SimpleQueue[Any], seconds: float) -> _Answer | Exception | None:
        try:
            answer: _Answer | Exception = inbox.get(timeout=seconds)
        except Empty:
            return None
        if isinstance(answer, InterruptedError):
            raise self.error("had not answered when the run was stopped.")
        return answer

    def _send(self, path: str, body: Any, inbox: SimpleQueue[Any]) -> None:
        try:
            method, data = "GET" if body is None else "POST", bytearray()
            with self._http.stream(method, self.root + path, json=body) as reply:
                for chunk in reply.iter_bytes():
                    data += chunk
                    if len(data) > REPLY_BYTES or inbox not in self._waiting:
                        break
            inbox.put(_Answer(reply.status_code, reply.headers.get("Retry-After", ""), bytes(data)))
        except Exception as error:
            inbox.put(error)

    def _read(self, path: str, answer: _Answer | Exception | None) -> Any:
        import httpx2

        tries = f"{len(PAUSES) + 1} tries"
        if isinstance(answer, httpx2.ConnectError | httpx2.ConnectTimeout):
            raise self.error(f"cannot be reached ({self._quote(answer)}). Is it running there?")
        if answer is None or isinstance(answer, httpx2.TimeoutException):
            raise self.error(f"timed out after {self.timeout:g} s. connect takes a longer timeout.")
        if isinstance(answer, Exception):
            if _is_transient(answer):
                raise self.error(f"cut its reply short, in {tries} ({self._quote(answer)}).")
            raise self.error(f"could not be asked ({self._quote(answer)}).")
        status, _, body = answer
        if len(body) > REPLY_BYTES:
            raise self.error(f"sent a reply that is over the limit of {REPLY_BYTES:,} bytes.")
        if status in (401, 403):
            fault = "refused the API key" if self._headers else "needs an API key"
            raise self.error(f"{fault} (HTTP {status}). Pass one as api_key to dk.connect.", status)
        if 300 <= status < 400:
            reason = "A redirect is not followed, so that no key goes elsewhere."
            raise self.error(f"redirects (HTTP {status}). {reason} Give the final URL.", status)
        if status != 200:
            fault = (
                f"{_TRANSIENT[status]}, after {tries}"
                if status in _TRANSIENT
                else f"refused {path}"
            )
            raise self.error(
                f"{fault} (HTTP {status}): {self._quote(_error_message(body))}", status
            )
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            start = self._quote(body[:4096].decode(errors="replace"))
        raise self.error(f"answered {path} with something that is not JSON: {start!r}", status)

    def _quote(self, text: object) -> str:
        return shortened(" ".join(self.redacted(str(text)).split()), 200)

    @cached_property
    def _http(self) -> Any:
        import httpx2

        local = urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")
        http = httpx2.Client(
            headers=self._headers,
            timeout=httpx2.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_SECONDS)),
            follow_redirects=False,
            trust_env=not local,  # a proxy cannot reach this machine's loopback
        )
        weakref.finalize(self, http.close)
        return http

    def __getstate__(self) -> dict[str, Any]:
        """A pickle can be saved or passed around, so it has no key. See `credentials`."""
        public = {k: v for k, v in vars(self).items() if k != "_http"}
        return public | {"_waiting": set(), "_secrets": [], "_headers": {}}


def _split(url: str) -> tuple[str, str]:
    """Split "user:password" off the URL. No error quotes the URL, which may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", url.strip()) or "@" in parts.path:
        raise ValueError("Expected a server's URL, in the form http://HOST:PORT.")
    if parts.query:
        raise ValueError("A server's URL has no query (?…). Pass a key as api_key.")
    login, _, host = parts.netloc.rpartition("@")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}", unquote(login)


def _is_transient(answer: _Answer | Exception | None) -> bool:
    import httpx2

    if isinstance(answer, _Answer):
        return answer.status in _TRANSIENT
    return isinstance(answer, httpx2.RemoteProtocolError | httpx2.ReadError | httpx2.WriteError)


def _error_message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        reply = json.loads(body)
        return str(reply.get("error", reply)["message"])
    return body[:4096].decode(errors="replace")

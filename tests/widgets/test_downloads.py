"""Slow, failed and gated downloads, from a stand-in for the hub on loopback.

The hub's client reads its address when it is imported, so the cases run in a process of their own.
"""

import hashlib
import json
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

halfway, go_on, down = threading.Event(), threading.Event(), threading.Event()
refused = []  # the requests that came while it was down


class Hub(BaseHTTPRequestHandler):
    """Serves one folder under any name. The name says what goes wrong."""

    folder: Path

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        if self.path.endswith(".safetensors") and "/slow/" in self.path:
            self.wfile.write(body[:100])
            halfway.set()
            go_on.wait(60)
            body = body[100:]
        self.wfile.write(body)

    def answer(self):
        file = self.folder / self.path.partition("?")[0].rpartition("/")[2]
        status, code, body = 200, "", b""
        if down.is_set():
            refused.append(self.path)
            status = 503
        elif "/gated/" in self.path:
            status, code = 403, "GatedRepo"
        elif "/missing/" in self.path:
            status, code = 404, "RepoNotFound"
        elif self.path.startswith("/api/"):
            body = json.dumps(
                [] if "/tree/" in self.path else {"id": "x", "sha": "0" * 40}
            ).encode()
        elif not file.is_file():
            status, code = 404, "EntryNotFound"
        elif "/failing/" in self.path and file.suffix == ".safetensors" and self.command == "GET":
            status = 400
        else:
            body = file.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def start_hub(home):
    assert "huggingface_hub.constants" not in sys.modules
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    address = f"http://127.0.0.1:{server.server_port}"
    os.environ.update(HF_ENDPOINT=address, HF_HOME=str(home), no_proxy="127.0.0.1")
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")

    from helpers import tiny
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    Hub.folder = home / "files"
    tiny("gpt2").save_pretrained(Hub.folder)
    words = models.WordLevel({f"w{i}": i for i in range(40)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(Hub.folder)


@pytest.fixture(scope="module")
def beside_hub(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    with ProcessPoolExecutor(1, get_context("spawn"), start_hub, [home]) as pool:
        yield lambda case, *arguments: pool.submit(case, *arguments).result(200)


def stop_a_slow_download():
    from driving import move, opened, text_of

    explorer = opened()
    explorer.set(model="local/slow")
    try:
        assert halfway.wait(60), explorer.error
        explorer.stop()
        stopped = text_of(explorer, "status")
        meanwhile = move(explorer, top_k=2).model_name
    finally:
        go_on.set()
    explorer.set(model="local/slow")
    return stopped, meanwhile, move(explorer).model_name


def fail_to_download(name):
    from driving import move, opened

    explorer = opened()
    explorer.set(model=name)
    move(explorer)
    return explorer.error, move(explorer, top_k=2).model_name


def open_while_the_hub_is_down():
    from driving import opened

    import decodekit as dk

    dk.load("local/cached")
    down.set()
    try:
        return opened("local/cached").error, len(refused)
    finally:
        down.clear()


def test_a_cached_model_opens_after_one_request_while_the_hub_is_down(beside_hub):
    assert beside_hub(open_while_the_hub_is_down) == (None, 1)


def test_a_slow_download_can_be_stopped_and_taken_up_again(beside_hub):
    expected = ("Stopped loading local/slow.", "function", "local/slow")
    assert beside_hub(stop_a_slow_download) == expected


@pytest.mark.parametrize(
    ("name", "reason"),
    [("local/gated", "gated"), ("local/missing", "spelling"), ("local/failing", "connection")],
)
def test_a_download_that_fails_is_explained_and_the_sliders_still_work(name, reason, beside_hub):
    error, model = beside_hub(fail_to_download, name)
    assert error.startswith(f"Could not load the model {name!r}.")
    assert reason in error.replace(name, "")
    assert model == "function"

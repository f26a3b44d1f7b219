"""A small server on the loopback that answers as vLLM does, and fails on request."""

import json
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import torch

import decodekit as dk

WORDS = ["</s>", "a", *(f"w{i}" for i in range(2, 60))]
CHAT_MARK = 7  # the id with which its chat template starts


@cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")


def logits(ids):
    generator = torch.Generator().manual_seed(hash(tuple(ids)) % 2**31)
    return 2 * torch.randn(len(WORDS), generator=generator) + 5


def local():
    return dk.FunctionModel(logits, len(WORDS), 0)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(length)) if length else None
        self.server.seen.append((self.path, body, self.headers.get("Authorization")))
        if fault := self.server.faults and self.server.faults.pop(0):
            fault(self)
        elif self.path == "/v1/models":
            self.send({"data": [{"id": name, "max_model_len": 24} for name in self.server.names]})
        elif self.path == "/tokenize":
            text = body.get("prompt") or " ".join(m["content"] for m in body["messages"])
            self.send({"tokens": [CHAT_MARK] * ("messages" in body) + tokenizer().encode(text)})
        elif body["logprobs"] > self.server.most:
            asked = f"Requested sample logprobs of {body['logprobs']}"
            self.fail(400, f"{asked}, which is greater than max allowed: {self.server.most}")
        else:
            self.complete(body)

    do_GET = do_POST

    def complete(self, body):
        logprobs = logits(body["prompt"]).log_softmax(-1)
        drawn = int(logprobs.argmin())  # it lists the token that it drew, wherever that ranks
        ids = [drawn, *logprobs.topk(min(body["logprobs"], len(WORDS))).indices.tolist()]
        top = {f"token_id:{i}": float(logprobs[i]) for i in ids}
        name = f"token_id:{drawn}"
        lists = {"tokens": [name], "token_logprobs": [top[name]], "top_logprobs": [top]}
        self.send({"choices": [{"index": 0, "text": WORDS[drawn], "logprobs": lists}]})

    def fail(self, status, message="", **headers):
        self.send({"error": {"message": message, "code": status}}, status, **headers)

    def send(self, content, status=200, missing=0, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data) + missing}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def hang(self):
        self.server.hanging.set()
        self.server.closing.wait()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(most=20, names=("toy",)):
    """`faults` takes a function of the handler for each coming request, or None to answer it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.most, server.names = f"http://127.0.0.1:{server.server_port}", most, names
    server.seen, server.faults, server.hanging, server.closing = [], [], Event(), Event()
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()

"""A real Ollama on the loopback, with the GGUF that llama_server.py writes."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from llama_server import CONTEXT, START_SECONDS, free_port, gguf_file

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
_TURNS = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
# "smol" writes a chat as the model's own template does. "generic" has the one that Ollama picks.
_MODELS = {
    "smol": f'TEMPLATE """{_TURNS}<|im_start|>assistant\n"""\nSYSTEM {SYSTEM}',
    "generic": "",
}


def program():
    """The path of ollama. Without one a test is skipped, except in CI."""
    if found := shutil.which(os.environ.get("OLLAMA") or "ollama"):
        return found
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up("It needs ollama, on PATH or in $OLLAMA.")


@contextmanager
def running():
    """Start a server with a home of its own, and give its host and port."""
    ollama, host = program(), f"127.0.0.1:{free_port()}"
    env = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")}
    with tempfile.TemporaryDirectory() as home, (Path(home) / "log").open("w") as log:
        env |= {"HOME": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        # A session of its own, so that the model's runner ends with it.
        process = subprocess.Popen(
            [ollama, "serve"], env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(host):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ollama did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            for name, commands in _MODELS.items():
                parameters = f"PARAMETER num_thread 1\nPARAMETER num_ctx {CONTEXT}"
                file = Path(home) / "Modelfile"
                file.write_text(f"FROM {gguf_file()}\n{parameters}\n{commands}\n")
                command = [ollama, "create", name, "-f", file]
                subprocess.run(command, env=env, check=True, capture_output=True)
            yield host
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def post(host, route, body):
    """The status and the text of the answer."""
    connection = HTTPConnection(host.removeprefix("http://"), timeout=START_SECONDS)
    try:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def _answers(host):
    try:
        return bool(post(host, "/api/show", {})[0])
    except OSError:
        return False

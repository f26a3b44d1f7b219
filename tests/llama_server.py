"""A real llama-server on the loopback, with SmolLM2 written out as a GGUF."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from hashlib import blake2b
from http.client import HTTPConnection
from inspect import getsource
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "decodekit" / "gguf"
CONTEXT = 512
START_SECONDS = 240
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def program():
    """The path of llama-server. Without one a test is skipped, except in CI."""
    if found := shutil.which(os.environ.get("LLAMA_SERVER") or "llama-server"):
        return Path(found)
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up("It needs llama-server, on PATH or in $LLAMA_SERVER.")


def gguf_file(quantisation="F32"):
    """The model's file, made once. `quantisation` is a type of llama-quantize, such as Q4_0."""
    from filelock import FileLock

    version = blake2b(getsource(_write).encode(), digest_size=4).hexdigest()
    path = CACHE / version / f"SmolLM2-135M-Instruct-{quantisation}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            part = path.with_suffix(".part")
            if quantisation == "F32":
                _write(part)
            else:
                tool = program().with_name("llama-quantize")
                command = [tool, gguf_file(), part, quantisation, "1"]
                subprocess.run(command, check=True, capture_output=True)
            part.replace(path)
    return path


@contextmanager
def running(*arguments, quantisation="F32", port=None):
    """Start a server with more command-line arguments, and give its URL."""
    command, port = [program(), "-m", gguf_file(quantisation), "--offline"], port or free_port()
    command += ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", str(CONTEXT)]
    # A float32 KV cache, without which the logits are not those of transformers.
    command += ["-np", "1", "--cache-ram", "0", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    env = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, *arguments], stdout=log, stderr=log, env=env)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = log.read()[-2000:].decode(errors="replace")
                    raise RuntimeError(f"llama-server did not start:\n{tail}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _write(path):
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def read(name):
        return json.loads(Path(hf_hub_download(MODEL, name)).read_text("utf-8"))

    config, tokenizer = read("config.json"), read("tokenizer.json")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(MODEL.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    ids, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read("tokenizer_config.json")["chat_template"])

    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        name = name.removeprefix("model.").removesuffix(".weight")
        if name.startswith("layers."):
            _, layer, rest = name.split(".", 2)
            name = f"blk.{layer}.{_LAYER_NAMES[rest]}"
            if count := heads.get(_LAYER_NAMES[rest]):
                # RoPE turns neighbouring rows in llama.cpp, and a head's halves in transformers.
                tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        else:
            name = {"embed_tokens": "token_embd", "norm": "output_norm"}[name]
        writer.add_tensor(f"{name}.weight", tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

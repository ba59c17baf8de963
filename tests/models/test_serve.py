"""`python -m fla.serve` on a saved folder, and transformers' own command on that of a patched model."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from transformers.utils.import_utils import is_serve_available

from fla.data.tokenizer import byte_tokenizer
from tests.models.common import greedy_by_full_passes, tiny_model
from tests.models.patching.common import pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_serve_available(), reason="needs transformers[serving]")]


@pytest.fixture(params=["ours", "patched"])
def served(request):
    """A model, and the command for it."""
    if request.param == "ours":
        # The requests are longer than this key, which limits nothing.
        return tiny_model("kda-hybrid", "cpu", vocab_size=257, max_position_embeddings=8), ["fla.serve"]
    # The server parses a Qwen's replies by Qwen's chat template, which the byte tokenizer lacks.
    return pair("olmo_hybrid", vocab_size=257)[0], ["transformers.cli.transformers", "serve"]


@pytest.fixture
def ask(served, tmp_path):
    served[0].save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    flags = "--device", "cpu", "--host", address[0], "--port", str(address[1])
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = sys.executable, "-m", *served[1], str(tmp_path), *flags
    server = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path})

    def post(route, **body):
        data = json.dumps({"model": str(tmp_path), "max_tokens": 6, "temperature": 0} | body).encode()
        url = "http://{}:{}/v1/{}".format(*address, route)
        with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)["choices"][0]

    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(address) == 0:
                    break
            time.sleep(0.5)
        yield post
    finally:
        server.terminate()
        server.wait()


def test_chat_and_completions(served, ask):
    model, tokenizer = served[0], byte_tokenizer()

    def continuation(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return tokenizer.decode(greedy_by_full_passes(model, ids, 6)[0, -6:], skip_special_tokens=True)

    assert ask("completions", prompt="def ")["text"] == continuation("def ")
    answer = ask("chat/completions", messages=[{"role": "user", "content": "Hi"}])["message"]["content"]
    assert answer == continuation("<|endoftext|>user: Hi\nassistant: ")


def test_continuous_batching_is_refused(tmp_path):
    command = sys.executable, "-m", "fla.serve", str(tmp_path), "--continuous-batching"
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 1 and "recurrent state" in done.stderr

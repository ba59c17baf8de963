"""`python -m fla.serve` on a saved folder, and transformers' own command on that of a patched model."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from transformers.utils.import_utils import is_serve_available

from fla.cli.imports import import_all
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
    with serving(*served, tmp_path) as post:
        yield post


@contextlib.contextmanager
def serving(model, command, tmp_path, *options):
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    flags = "--device", "cpu", "--host", address[0], "--port", str(address[1])
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = sys.executable, "-m", *command, str(tmp_path), *flags, *options
    server = subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": path, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    )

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


def test_a_request_is_honoured_or_refused(tmp_path):
    model, tokenizer = tiny_model("kda", "cpu", vocab_size=257), byte_tokenizer()
    ids = torch.tensor([tokenizer.encode("def ")])

    def sampled(seed, **settings):
        torch.manual_seed(seed)
        drawn = model.generate(ids, max_new_tokens=6, do_sample=True, top_k=0, **settings)
        return tokenizer.decode(drawn[0, 4:], skip_special_tokens=True)

    with serving(model, ["fla.serve"], tmp_path) as ask:
        texts = [ask("completions", prompt="def ", temperature=2.0, seed=seed, n=1)["text"] for seed in (1, 2)]
        assert texts == [sampled(seed, temperature=2.0) for seed in (1, 2)] and texts[0] != texts[1]
        assert ask("completions", prompt="def ", temperature=None, top_p=0.9, seed=3)["text"] == sampled(3, top_p=0.9)
        assert ask("completions", prompt="def ", logit_bias={"65": 100})["text"] == "AAAAAA"
        for field, value in {"n": 2, "presence_penalty": 0.5, "echo": True}.items():
            with pytest.raises(urllib.error.HTTPError) as refusal:
                ask("completions", prompt="def ", **{field: value})
            assert f"does not support {field}" in refusal.value.read().decode()


VARIANT = """
import fla
from fla.models import register_model

class Loud(fla.KimiDeltaAttention):
    def forward(self, *args, **kwargs):
        output, *rest = super().forward(*args, **kwargs)
        return 30 * output, *rest

LoudForCausalLM = register_model("loud", Loud)
"""


@pytest.mark.parametrize("option", ["--imports", "--trust-remote-code"])
def test_a_variant_is_served(tmp_path, monkeypatch, option):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "loud", raising=False)
    (file := tmp_path / "loud.py").write_text(VARIANT)
    import_all([str(file)])
    kind, tokenizer = sys.modules["loud"].LoudForCausalLM, byte_tokenizer()
    torch.manual_seed(0)
    model = kind(
        kind.config_class(vocab_size=257, hidden_size=32, num_hidden_layers=1, num_heads=2, head_dim=16)
    ).eval()
    expected = greedy_by_full_passes(model, torch.tensor([tokenizer.encode("def ")]), 6)[0, -6:]
    with serving(model, ["fla.serve"], tmp_path / "model", option, *[file] * (option == "--imports")) as ask:
        assert ask("completions", prompt="def ")["text"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_continuous_batching_is_refused(tmp_path):
    command = sys.executable, "-m", "fla.serve", str(tmp_path), "--continuous-batching"
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 1 and "recurrent state" in done.stderr

"""Train, export, convert and generate. `make test-all` fetches llama.cpp and names its folder in LLAMA_CPP."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fla.export import main as export
from fla.train import Trainer, load_config
from tests.train.common import write_documents

SOURCE = Path(os.environ.get("LLAMA_CPP", "")).absolute()
PROGRAMS = os.pathsep.join([str(SOURCE / "bin"), os.environ["PATH"]])
TEXT = " ".join(f"{n} times {n} is {n * n}." for n in range(30))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP must name llama.cpp's source folder"),
    pytest.mark.skipif(not shutil.which("llama-debug", path=PROGRAMS), reason="llama.cpp's programs are not installed"),
    pytest.mark.filterwarnings("ignore:serve this model"),
]


def call(*command, **variables):
    options = {"env": os.environ | {"PATH": PROGRAMS} | variables, "stdin": subprocess.DEVNULL, "timeout": 300}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """llama.cpp converts only tokenizers that it knows. The tests' own process is offline."""
    folder = str(tmp_path_factory.mktemp("gpt2"))
    load = "import transformers; transformers.AutoTokenizer.from_pretrained('openai-community/gpt2')"
    call(sys.executable, "-c", f"{load}.save_pretrained({folder!r})", HF_HUB_OFFLINE="0")
    return folder


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gated-deltanet-export-tiny", {"model.num_v_heads": 4}),
        ("kda-export-tiny", {}),
        ("gated-deltanet-tiny", {"model.tie_word_embeddings": True}),
        ("kda-tiny", {"model.gate_bias": False}),
        ("qwen3.5-tiny", {}),
    ],
)
def test_llama_cpp_gives_the_trained_models_logits_and_text(name, keys, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_documents("corpus.jsonl", [TEXT[start:] for start in range(40)])
    sizes = {"steps": 30, "batch_size": 1, "eval_tokens": 128, "precision": "float32", "model.impl": "reference"}
    list(Trainer(load_config(name, data=data, tokenizer=gpt2, output="run", **sizes | keys)).run())
    if (folder := "run/final" if name.startswith("qwen") else "exported") == "exported":
        export(["run/final", folder])
    flags = [] if name.startswith("kda") else ["--no-mtp"]
    call(sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", "m.gguf", *flags)

    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/final"), AutoTokenizer.from_pretrained("run/final")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :80]
    prompt = tokenizer.decode(ids[0])
    common = ["-m", "m.gguf", "-p", prompt, "-t", 1, "-ngl", 0, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    call("llama-debug", *common, "--save-logits", "--logits-output-dir", ".")
    found, expected = torch.from_numpy(np.fromfile("llamacpp-m.bin", np.float32)), model(ids).logits[0, -1].detach()
    error = (found - expected).norm() / (expected - expected.mean()).norm()
    print(f"relative error: {error:.1e}")
    assert error < 1e-4

    text = tokenizer.decode(model.generate(ids, max_new_tokens=20, do_sample=False)[0], skip_special_tokens=True)
    assert len(text) > len(prompt) + 20
    assert call("llama-completion", *common, "-n", 20, "--temp", 0, "-no-cnv").strip() == text.strip()

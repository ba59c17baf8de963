import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fla.cli.tokenizers import vocabulary_of
from fla.data.tokenizer import byte_tokenizer
from fla.models.contract.configs import build_config
from fla.train import TrainConfig, Trainer

ROOT = Path(__file__).parents[2]
MODEL_TYPES = ["kda", "gated_deltanet"]
HYBRID = {"num_hidden_layers": 2, "attn": {"layers": [1], "num_heads": 2}}
REPEATABLE = ("step", "loss", "learning_rate", "grad_norm", "tokens", "eval_loss", "max_expert_load")


def write_documents(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def small_config(model=(), **keys):
    """A run of a second or so, on corpus.jsonl in the current folder."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 16, "intermediate_size": 64}
    defaults = {"data": "corpus.jsonl", "steps": 4, "seq_len": 32, "batch_size": 4, "precision": "float32"}
    return TrainConfig(model={"model_type": "kda", "impl": "reference"} | sizes | dict(model), **defaults | keys)


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
_LLAMA = _SIZES | {"intermediate_size": 64, "num_key_value_heads": 1}
_GDN = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
FOREIGN = {
    "llama": _LLAMA,
    "qwen3_5_text": _LLAMA | _GDN | {"head_dim": 16, "full_attention_interval": 2, "impl": "reference"},
    "gpt2": _SIZES | {"n_positions": 32},
    "mistral": _LLAMA | {"sliding_window": 5},
    "mixtral": _LLAMA | {"num_local_experts": 3},
}
_ROUTED = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "initializer_range": 0.02}
_KIMI = {"linear_head_dim": 16, "linear_num_heads": 2, "kv_lora_rank": 8, "num_key_value_heads": 2}
_KIMI |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
WITH_EXPERTS = {
    "kimi_linear": _LLAMA | _KIMI | _ROUTED | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_next": FOREIGN["qwen3_5_text"] | _ROUTED | {"shared_expert_intermediate_size": 8},
}


def foreign_config(model_type, model=(), **keys):
    """`small_config` for one of transformers' own models."""
    section = {"model_type": model_type} | (FOREIGN | WITH_EXPERTS)[model_type] | dict(model)
    return dataclasses.replace(small_config(**keys), model=section)


def model_config(section, init_from=None):
    return build_config(section, vocabulary_of(byte_tokenizer()), init_from)


def held_out(trainer):
    """The held-out sequences of a run on one source."""
    return trainer.mix.parts[0].held_out


def write_corpus(folder):
    write_documents(folder / "corpus.jsonl", [f"{n} times {n} is {n * n}\n" * (1 + n % 3) for n in range(60)])


def write_config(config, name="run.yaml"):
    Path(name).write_text(yaml.safe_dump(dataclasses.asdict(config)))
    return name


def run(config, until=None):
    """Train, and after step `until` drop the run as a crash would. Returns the steps that were taken."""
    taken = []
    for line in Trainer(config).run():
        taken.append(line["step"])
        if line["step"] == until:
            break
    return taken


def zero_tail(path):
    """As an interrupted copy leaves a file."""
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: -len(content) // 4].ljust(len(content), b"\0"))


def read_metrics(folder):
    """The figures of each step that do not depend on the clock."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key.split("/")[0] in REPEATABLE} for line in lines]


def column(lines, name):
    return [line[name] for line in lines]


@contextlib.contextmanager
def file_size_limit(size):
    """As `ulimit -f` sets it."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # It would be cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, gpu=False):
    """A new Python process, on one thread."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
    env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, text=True, **pipes)


def finish(process, status=0):
    """What the process printed, once it has ended with that status."""
    try:
        printed, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, printed + errors
    return printed + errors

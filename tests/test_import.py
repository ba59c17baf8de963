"""Importing the package, each time in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import fla

BUILD_AND_SAVE = """
import torch, fla, fla.layers, fla.models, fla.modules, fla.ops
for config, model in ((fla.KDAConfig, fla.KDAForCausalLM), (fla.GatedDeltaNetConfig, fla.GatedDeltaNetForCausalLM)):
    model = model(config(hidden_size=16, num_hidden_layers=1, num_heads=1, head_dim=16, vocab_size=10))
    model.save_pretrained(config.model_type)
    assert model(torch.arange(10)[None]).logits.isfinite().all()
"""


def run(script, folder, **environment):
    path = os.pathsep.join(filter(None, [str(Path(fla.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)


def test_works_without_a_gpu_or_triton(tmp_path):
    run(f"import sys; sys.modules['triton'] = None\n{BUILD_AND_SAVE}", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert all((tmp_path / name / "model.safetensors").exists() for name in ("kda", "gated_deltanet"))


def test_import_from_inside_transformers_is_light(tmp_path):
    """A modeling file imports `fla` halfway through its own import, and hides any error."""
    script = """
import sys, torch
import transformers.models.qwen3_next.modeling_qwen3_next
assert "fla.models.kda" in sys.modules and sys.modules["fla"].__version__
assert "datasets" not in sys.modules and "fla.ops.kernels" not in sys.modules
assert not torch.cuda.is_initialized()
"""
    run(script, tmp_path)

"""A pass as a CUDA graph gives what the pass itself does."""

import dataclasses

import numpy as np
import pytest
import torch

from fla.data.batches import Batch
from fla.train import Trainer, graphs
from tests.train.common import HYBRID, MODEL_TYPES, foreign_config, read_metrics, run, small_config

FUSED = {"impl": "fused"}


class RunnerOnTheCpu:
    """As in a graph, a call sees only the function and the tensors of the first with its key and shapes."""

    def __init__(self, *args, **kwargs):
        self.graphs = {}

    def __call__(self, function, inputs, key):
        key = key, *(x.shape for x in inputs.values())
        function, buffers = self.graphs.setdefault(key, (function, {name: x.clone() for name, x in inputs.items()}))
        return function(**{name: buffer.copy_(inputs[name]) for name, buffer in buffers.items()})


def assert_same_run(config, rel):
    graphed, plain = (Trainer(dataclasses.replace(config, output=str(x), cuda_graphs=x)) for x in (None, False))
    assert (graphed.is_graphed, plain.is_graphed) == (True, False)
    for got, wanted in zip(graphed.run(), plain.run(), strict=True):
        for key in {"loss", "grad_norm", "eval_loss"} & wanted.keys():
            assert got[key] == pytest.approx(wanted[key], rel=rel), (key, got["step"])


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_graphs_take_each_batch_and_add_up_uneven_micro_batches(on_cpu, monkeypatch, precision):
    monkeypatch.setattr(graphs, "GraphRunner", RunnerOnTheCpu)
    monkeypatch.setattr(graphs, "obstacle", lambda *args: None)
    keys = {"steps": 6, "batch_size": 5, "micro_batch_size": 2, "eval_every": 3, "eval_tokens": 64}
    assert_same_run(small_config(precision=precision, **keys), 1e-5)


def test_frozen_matrices_have_copies_like_their_neighbours(on_cpu, monkeypatch):
    """Projections of two dtypes would not be fused."""
    monkeypatch.setattr(graphs, "GraphRunner", RunnerOnTheCpu)
    monkeypatch.setattr(graphs, "obstacle", lambda *args: None)
    trainer, seen = Trainer(small_config(precision="bf16", steps=2)), set()
    frozen = trainer.model.model.layers[0].attn.k_proj.requires_grad_(False)
    before = frozen.weight.clone()
    frozen.register_forward_pre_hook(lambda module, _: seen.add((module.training, module.weight.dtype)))
    list(trainer.run())
    assert seen == {(True, torch.bfloat16), (False, torch.float32)} and torch.equal(frozen.weight, before)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "micro_batch_size"), [("kda", 2), ("gated_deltanet", None)])
def test_real_graphs_train_as_plain_passes_do_and_resume(model_type, micro_batch_size):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "expand_v": 1, "intermediate_size": 384}
    keys = {"steps": 8, "batch_size": 5, "micro_batch_size": micro_batch_size, "eval_every": 3, "save_every": 4}
    config = small_config(sizes | FUSED | {"model_type": model_type}, precision="bf16", learning_rate=1e-3, **keys)
    assert_same_run(config, 5e-3)
    broken = dataclasses.replace(config, output="broken")
    assert (run(broken, until=5), run(broken)) == ([1, 2, 3, 4, 5], [5, 6, 7, 8])
    assert read_metrics("broken") == read_metrics("None")


@pytest.mark.gpu
def test_a_hook_is_called_in_every_step():
    trainer, calls = Trainer(small_config(FUSED)), []
    trainer.model.model.register_forward_hook(lambda module, *_: calls.append(module.training))
    list(trainer.run())
    assert sum(calls) == 4


def test_a_few_counts_of_documents_serve_all():
    padded = {}
    for count in range(1, 33):
        offsets = graphs.with_empty_documents(Batch(None, None, np.arange(count + 1))).offsets
        assert offsets.tolist() == [*range(count), *[count] * (len(offsets) - count)]
        padded[count] = len(offsets) - 1
    assert sorted(set(padded.values())) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(count <= size < 1.5 * count for count, size in padded.items())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (small_config(cuda_graphs=True), "impl='reference'"),
        (small_config(HYBRID, cuda_graphs=True), "softmax layers"),
        (small_config(cuda_graphs=True, gradient_checkpointing=True), "gradient_checkpointing is on"),
        (foreign_config("llama", cuda_graphs=True), f"not a {' or a '.join(MODEL_TYPES)}"),
    ],
    ids=["reference", "hybrid", "checkpointing", "llama"],
)
def test_graphs_that_cannot_be_had_are_refused(on_cpu, config, reason):
    with pytest.raises(ValueError, match=f"cuda_graphs cannot be true: .*{reason}"):
        Trainer(config)

"""Each option takes effect beside each other one."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

from fla.models.contract import drive
from fla.train import Trainer
from tests.train.common import small_config

OPTIONS = {
    "fsdp": {},
    "compile": {"compile": True},
    "checkpointing": {"gradient_checkpointing": True},
    "bf16": {"precision": "bf16"},
    "micro-batches": {"micro_batch_size": 2},
    "clipping": {"max_grad_norm": 0.01},
}
THREE = ("fsdp", "compile", "checkpointing")


def effects_of(options, monkeypatch, backend="eager"):
    """The options that a step shows to be at work."""
    torch.compiler.reset()
    graphs, kept, dtypes, compile = [], [], [], torch.compile

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **keys: compile(function, backend=counted, **keys))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", str("fsdp" in options))
    keys = {"max_grad_norm": None} | {key: value for name in options for key, value in OPTIONS[name].items()}
    trainer = Trainer(small_config({"num_hidden_layers": 2, "intermediate_size": 72}, steps=1, **keys))
    model = trainer.model
    model.lm_head.register_forward_hook(lambda _, args, out: dtypes.append(out.dtype) if model.training else None)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
            list(trainer.run())
    finally:
        trainer.processes.leave()
    assert len(graphs) <= 1
    moments = [state["exp_avg"] for state in trainer._optimizers.adamw.state.values()]
    sharded = isinstance(moments[0], DTensor)
    seen = {
        "fsdp": sharded,
        "compile": graphs,
        "checkpointing": not any(72 in shape and 32 not in shape for shape in kept),  # Of an MLP, only weights.
        "bf16": set(dtypes) == {torch.bfloat16},
        "micro-batches": len(dtypes) == 2,
        # After one step Adam's first moment is a tenth of the gradient that it was given.
        "clipping": torch.nn.utils.get_total_norm([x.to_local() if sharded else x for x in moments]) < 0.0011,
    }
    return {name for name, holds in seen.items() if holds}


@pytest.mark.parametrize(
    "options",
    [
        THREE,
        *(
            pytest.param(pair, marks=[pytest.mark.slow] * ("compile" in pair))
            for pair in itertools.combinations(OPTIONS, 2)
        ),
        pytest.param(tuple(OPTIONS), marks=pytest.mark.slow),
    ],
    ids="+".join,
)
def test_options_do_not_cancel_each_other(on_cpu, monkeypatch, options):
    assert effects_of(options, monkeypatch) == set(options)


@pytest.mark.slow
def test_inductor_keeps_the_checkpointing_of_sharded_blocks(on_cpu, monkeypatch):
    assert effects_of(THREE, monkeypatch, "inductor") == set(THREE)


def test_a_cpu_run_beside_a_gpu_can_compile_and_checkpoint(on_cpu, monkeypatch):
    """The stand-in for the compiler starts CUDA at its first call, as the real one does wherever there is a GPU."""
    model = Trainer(small_config()).model

    def start_cuda():
        monkeypatch.setattr(torch.cuda, "_initialized", True)

    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(DefaultDeviceType, "get_device_type", lambda: "cuda")
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *args, **kwargs: start_cuda() or f(*args, **kwargs))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "init", start_cuda)
        drive(model).compile_blocks()
    ids = torch.ones(1, 8, dtype=torch.long)
    assert checkpoint(model, ids, labels=ids, use_reentrant=False).loss.isfinite()

"""Models with routed experts: their load, and its balancing."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses.fake_tensor import DataDependentOutputException

from fla.train import Trainer, checkpoints
from tests.train.common import WITH_EXPERTS, column, foreign_config, read_metrics, run

pytestmark = pytest.mark.usefixtures("on_cpu")


def saved_bias(folder):
    (bias,) = (x for name, x in load_file(f"{folder}/final/model.safetensors").items() if "correction_bias" in name)
    return bias


@pytest.mark.parametrize("keys", [{}, {"micro_batch_size": 3, "gradient_checkpointing": True}], ids=str)
def test_a_step_logs_the_load_and_moves_the_bias_against_it(keys):
    trainer, chosen = Trainer(foreign_config("kimi_linear", steps=1, **keys)), []
    ids, _, offsets = trainer.mix.pack(trainer.mix.of_step(1, 4, 0))
    with trainer.model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: chosen.append(out[2])):
        for document in torch.tensor(ids).split(torch.tensor(offsets).diff().tolist(), dim=1):
            trainer.model(document, use_cache=False)
    load = torch.cat(chosen).flatten().bincount(minlength=16).float()
    (line,) = trainer.run()
    assert line["max_expert_load"] == pytest.approx((load.max() / load.mean()).item())
    assert line["unused_experts"] == (load == 0).float().mean()
    moves = (load.mean() - load).sign()
    torch.testing.assert_close(saved_bias(trainer.folder), 4 * line["learning_rate"] * (moves - moves.mean()))


def test_balancing_keeps_the_experts_in_use():
    configs = (foreign_config("kimi_linear", steps=60, balance_experts=x) for x in (True, False))
    balanced, left = (sum(column(Trainer(config).run(), "unused_experts")[-10:]) / 10 for config in configs)
    assert balanced < 0.1 and left > 0.3


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next"])
def test_the_auxiliary_loss_is_minimised_by_default_and_not_reported(model_type):
    def first_step(model=(), **keys):
        trainer = Trainer(foreign_config(model_type, {"router_aux_loss_coef": 500} | dict(model), steps=1, **keys))
        (line,) = trainer.run()
        assert trainer.model.config.output_router_logits == bool(model)
        return line["loss"], line["grad_norm"]

    balanced, plain = first_step(), first_step(balance_experts=False)
    assert balanced == first_step({"output_router_logits": True}, balance_experts=False)
    assert balanced[0] == plain[0] and balanced[1] > 1.5 * plain[1]


def test_a_model_whose_layers_are_all_dense_has_no_load():
    (line,) = Trainer(foreign_config("qwen3_next", {"mlp_only_layers": [0, 1]}, steps=1)).run()
    assert "max_expert_load" not in line


@pytest.mark.parametrize("model_type", WITH_EXPERTS)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_resumes_with_the_balancing_that_it_began_with(monkeypatch, model_type, is_old):
    config = foreign_config(model_type, save_every=2, output="out")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "RECIPE", 1 if is_old else checkpoints.RECIPE)
        run(config, until=2)
    assert run(config) == [3, 4]
    run(dataclasses.replace(config, output="unbroken", balance_experts=not is_old))
    assert read_metrics("out") == read_metrics("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", WITH_EXPERTS)
def test_compiled_blocks_are_balanced_alike(monkeypatch, model_type):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    config = foreign_config(model_type, {"router_aux_loss_coef": 50} if "qwen" in model_type else {}, steps=3)
    compiled = list(Trainer(dataclasses.replace(config, compile=True, gradient_checkpointing=True)).run())
    plain = list(Trainer(config).run())
    for key in ("loss", "grad_norm", "max_expert_load"):
        assert column(compiled, key) == pytest.approx(column(plain, key), rel=1e-4)


@pytest.mark.slow
def test_a_dense_block_is_recomputed_alike_after_the_compiler_gives_up_on_the_experts(monkeypatch):
    """It does so by itself with transformers 5.17. The dropout shows that no random number is lost."""
    refused = []

    def backend(graph, inputs):
        if "grouped_mm" in graph.code:
            refused.append(graph)
            raise DataDependentOutputException(torch.ops.aten._local_scalar_dense.default)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    config = foreign_config("kimi_linear", {"attention_dropout": 0.5}, steps=2, compile=True)
    checkpointed = list(Trainer(dataclasses.replace(config, gradient_checkpointing=True)).run())
    plain = list(Trainer(config).run())
    assert refused
    for key in ("loss", "grad_norm", "max_expert_load"):
        assert column(checkpointed, key) == pytest.approx(column(plain, key), rel=1e-4)

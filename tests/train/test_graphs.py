"""A pass as a CUDA graph gives what the pass itself does. On a CPU, a stand-in replays."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from fla.models.contract import Driver
from fla.runtime.autograd import has_memory_to_spare
from fla.runtime.tracing import as_if_captured
from fla.train import Trainer, graphs, passes
from tests.ranks import ON_GPU
from tests.train.common import HYBRID, foreign_config, model_config, read_metrics, run, small_config

FUSED = {"impl": "fused" if ON_GPU else "reference"}
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "expand_v": 1, "intermediate_size": 384} | FUSED
GDN = {"model_type": "gated_deltanet"}
UNEVEN = {"steps": 6, "batch_size": 5, "micro_batch_size": 2, "eval_every": 3, "eval_tokens": 64}
BF16 = UNEVEN | {"precision": "bf16", "learning_rate": 1e-3}
CALM = {"initializer_range": 0.02}
RUNS = {
    "kda": small_config(SIZES, **BF16),
    "float32": small_config(FUSED, **UNEVEN),
    "hybrid": small_config(SIZES | GDN | HYBRID | {"tie_word_embeddings": True}, **BF16 | {"micro_batch_size": None}),
    "checkpointed": small_config(SIZES | HYBRID, gradient_checkpointing=True, **BF16),
    "qwen": foreign_config("qwen3_5_text", FUSED | CALM, gradient_checkpointing=True, **BF16),
    "llama": foreign_config("llama", CALM, **BF16),
    "dropout": foreign_config("gpt2", {"attn_pdrop": 0.0}, gradient_checkpointing=True, **BF16),
    "compiled": foreign_config("llama", CALM, compile=True, **BF16),
    "recomputed": foreign_config("llama", CALM, compile=True, gradient_checkpointing=True, **BF16),
}
GPU_ONLY = "dropout", "compiled", "recomputed"
TOLERANCE = 5e-3 if ON_GPU else 1e-5


class RunnerOnTheCpu:
    """As in a graph, a call sees only the function and the tensors of the first with its key and shapes."""

    def __init__(self, *args, **kwargs):
        self.graphs = {}

    def prepare(self, function, inputs, key):
        key = key, *(x.shape for x in inputs.values())
        function, buffers = self.graphs.setdefault(key, (function, {name: x.clone() for name, x in inputs.items()}))

        def replay():
            with as_if_captured():
                return function(**{name: buffer.copy_(inputs[name]) for name, buffer in buffers.items()})

        return replay

    def reset(self):
        self.graphs = {}


def allow_graphs(monkeypatch):
    """A CPU keeps only the obstacle of hooks."""
    monkeypatch.setattr(passes, "has_room", lambda *_: True)  # Other tests share the GPU.
    if not ON_GPU:
        monkeypatch.setattr(graphs, "GraphRunner", RunnerOnTheCpu)
        monkeypatch.setattr(graphs, "obstacle", lambda driver, _: driver.hooks_obstacle())


@pytest.fixture
def anywhere(monkeypatch):
    allow_graphs(monkeypatch)


def assert_same_lines(got, wanted, rel):
    for line, plain in zip(got, wanted, strict=True):
        for key in {"loss", "grad_norm", "eval_loss"} & plain.keys():
            assert line[key] == pytest.approx(plain[key], rel=rel), (key, line["step"])


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.gpu] if x in GPU_ONLY else []) for x in RUNS])
def test_graphs_train_as_plain_passes_do(anywhere, name):
    graphed, plain = (Trainer(dataclasses.replace(RUNS[name], output=str(x), cuda_graphs=x)) for x in (None, False))
    lines = list(graphed.run())
    assert (graphed.is_graphed, plain.is_graphed) == (True, False)
    has_masks = RUNS[name].model.get("attn") or name in ("qwen", "llama", "dropout")  # In place of each document alone
    assert_same_lines(lines, list(plain.run()), 5e-3 if has_masks else TOLERANCE)


def test_a_graphed_run_resumes_bit_for_bit(anywhere):
    config = dataclasses.replace(RUNS["kda"], save_every=3, cuda_graphs=True, output="broken")
    assert (run(config, until=4), run(config)) == ([1, 2, 3, 4], [4, 5, 6])
    run(dataclasses.replace(config, output="unbroken"))
    assert read_metrics("broken") == read_metrics("unbroken")


@pytest.mark.parametrize(
    ("times", "is_graphed", "keeps_more"), [(1.1, False, False), (1.5, True, False), (3, True, True)]
)
def test_spare_memory_goes_to_graphs_and_then_to_keeping_more(anywhere, monkeypatch, times, is_graphed, keeps_more):
    monkeypatch.setattr(passes, "has_room", lambda device, needed: times >= needed)
    add_gradients, kept = Driver.add_gradients, []
    monkeypatch.setattr(
        Driver, "add_gradients", lambda *a, **k: kept.append(has_memory_to_spare()) or add_gradients(*a, **k)
    )
    lines = list((trainer := Trainer(config := dataclasses.replace(RUNS["kda"], steps=2))).run())
    assert (trainer.is_graphed, kept[-1], has_memory_to_spare()) == (is_graphed, keeps_more, False)
    assert_same_lines(lines, list(Trainer(dataclasses.replace(config, cuda_graphs=False)).run()), TOLERANCE)


def test_a_run_keeps_less_if_keeping_more_runs_out_of_memory(anywhere, monkeypatch):
    def add_gradients(*args, own=Driver.add_gradients, **kwargs):
        if has_memory_to_spare():
            raise torch.OutOfMemoryError
        return own(*args, **kwargs)

    monkeypatch.setattr(Driver, "add_gradients", add_gradients)
    trainer = Trainer(dataclasses.replace(RUNS["kda"], steps=2))
    assert len(list(trainer.run())) == 2 and trainer.is_graphed


def test_graphs_give_up_their_memory_for_an_evaluation_that_may_need_it(anywhere, monkeypatch):
    monkeypatch.setattr(passes, "has_room", lambda device, needed: needed < 1.5)
    trainer, held, evaluate = Trainer(RUNS["kda"]), [], Trainer._evaluate

    def note(*args):
        runner = trainer._passes._graphs._runner
        held.append(len(runner._graphs if ON_GPU else runner.graphs))
        return evaluate(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_evaluate", note)
        lines = list(trainer.run())
    assert held == [0, 0] and trainer.is_graphed
    assert_same_lines(lines, list(Trainer(dataclasses.replace(RUNS["kda"], cuda_graphs=False)).run()), TOLERANCE)


def test_a_step_whose_last_capture_fails_counts_each_pass_once(anywhere, monkeypatch):
    def prepare(runner, function, inputs, place, own=graphs.GraphRunner.prepare):
        if place[1]:
            raise RuntimeError("refused")
        return own(runner, function, inputs, place)

    monkeypatch.setattr(graphs.GraphRunner, "prepare", prepare)
    lines = list((trainer := with_own_mlp("buffer", steps=1)).run())
    assert len(lines) == 1 and not trainer.is_graphed and trainer.model.model.layers[0].mlp.mean == 3


@pytest.mark.parametrize("oddity", ["a shared module", "no named head"])
def test_an_unusual_model_keeps_its_float32_weights(anywhere, monkeypatch, oddity):
    def train(cuda_graphs):
        torch.manual_seed(0)
        config = dataclasses.replace(RUNS["kda"], steps=2, eval_every=1, cuda_graphs=cuda_graphs)
        model = AutoModelForCausalLM.from_config(model_config(config.model))
        if oddity == "a shared module":
            model.model.layers[1].mlp = model.model.layers[0].mlp
            model._tied_weights_keys = {"model.layers.1.mlp": "model.layers.0.mlp"}
        trainer, weights = Trainer(config, model=model), list(model.parameters())
        if oddity == "no named head":
            monkeypatch.setattr(model, "get_output_embeddings", lambda: None)
        lines = list(trainer.run())
        assert list(map(id, model.parameters())) == list(map(id, weights))
        return lines

    assert_same_lines(train(True), train(False), TOLERANCE)


def test_frozen_matrices_have_copies_like_their_neighbours(anywhere):
    """Projections of two dtypes would not be fused."""
    trainer = Trainer(dataclasses.replace(RUNS["kda"], steps=2, cuda_graphs=True))
    frozen = trainer.model.model.layers[0].attn.k_proj.requires_grad_(False)
    before = frozen.weight.clone()
    list(trainer.run())
    assert frozen.weight in set(graphs.matrices_of(trainer.model)) and torch.equal(frozen.weight, before)


SCHEDULE, INNER, NAMED, SPACE = {"passes": 0}, [0], [0], SimpleNamespace(passes=0)


class Own(nn.Module):
    """A variant's MLP, which reads its weight in float32."""

    def __init__(self, habit):
        super().__init__()
        self.inner, self.habit, self.gain, self.passes = nn.Linear(32, 32), habit, 1.0, 0
        self.spare = nn.Parameter(torch.ones(1), requires_grad=habit == "unused")
        self.clock = torch.zeros((), device="cpu")
        self.register_buffer("mean", torch.zeros(()))
        self.own_python, self.own_numpy = random.Random(0), np.random.default_rng(0)
        self.own_torch = torch.Generator()

    @property
    def named(self):
        return NAMED

    def forward(self, x):
        gain = self.gain
        match self.habit if self.training else None:
            case "attribute":
                self.passes += 1
                gain = self.passes
            case "global":
                SCHEDULE["passes"] += 1
            case "clock":
                gain = self.clock.add_(1).item()
            case "frozen":
                gain = self.spare.add_(1).clone()
            case "property":
                self.named[0] += 1
            case "comprehension":
                [INNER.append(0) for _ in range(1)]
            case "namespace":
                SPACE.passes += 1
            case "own python":
                self.own_python.random()
            case "own numpy":
                self.own_numpy.random()
            case "own torch":
                torch.rand((), generator=self.own_torch, device="cpu")
            case "torch":
                gain = torch.rand((), device="cpu")
            case "python":
                random.random()
            case "numpy":
                np.random.rand()
            case "waits":
                gain = 1 + (x.sum().item() > 0)
            case "synchronizes":
                torch.cuda.synchronize()
            case "buffer":
                gain = self.mean.add_(1).clone()
        with torch.autocast(x.device.type, enabled=False):
            return self.inner(x.float()) * gain


def with_own_mlp(habit, **keys):
    torch.manual_seed(0)
    config = small_config(FUSED, **BF16 | keys)
    model = AutoModelForCausalLM.from_config(model_config(config.model))
    model.model.layers[0].mlp = Own(habit)
    return Trainer(config, model=model)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (None, None),
        ("buffer", None),
        ("frozen", None),
        *((habit, "changes an attribute or a variable") for habit in ("property", "comprehension", "namespace")),
        *((f"own {habit}", "random numbers on the CPU") for habit in ("torch", "python", "numpy")),
        *((habit, "changes an attribute or a variable") for habit in ("attribute", "global", "clock")),
        *((habit, "random numbers on the CPU") for habit in ("torch", "python", "numpy")),
        ("unused", "each trained parameter one gradient"),
        pytest.param("waits", "waits for the GPU in " + __file__, marks=pytest.mark.gpu),
        pytest.param("synchronizes", "a capture failed", marks=pytest.mark.gpu),
    ],
)
def test_a_variant_gets_graphs_unless_they_would_change_it(anywhere, caplog, habit, reason):
    lines = list((trainer := with_own_mlp(habit, steps=3)).run())
    assert trainer.is_graphed == (reason is None) and (reason or "") in caplog.text
    assert_same_lines(lines, list(with_own_mlp(habit, steps=3, cuda_graphs=False).run()), TOLERANCE)


def test_true_refuses_what_the_rehearsal_finds(anywhere):
    with pytest.raises(ValueError, match=r"cuda_graphs cannot be true: .*random numbers"):
        list(with_own_mlp("torch", cuda_graphs=True).run())


@pytest.mark.parametrize(("changes", "stays_graphed"), [({2}, True), ({1, 2, 3, 4}, False)])
def test_a_change_between_steps_takes_effect(anywhere, changes, stays_graphed):
    def train(trainer):
        for line in trainer.run():
            if line["step"] in changes:
                trainer.model.model.layers[0].mlp.gain *= 3
            yield line

    lines = list(train(trainer := with_own_mlp(None)))
    assert trainer.is_graphed == stays_graphed
    assert_same_lines(lines, list(train(with_own_mlp(None, cuda_graphs=False))), TOLERANCE)


@pytest.mark.parametrize("place", ["module", "parameter"])
@pytest.mark.parametrize("after", [0, 2])
def test_a_hook_is_called_in_every_later_step(anywhere, place, after):
    trainer, calls = Trainer(small_config(FUSED)), []
    steps, block = trainer.run(), trainer.model.model.layers[0]
    assert len([next(steps) for _ in range(after)]) == after and trainer.is_graphed
    if place == "module":
        block.register_forward_hook(lambda module, *_: calls.append(module.training))
    else:
        block.mlp.up_proj.weight.register_hook(lambda _: calls.append(True))
    list(steps)
    assert sum(calls) == 4 - after


def test_a_few_counts_of_documents_serve_all():
    rooms = {count: graphs.room_for(count) for count in range(2, 33)}
    assert sorted(set(rooms.values())) == [2, 3, 4, 6, 8, 12, 16, 24, 32] and graphs.room_for(1) == 2
    assert all(count <= room < 1.5 * count for count, room in rooms.items())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (small_config(cuda_graphs=True), "impl='reference'"),
        (small_config(HYBRID, cuda_graphs=True), "softmax layers without flash attention"),
        (foreign_config("llama", cuda_graphs=True), "not on a GPU"),
    ],
    ids=["reference", "hybrid", "llama"],
)
def test_graphs_that_cannot_be_had_are_refused(on_cpu, config, reason):
    with pytest.raises(ValueError, match=f"cuda_graphs cannot be true: .*{reason}"):
        Trainer(config)

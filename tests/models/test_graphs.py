"""The CUDA graphs of `generate`: when they are kept, dropped and freed."""

import gc
import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

import fla
from fla.models.decoding.stepper import Stepper
from fla.runtime.graphs import GraphRunner
from fla.runtime.modules import KEPT
from tests.layers.common import assert_agree
from tests.models.common import tiny_model, tokens
from tests.models.test_decoding import STOCK, TWO, WHOLE, build, prompts


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], GraphRunner.capture
    monkeypatch.setattr(GraphRunner, "capture", lambda *args: made.append(1) or capture(*args))
    return made


def assert_right(model, device, rows=2, length=9, new=5, tolerance=1e-4):
    call = prompts(device, [length - row % 3 for row in range(rows)]) | {"max_new_tokens": new}
    ours = model.generate(**call, **WHOLE)
    mask = torch.nn.functional.pad(call["attention_mask"], (0, new), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected = model(ours.sequences, attention_mask=mask, position_ids=positions, use_cache=False).logits
    assert_agree(torch.stack(ours.logits, 1), expected[:, length - 1 : -1], tolerance)


@TWO
def test_what_is_known_of_a_model_lasts_until_it_changes(kind, device, monkeypatch):
    monkeypatch.setattr(Stepper, "may_step", lambda _: True)
    model, ids = build(kind, device), tokens(device, 1, 3)

    def is_kept_over(change):
        model.generate(ids, max_new_tokens=1)
        before = KEPT[model]
        change()
        model.generate(ids, max_new_tokens=1)
        return KEPT[model] is before

    def as_trl_does():
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
        model.gradient_checkpointing_disable()

    assert is_kept_over(as_trl_does)
    assert is_kept_over(lambda: model.load_state_dict(model.state_dict()))
    assert not is_kept_over(lambda: model.load_state_dict(model.state_dict(), assign=True))
    assert not is_kept_over(lambda: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.clone()))
    assert not is_kept_over(lambda: setattr(model.config, "num_hidden_layers", 1))
    assert not is_kept_over(lambda: get_peft_model(model, LoraConfig(target_modules=["up_proj"])))
    assert not is_kept_over(lambda: fla.free_graphs(model))
    assert not is_kept_over(fla.free_graphs)
    assert model.bfloat16() not in KEPT


def test_a_hook_that_holds_its_model_does_not_keep_it_alive(device, monkeypatch):
    monkeypatch.setattr(Stepper, "may_step", lambda _: True)
    model = build("kda", device)
    model.lm_head.register_forward_hook(lambda *_, owner=model: None)
    model.generate(tokens(device, 1, 3), max_new_tokens=1)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.gpu
def test_attention_that_is_not_ours_is_captured_for_one_call(device, captures):
    model = build("kimi_linear", device)
    with torch.inference_mode():
        assert_right(model, device, new=300)
    assert len(captures) == 2 and not KEPT[model].idle


@pytest.mark.gpu
@TWO
def test_one_graph_serves_all_lengths_and_sees_updates(kind, device, captures, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = build(kind, device)
    with torch.inference_mode():
        assert_right(model, device)
    assert_right(model, device, rows=3, length=70, new=300)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    assert_right(model, device, rows=4)
    assert len(captures) == 1 and len(replays) == 4 + 299 + 4


@pytest.mark.gpu
@TWO
@pytest.mark.parametrize("rows", [1, 3, 40, 140])
def test_sixteen_bits_and_autocast(kind, rows, device):
    model = build(kind, device)
    for _ in range(2):  # The second call must not read the first one's casts.
        with torch.autocast("cuda", torch.bfloat16):
            assert_right(model, device, rows, tolerance=0.05)
        with torch.no_grad():
            model.lm_head.weight.neg_()
    assert_right(model.bfloat16(), device, rows, tolerance=0.05)


@pytest.mark.gpu
@TWO
def test_threads_generate_at_once(kind, device):
    model = build(kind, device)
    calls = [prompts(device, [7 + i] * (1 + 3 * i)) | {"max_new_tokens": 40} for i in range(4)]
    expected = [model.generate(**call) for call in calls]
    fla.free_graphs(model)

    def run(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            model.generate(**call, do_sample=True)
            return model.generate(**call)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, calls * 3), expected * 3))


def memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
@TWO
def test_a_call_keeps_no_state_and_a_deleted_model_nothing(kind, device):
    memory()
    build(kind, device).generate(tokens(device, 64, 5), max_new_tokens=3)  # cuBLAS keeps a workspace for each stream.
    before, model = memory(), build(kind, device)
    model.generate(tokens(device, 64, 5), max_new_tokens=3)
    kept = memory()
    model.generate(tokens(device, 64, 900), max_new_tokens=3)
    assert memory() == kept
    alive = weakref.ref(model)
    del model
    assert memory() == before and alive() is None


class ReadsOnTheHost(torch.nn.Identity):
    def forward(self, x):
        return x if x.isfinite().all() else x.nan_to_num()


class Counts(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def fail_a_capture_and_go_on():
    model, ids = tiny_model("kda", "cuda"), tokens("cuda", 2, 12)

    def sample(**options):
        torch.manual_seed(1)
        return model.generate(ids, max_new_tokens=5, do_sample=True, **options)

    expected, head = sample(**STOCK), model.lm_head
    for part, cause in [(ReadsOnTheHost, "a capture failed"), (Counts, "changes its own attributes")] * 2:
        model.lm_head = torch.nn.Sequential(head, part())
        with pytest.warns(UserWarning, match=cause):
            assert torch.equal(sample(), expected)
        model.lm_head = head
        assert torch.equal(sample(), expected)
    spare = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30


@pytest.mark.gpu
def test_what_cannot_be_captured_runs_as_it_is():
    """In a process of its own, so that a failure spoils no other test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(fail_a_capture_and_go_on).result()


@pytest.mark.gpu
def test_an_offloaded_static_cache(model, device):
    ids = tokens(device, 2, 12)
    offloaded = model.generate(ids, max_new_tokens=8, cache_implementation="offloaded_static")
    assert torch.equal(offloaded, model.generate(ids, max_new_tokens=8))

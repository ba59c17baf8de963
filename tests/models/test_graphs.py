import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from transformers import CompileConfig

from tests.layers.common import assert_agree
from tests.models.common import pad, tiny_model, tokens

WITH_CACHE = {"return_dict_in_generate": True}


def test_a_gpu_gets_a_graph_unless_asked_to_compile(monkeypatch):
    model = tiny_model("kda", "cpu")
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr("fla.models.graphs.GraphRunner.__call__", lambda *_: "replayed")
    assert model.get_compiled_call(None)() == "replayed"
    assert model.get_compiled_call(CompileConfig()).__module__ != "fla.models.graphs"


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_static_cache_replays_a_cuda_graph(model, device, padded, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    reserved = []
    for seed in range(4):
        ids, mask = pad([tokens(device, 1, 16, seed)[0], tokens(device, 1, 9 if padded else 16)[0]], 16, "left")
        options = {"attention_mask": mask, "max_new_tokens": 12, "output_logits": True} | WITH_CACHE
        graphed, plain = model.generate(ids, cache_implementation="static", **options), model.generate(ids, **options)
        assert torch.equal(graphed.sequences, plain.sequences) and graphed.past_key_values.get_seq_length() == 27
        assert_agree(torch.stack(graphed.logits), torch.stack(plain.logits))
        reserved.append(torch.cuda.memory_reserved())
    assert len(replays) == 4 * 11 and reserved[-1] == reserved[-2]


@pytest.mark.gpu
def test_a_graph_skips_no_hook_and_loses_no_hidden_state(model, device):
    ids, calls = tokens(device, 2, 12), []
    options = {"max_new_tokens": 5, "output_hidden_states": True} | WITH_CACHE
    static, plain = model.generate(ids, cache_implementation="static", **options), model.generate(ids, **options)
    assert_agree(static.hidden_states[2][-1], plain.hidden_states[2][-1])
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert torch.equal(model.generate(ids, max_new_tokens=5, cache_implementation="static"), plain.sequences)
    assert len(calls) == 5


@pytest.mark.gpu
def test_an_offloaded_static_cache_gets_no_graph(model, device):
    ids = tokens(device, 2, 12)
    with pytest.warns(UserWarning, match="the cache is offloaded"):
        offloaded = model.generate(ids, max_new_tokens=8, cache_implementation="offloaded_static")
    assert torch.equal(offloaded, model.generate(ids, max_new_tokens=8))


class ReadsOnTheHost(torch.nn.Identity):
    def forward(self, x):
        return x if x.isfinite().all() else x.nan_to_num()


def fail_a_capture_and_go_on():
    model, ids = tiny_model("kda", "cuda"), tokens("cuda", 2, 12)

    def sample(**options):
        torch.manual_seed(1)
        return model.generate(ids, max_new_tokens=5, do_sample=True, cache_implementation="static", **options)

    expected, head = sample(disable_compile=True), model.lm_head
    for _ in range(2):  # The second failure is in a pool taken over from a finished call.
        model.lm_head = torch.nn.Sequential(head, ReadsOnTheHost())
        with pytest.raises(RuntimeError, match="disable_compile=True"):
            sample()
        assert torch.equal(sample(disable_compile=True), expected)
        model.lm_head = head
        assert torch.equal(sample(), expected)
    spare = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30


@pytest.mark.gpu
def test_a_failed_capture_names_the_way_out_and_leaves_the_gpu_usable():
    """In a process of its own, so that a failure spoils no other test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(fail_a_capture_and_go_on).result()

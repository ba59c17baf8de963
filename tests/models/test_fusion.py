"""Models on the modules' kernels: what is fused, recomputed, replayed and overwritten."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from fla.models.utils import Cache
from fla.modules import backend
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens

pytest.importorskip("triton")
pure = pytest.mark.parametrize("name", ["kda", "gdn"])
SMALL = {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "expand_v": 1}  # Its narrow projections are bundled.


def both(name, device, **options):
    return [tiny_model(name, device, impl=impl, **SMALL | options) for impl in ("fused", "reference")]


@pytest.mark.parametrize(("name", "options"), [("kda", {}), ("gdn-hybrid", {"num_hidden_layers": 2})])
def test_training_matches_the_reference(name, options, device, replays):
    fused, reference = both(name, device, fuse_linear_cross_entropy=True, use_l2warp=True, **options)
    for seed in range(3):
        ids, cu_seqlens = tokens(device, 1, 20, seed), torch.tensor([0, 3 + seed, 19], device=device)
        loss, expected = (model.train()(ids, labels=ids, cu_seqlens=cu_seqlens).loss for model in (fused, reference))
        assert_agree(loss, expected)
        assert_gradients_agree(gradients(fused, loss), gradients(reference, expected))
    assert replays


def test_a_retained_graph_runs_twice(device):
    model, ids = both("kda", device)[0].train(), tokens(device, 1, 9)
    loss = model(ids, labels=ids).loss
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, first, second))


def test_cheap_results_are_not_kept(device, monkeypatch):
    made, run = {}, backend.run

    def watch(name, options, *tensors):
        results = run(name, options, *tensors)
        made.setdefault(name, weakref.ref(results[0].untyped_storage()))
        return results

    monkeypatch.setattr(backend, "run", watch)
    ids = tokens(device, 1, 9)
    loss = both("kda", device)[0].train()(ids, labels=ids).loss
    gc.collect()
    assert loss.requires_grad and made["project_forward"]() is not None
    assert made["convolve_forward"]() is None and "swiglu_forward" not in made


def test_every_hook_runs_once_and_is_heeded(device, replays):
    (fused, reference), ids, calls = both("kda", device), tokens(device, 1, 1), Counter()
    names = [name for name, _ in fused.model.layers[0].named_modules()]
    with torch.no_grad():
        cache = fused(ids).past_key_values
        for _ in range(3):
            fused(ids, past_key_values=cache)

    def hook(name):
        def scale(module, inputs, output):
            calls[name] += 1
            return (output[0] * 1.5, *output[1:]) if isinstance(output, tuple) else output * 1.5

        return scale

    for name in names:
        handles = [
            model.model.layers[0].get_submodule(name).register_forward_hook(hook(name)) for model in (fused, reference)
        ]
        with torch.no_grad():
            assert_agree(*(model(ids, past_key_values=copy.deepcopy(cache)).logits for model in (fused, reference)))
        for handle in handles:
            handle.remove()
    assert calls == dict.fromkeys(names, 2) and replays


def test_lora_on_some_layers(device):
    config, ids = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False), tokens(device, 1, 9)
    found = []
    for base in both("gdn", device, fuse_linear_cross_entropy=True):
        torch.manual_seed(0)
        model = get_peft_model(base, config).train()
        found.append(gradients(model, model(input_ids=ids, labels=ids).loss))
    assert_gradients_agree(*found)


@pure
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_decoding_overwrites_the_states(name, padded, device, replays):
    (fused, reference), ids = both(name, device), tokens(device, 2, 9)
    mask = torch.ones_like(ids)
    mask[0, [0, 6]] = mask[1, 8] = int(not padded)
    expected, cache = reference(ids, mask).logits, fused(ids[:, :4], mask[:, :4]).past_key_values
    states = [cache[0]["recurrent_state"], *cache[0]["conv_state"]]
    for t in range(4, 9):
        replays.clear()
        logits = fused(ids[:, t : t + 1], mask[:, : t + 1] if padded else None, past_key_values=cache).logits
        assert_agree(logits[mask[:, t] == 1, 0], expected[mask[:, t] == 1, t])
    assert all(x is y for x, y in zip(states, [cache[0]["recurrent_state"], *cache[0]["conv_state"]], strict=True))
    assert_agree(states[0], reference(ids, mask).past_key_values[0]["recurrent_state"])
    # Three norms, the layer and the MLP. The layer launches its projections, convolution, step and norm.
    assert len(replays) == 5 and replays[1].count("stream") == (5 if name == "kda" else 4)


@torch.no_grad()
def test_a_replay_heeds_changed_settings_and_weights(device, replays):
    (fused, reference), ids = both("kda", device), tokens(device, 1, 1)
    for _ in range(3):
        fused(ids)
    for change in (
        lambda layer: setattr(layer.o_norm, "eps", 1.0),
        lambda layer: setattr(layer, "allow_neg_eigval", True),
        lambda layer: setattr(layer.v_proj, "weight", torch.nn.Parameter(-layer.v_proj.weight)),
        lambda layer: setattr(layer.k_conv1d, "activation", None),
    ):
        for model in (fused, reference):
            change(model.model.layers[0].attn)
        assert_agree(fused(ids).logits, reference(ids).logits)


def test_states_that_are_needed_are_not_overwritten(device):
    model, ids = tiny_model("kda", device), tokens(device, 1, 6)

    def is_overwritten(prefill, step, cache):
        with prefill():
            state = model(ids[:, :5], past_key_values=cache).past_key_values[0]["recurrent_state"]
        before = state.detach().clone()
        with step():
            model(ids[:, 5:], past_key_values=cache)
        return not torch.equal(state, before)

    recording = Cache()
    recording.activate_past_recording()
    assert is_overwritten(torch.no_grad, torch.no_grad, Cache())
    assert is_overwritten(torch.inference_mode, torch.inference_mode, Cache())
    assert not is_overwritten(torch.no_grad, torch.no_grad, recording)
    assert not is_overwritten(torch.no_grad, torch.enable_grad, Cache())
    assert not is_overwritten(torch.enable_grad, torch.no_grad, Cache())
    assert not is_overwritten(torch.inference_mode, torch.no_grad, Cache())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replays_under_autocast(device, mode, replays):
    model, ids = both("kda", device)[0], tokens(device, 1, 18)

    def run():
        with mode(), torch.autocast(device.type, torch.bfloat16):
            prompt = model(ids[:, :17])
            return torch.cat([prompt.logits, model(ids[:, 17:], past_key_values=prompt.past_key_values).logits], 1)

    first = run()
    run()
    replays.clear()
    assert torch.equal(run(), first) and len(replays) == 10
    assert_agree(first, both("kda", device)[1](ids).logits, 0.03)


def test_fuse_keys_choose_the_twins(device, monkeypatch):
    names, run, ids = [], backend.run, tokens(device, 1, 3)
    monkeypatch.setattr(backend, "run", lambda name, *args: names.append(name) or run(name, *args))
    both("gdn", device, fuse_norm=False, fuse_swiglu=False, fuse_cross_entropy=False)[0](ids, labels=ids)
    assert names == ["project_forward", "convolve_forward", "then_linear_forward"]


@torch.no_grad()
def test_a_replay_tells_submodules_apart_by_name(device, replays):
    (fused, reference), ids = both("kda", device), tokens(device, 1, 1)
    for _ in range(3):
        fused(ids)
    for model in (fused, reference):
        mlp = model.model.layers[0].mlp
        mlp._modules = {name: mlp._modules[name] for name in ("up_proj", "gate_proj", "down_proj")}
    assert_agree(fused(ids).logits, reference(ids).logits)


def test_a_backward_ignores_the_autocast_around_it(device):
    model, ids = both("kda", device, fuse_linear_cross_entropy=True)[0].train(), tokens(device, 1, 9)
    mlp, x = model.model.layers[0].mlp, model.model.embeddings(ids)
    expected, loss = gradients(mlp, mlp(x.detach()).sum()), mlp(x.detach()).sum()
    with torch.autocast(device.type, torch.bfloat16):
        found = gradients(mlp, loss)
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@torch.no_grad()
def test_a_copied_cache_layer_has_its_own_states(device):
    model, ids = tiny_model("kda", device), tokens(device, 1, 6)
    cache, fork = model(ids[:, :5]).past_key_values, Cache()
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    assert torch.equal(*(model(ids[:, 5:], past_key_values=x).logits for x in (cache, fork)))

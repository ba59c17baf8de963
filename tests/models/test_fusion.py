"""Models on the modules' kernels: what is fused, recomputed, replayed and overwritten."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from fla import KimiDeltaAttention
from fla.models.utils import Cache
from fla.modules import backend
from fla.runtime.autograd import with_memory_to_spare
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens

pytest.importorskip("triton")
pure = pytest.mark.parametrize("name", ["kda", "gdn"])
SMALL = {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "expand_v": 1}  # Its narrow projections are bundled.


def count_launches(recording):
    return sum("Recorder.launch" in repr(step) for _, step in recording.steps)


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


def watch_kernels(monkeypatch):
    """Gives the name of each forward of the modules' kernels that is called, with the storage of its first result."""
    made = []

    def watch(name, function):
        def watched(*args):
            results = function(*args)
            made.append((name, weakref.ref(results[0].untyped_storage())))
            return results

        return watched

    for name in backend.kernels().__all__:
        if name.endswith("_forward"):
            monkeypatch.setattr(backend.kernels(), name, watch(name, getattr(backend.kernels(), name)))
    return made


@pytest.mark.parametrize("adapted", [False, True])
def test_cheap_results_are_not_kept(adapted, device, monkeypatch):
    made, ids, model = watch_kernels(monkeypatch), tokens(device, 1, 9), both("kda", device)[0]
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"])) if adapted else model
    loss = model.train()(input_ids=ids, labels=ids).loss
    gc.collect()
    made = dict(made)
    assert loss.requires_grad and made["convolve_forward"]() is None and "swiglu_forward" not in made
    assert adapted or made["project_forward"]() is not None


@pure
def test_with_memory_to_spare_nothing_is_found_again(name, device, monkeypatch):
    made, ids, model = watch_kernels(monkeypatch), tokens(device, 1, 70), both(name, device)[0].train()
    lean = gradients(model, model(ids, labels=ids).loss)
    made.clear()
    with with_memory_to_spare():
        assert_gradients_agree(gradients(model, model(ids, labels=ids).loss), lean)
    assert [name for name, _ in made].count("convolve_forward") == len(model.model.layers)


def test_checkpointing_convolves_no_third_time(device, monkeypatch):
    made, ids, model = watch_kernels(monkeypatch), tokens(device, 1, 9), both("gdn", device)[0].train()
    model.gradient_checkpointing_enable()
    model(ids, labels=ids).loss.backward()
    assert [name for name, _ in made].count("convolve_forward") == 2


@pure
def test_gradients_pass_through_a_cache(name, device):
    found, ids = [], tokens(device, 2, 12)
    for model in both(name, device):
        cache = model(ids[:, :5]).past_key_values
        model(ids[:, 5:8], past_key_values=cache)
        found.append(gradients(model, model(ids[:, 8:], past_key_values=cache).logits.square().sum()))
    assert_gradients_agree(*found)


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
    assert len(replays) == 5 and count_launches(replays[1]) == (5 if name == "kda" else 4)


CHANGES = {
    "attn.allow_neg_eigval": True,
    "attn.lower_bound": -2.0,
    "attn.use_short_conv": False,
    "attn.k_conv1d.activation": None,
    "attn.o_norm.activation": "swish",
    "attn.o_norm.eps": 1.0,
    "attn_norm.eps": 1.0,
}


@torch.no_grad()
def test_a_replay_heeds_each_setting_and_weight(device, replays):
    models, ids = both("kda", device), tokens(device, 1, 2)
    *_, usual = (models[0](ids).logits for _ in range(3))
    weights = {name: torch.nn.Parameter(p.flip(0) + 1) for name, p in models[0].model.layers[0].named_parameters()}
    for path, value in (CHANGES | weights).items():
        (owner, _, name), copies = path.rpartition("."), copy.deepcopy(models)
        for model in copies:
            setattr(model.model.layers[0].get_submodule(owner), name, value)
        changed, expected = (model(ids).logits for model in copies)
        assert_agree(changed, expected, name=path)
        assert not torch.equal(changed, usual), path
    assert replays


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


def test_fuse_keys_choose_the_references(device, monkeypatch):
    made, ids = watch_kernels(monkeypatch), tokens(device, 1, 3)
    both("gdn", device, fuse_norm=False, fuse_swiglu=False, fuse_cross_entropy=False)[0](ids, labels=ids)
    assert [name for name, _ in made] == ["project_forward", "convolve_forward", "norm_linear_forward"]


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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_takes_in_a_norm_in_torch(mode, device, replays):
    (fused, reference), ids = both("kda", device), tokens(device, 1, 1)
    fused.model.layers[0].attn.o_norm.impl = "reference"
    with mode():
        for _ in range(3):
            assert_agree(fused(ids).logits, reference(ids).logits)
    assert replays


def test_a_subclass_may_override_a_submodule(device):
    class SharedKeys(KimiDeltaAttention):
        k_proj = property(lambda self: self.q_proj)

    (fused, reference), ids = both("kda", device), tokens(device, 1, 3)
    fused.model.layers[0].attn.__class__ = SharedKeys
    reference.model.layers[0].attn.k_proj = reference.model.layers[0].attn.q_proj
    assert_agree(fused(ids).logits, reference(ids).logits)

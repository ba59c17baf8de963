"""A cache that the caller writes to, or that checkpointing meets twice."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, StaticCache

from fla.layers.utils import get_layer_cache, update_layer_cache
from fla.models.utils import Cache
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.layers.test_delta import both_layers, build
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import mixer_of, pair


@pytest.mark.parametrize("way", ["by key", "by update", "by layer"])
@torch.no_grad()
def test_assigned_states_take_effect(model, device, way):
    ids, other = tokens(device, 2, 10), tokens(device, 2, 9, seed=1)
    cache, source = model(other).past_key_values, model(ids[:, :9]).past_key_values
    kept = copy.deepcopy([source[0], source[1]])
    for i in range(2):
        if way == "by key":
            for name, state in source[i].items():
                cache[i][name] = state
        elif way == "by update":
            cache[i].update(source[i])
        else:
            cache[i] = source[i]
    assert_agree(model(ids[:, 9:], past_key_values=cache).logits, model(ids).logits[:, 9:])
    torch.testing.assert_close([source[0], source[1]], kept, rtol=0, atol=0)  # The step overwrote none of them.


@both_layers
@pytest.mark.parametrize("length", [1, 5])
def test_a_state_without_its_convolutions_and_one_that_is_cleared(kind, device, length):
    (layer, x), used, fresh = build(kind, device), Cache(), Cache()
    with torch.no_grad():
        layer(x, past_key_values=used)
    state, x = used[0]["recurrent_state"].clone().requires_grad_(), x[:, :length]
    used[0]["conv_state"] = [torch.zeros_like(history) for history in used[0]["conv_state"]]
    with torch.no_grad():
        fresh[0] = {"recurrent_state": state}
        assert_agree(*(layer(x, past_key_values=cache)[0] for cache in (fresh, used)))
    used[0].update(recurrent_state=None, conv_state=None)
    assert_agree(layer(x, past_key_values=used)[0], layer(x)[0])
    used[0]["recurrent_state"] = state
    assert torch.autograd.grad(layer(x, past_key_values=used)[0].sum(), state)[0].any()
    with pytest.raises(ValueError, match="a cache's key"):
        used[0]["recurent_state"] = state


@both_layers
def test_checkpointing_a_layer_with_a_used_cache(kind, device):
    """Truncated backpropagation, with two checkpoints before one backward, the second around two calls."""
    layer, x = build(kind, device)

    def run(wrap):
        cache = Cache()
        with torch.no_grad():
            layer(x[:, :20], past_key_values=cache)

        def go_on(*pieces):
            return torch.cat([layer(piece, past_key_values=cache)[0] for piece in pieces], 1)

        y = torch.cat([wrap(go_on, x[:, 20:40]), wrap(go_on, x[:, 40:50], x[:, 50:])], 1)
        return gradients(layer, y.square().sum()), cache

    expected, plain = run(lambda function, *pieces: function(*pieces))
    actual, cache = run(lambda *args: checkpoint(*args, use_reentrant=False))
    assert_gradients_agree(actual, expected)
    assert cache.get_seq_length() == 70
    assert_agree(cache[0]["recurrent_state"], plain[0]["recurrent_state"])


def test_checkpointing_a_model_with_a_used_cache(model, device):
    ids, found = tokens(device, 2, 20), []
    for wrap in (lambda function, x: function(x), lambda *args: checkpoint(*args, use_reentrant=False)):
        with torch.no_grad():
            cache = model(ids[:, :8]).past_key_values
        logits = wrap(lambda x, cache=cache: model(x, (ids > 9).long(), past_key_values=cache).logits, ids[:, 8:])
        found.append(gradients(model, logits.square().sum()))
        assert cache.get_seq_length() == 20
    assert_gradients_agree(*found)


def test_what_checkpointing_cannot_repeat_is_refused():
    ours, patched = tiny_model("kda", "cpu"), pair("qwen3_5_text")[0]
    layer, mixer, x = ours.model.layers[0].attn, mixer_of(patched), torch.randn(1, 6, 64, requires_grad=True)
    caches = Cache(), StaticCache(ours.config, 20), DynamicCache(config=patched.config)
    for call, reentrant in [
        (lambda x: layer(x, past_key_values=caches[0])[0], True),
        (lambda x: layer(x, past_key_values=caches[1])[0], False),
        (lambda x: mixer(x, caches[2]), False),
    ]:
        with pytest.raises(ValueError, match="its cache has moved on"):
            checkpoint(call, x, use_reentrant=reentrant).sum().backward()
    assert caches[0].get_seq_length() == caches[1].get_seq_length() == 6
    for model in (ours, patched):  # Each pass makes its own cache.
        y = checkpoint(lambda x, model=model: model(inputs_embeds=x).logits, x, use_reentrant=True)
        x.grad = None
        y.sum().backward()
        assert_agree(x.grad, torch.autograd.grad(model(inputs_embeds=x).logits.sum(), x)[0])
    patched.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="drop the cache"):
        patched(inputs_embeds=x, past_key_values=caches[2])


def test_a_layer_of_ones_own_keeps_its_states_in_the_cache():
    layer, cache, state, history = SimpleNamespace(layer_idx=1), Cache(), torch.randn(2, 1, 4, 4), torch.randn(2, 4, 3)
    assert get_layer_cache(layer, None) is get_layer_cache(layer, cache) is update_layer_cache(layer, None) is None
    update_layer_cache(layer, cache, recurrent_state=state, conv_state=(history,), offset=5)
    stored = cache.update(recurrent_state=2 * state, conv_state=None, layer_idx=1)
    assert torch.equal(stored["recurrent_state"], 2 * state) and cache.get_seq_length(1) == 6
    assert torch.equal(get_layer_cache(layer, cache)["conv_state"][0], history)
    assert get_layer_cache(SimpleNamespace(layer_idx=0), cache) is None
    with pytest.raises(ValueError, match="must be a tuple"):
        cache.update(conv_state=history, layer_idx=1)
    with pytest.raises(TypeError, match="ffn_state"):
        cache.update(ffn_state=history, layer_idx=1)
    with pytest.raises(ValueError, match="a tensor for each convolution"):
        cache.update(conv_state=(history, None), layer_idx=1)
    with pytest.raises(ValueError, match="one tensor, got a tuple"):
        cache.update(recurrent_state=(state, state), layer_idx=1)
    assert cache.update(recurrent_state=state, conv_state=(None, None, None), layer_idx=0)["conv_state"] is None
    for helper in (get_layer_cache, update_layer_cache):
        with pytest.raises(TypeError, match="Cache, got a DynamicCache"):
            helper(layer, DynamicCache())


@torch.no_grad()
def test_generate_neither_loses_an_initial_state_nor_a_token(device):
    model, ids = tiny_model("kda", device), tokens(device, 1, 4).repeat(1, 2)
    state = torch.randn_like(model(ids).past_key_values[0]["recurrent_state"])

    def tuned(**count):
        cache = Cache()
        for i in range(2):
            cache.update(recurrent_state=state, layer_idx=i, **count)
        return cache

    def assert_generates(cache, **options):
        options |= {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        found = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options)
        expected = model(found.sequences, past_key_values=tuned(offset=0)).logits[:, 7:-1]
        assert_agree(torch.stack(found.logits, 1), expected)

    for options in ({}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}):
        assert_generates(tuned(offset=0), **options)
    with pytest.raises(ValueError, match="offset=0 for an initial state"):
        assert_generates(tuned())
    used = model(ids[:, :4], past_key_values=tuned(offset=0)).past_key_values
    with pytest.raises(ValueError, match="would lose the states"):
        assert_generates(used, prompt_lookup_num_tokens=3)
    assert_generates(used)


def test_detach_cuts_the_gradient_at_the_piece_and_keeps_the_context(model, device):
    ids, cache = tokens(device, 2, 12), Cache()
    first, second = (model.get_input_embeddings()(piece).detach().requires_grad_() for piece in ids.split(6, 1))
    model(inputs_embeds=first, past_key_values=cache)
    logits = model(inputs_embeds=second, past_key_values=cache.detach()).logits
    logits.sum().backward()
    assert first.grad is None and second.grad.any()
    assert_agree(logits, model(ids).logits[:, 6:])

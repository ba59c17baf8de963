"""Training passes that are replayed as CUDA graphs give what the passes themselves do."""

import copy
import gc

import pytest
import torch

from fla.models.patching import short_steps
from fla.runtime.modules import KEPT, Fingerprint
from tests.layers.common import assert_agree, gradients
from tests.models.common import tokens
from tests.models.patching.common import pair
from tests.models.patching.test_whole import adapted, shaken

SIZES = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


def test_lengths_are_rounded_to_a_few():
    found = {length: short_steps.rounded(length, 8, 64) for length in range(1, 8193)}
    assert all(length <= size <= max(length + 63, 1.125 * length) for length, size in found.items())
    assert len(set(found.values())) == 40 and found[2048] == 2048


CHANGES = {
    "a hook": lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None),
    "a weight": lambda model: model.model.norm.to(torch.float64),
    "a module": lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.SiLU()),
    "a setting": lambda model: setattr(model.model.norm, "eps", 1.0),
    "a frozen weight": lambda model: model.model.layers[0].mlp.up_proj.lora_A.requires_grad_(False),
    "a merge": lambda model: model.model.layers[0].mlp.up_proj.merge(),
    "a scale": lambda model: model.model.layers[0].mlp.up_proj.scale_layer(2),
    "checkpointing": lambda model: model.gradient_checkpointing_enable(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_fingerprint_sees(change):
    model = adapted(pair("qwen3_5_text")[0]).base_model.model
    parts = [model.model.layers, model.model.norm]
    fingerprint = Fingerprint(parts)
    model.train()(tokens("cpu", 1, 4)).logits.sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert fingerprint.matches(parts)
    change(model)
    assert not fingerprint.matches(parts)


def test_only_our_own_code_is_captured():
    def is_captured(model):
        return short_steps.steps_of(getattr(model.model, "model", model.model)) is not None

    assert is_captured(pair("qwen3_5_text")[0]) and is_captured(pair("olmo_hybrid")[0])
    assert is_captured(adapted(pair("qwen3_5_text")[0]))
    assert not is_captured(adapted(pair("qwen3_5_text")[0], lora_dropout=0.1))
    assert not is_captured(pair("qwen3_5_moe_text")[0]) and not is_captured(pair("kimi_linear")[0])
    (model := pair("qwen3_5_text")[0])(tokens("cpu", 1, 4), output_hidden_states=True)
    assert is_captured(model)


@pytest.fixture
def replayed(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(short_steps, "has_room", lambda *_: True)  # Other tests share the GPU.
    return replays


def batch_of(form, step):
    length = (120, 128, 101, 250, 230, 115, 256)[step]
    ids = tokens("cuda", 1 if form == "packed" else 2, length, step)
    places = torch.arange(length, device="cuda")[None]
    marks = {
        "dense": {},
        "padded": {"attention_mask": ((places >= step) & (places < length - ids[:, :1] % 9)).long()},
        "packed": {"position_ids": places % (60, 50, 200, 70, 90, 5, 40)[step]},
        "packed rows": {"position_ids": places.expand(2, -1) % (31 + step)},
    }[form]
    real = marks.get("attention_mask", torch.ones_like(ids)).bool()
    return {"input_ids": ids, "labels": ids.where(real & real.roll(1, 1), -100)} | marks


def loss_of(model, batch):
    with torch.autocast("cuda", torch.bfloat16):
        return model(**batch).loss


def as_it_is(model):
    twin = copy.deepcopy(model)
    next(x for x in twin.modules() if hasattr(x, "linear_attn")).register_forward_hook(lambda *_: None)
    return twin


def assert_same_gradients(pairs):
    assert_agree(*(torch.cat([x.flatten() for x in gradients(*each).values()]) for each in pairs), 1e-2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model trains without")
@pytest.mark.parametrize(
    ("family", "form", "lora"),
    [
        *(("qwen3_5_text", form, False) for form in ("dense", "padded", "packed", "packed rows")),
        ("qwen3_5_text", "packed", True),
        ("olmo_hybrid", "padded", False),
    ],
)
def test_graphs_follow_batches_and_weights(family, form, lora, replayed):
    model = shaken(pair(family, "cuda", **SIZES)[0])[0]
    if lora:
        model.bfloat16().gradient_checkpointing_enable()
        model = adapted(model)
    plain = as_it_is(model)
    for step in range(7):
        losses = [loss_of(each, batch_of(form, step)) for each in (model, plain)]
        assert_agree(*losses, 1e-3)
        assert_same_gradients(zip((model, plain), losses, strict=True))
        with torch.no_grad():
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter *= 1.05
    # The first pass of each shape runs as it is. Packed batches have more shapes: one document, and rows without spare.
    assert len(replayed) == {"packed": 8, "packed rows": 6}.get(form, 10)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model trains without")
def test_passes_may_interleave_and_gradients_add_up(replayed):
    model = shaken(pair("qwen3_5_text", "cuda", **SIZES)[0])[0]
    plain, batches = as_it_is(model), [batch_of("packed", step) for step in (0, 3, 1, 4)]
    for each in (model, plain):
        for batch in batches:
            loss_of(each, batch).backward()
        first, second, third = (loss_of(each, batch) for batch in batches[:3])
        (first + 2 * second).backward(retain_graph=True)
        (third + second).backward()
    assert len(replayed) >= 12
    assert_agree(*(torch.cat([x.grad.flatten() for x in each.parameters()]) for each in (model, plain)), 1e-2)


@pytest.mark.gpu
def test_graphs_use_no_memory_that_torch_may_free(replayed):
    model = shaken(pair("qwen3_5_text", "cuda", **SIZES)[0])[0]
    plain, batch = as_it_is(model), batch_of("dense", 0)
    for _ in range(2):
        loss_of(model, batch).backward()
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile's graphs do
    torch.cuda.empty_cache()
    assert_same_gradients((each, loss_of(each, batch)) for each in (model, plain))
    loss, weight = loss_of(model, batch), model.model.norm.weight
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="weights moved"):
        loss.backward()


@pytest.mark.gpu
def test_graphs_go_with_a_change_and_with_the_model(replayed):
    model, calls = pair("qwen3_5_text", "cuda", **SIZES)[0].train(), []
    for step in range(3):
        loss_of(model, batch_of("dense", step)).backward()
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        loss_of(model, batch_of("dense", 0)).backward()
    assert len(replayed) == 4 and len(calls) == 1 and model.model not in KEPT
    for step in range(2):
        loss_of(model, batch_of("dense", step)).backward()
    gc.collect()
    count = len(KEPT)
    model.cpu()
    assert len(replayed) == 6 and len(KEPT) == count - 1
    loss_of(model.cuda(), batch_of("dense", 0)).backward()
    del model
    gc.collect()
    assert len(KEPT) == count - 1

"""The parts beside the mixers: norms, MLPs, softmax layers, blocks, the loss and LoRA."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_flatten

import fla
from fla.models.patching import heads
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import families, pair, stock_model
from tests.models.test_fusion import watch_kernels


def batch(device, length=20):
    ids = tokens(device, 1, length)
    return {"input_ids": ids, "labels": ids.where(ids > 30, -100), "use_cache": False}


def shaken(*models):
    """Norms start at values that would hide their weights."""
    for model in models:
        torch.manual_seed(1)
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):
                parameter.data += 0.3 * torch.randn(parameter.shape).to(parameter)
    return [model.train() for model in models]


def patched_parts(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "fla_patch" in vars(module)}


@families(
    quick=["qwen3_5_text", "olmo_hybrid"],
    among=["qwen3_5_text", "olmo_hybrid", "kimi_linear", "qwen3_5_moe_text", "lara_mini"],
)
def test_a_training_step_on_the_kernels(family, device):
    model, stock = shaken(*pair(family, device, "fused"))
    more = {"output_router_logits": True} if family == "qwen3_5_moe_text" else {}
    actual, expected = (each(**batch(device), **more) for each in (model, stock))
    assert_agree(actual.loss, expected.loss)
    assert_gradients_agree(gradients(model, actual.loss), gradients(stock, expected.loss))


def test_the_parts_that_are_patched_and_those_that_are_not():
    known = {"", "model", "0", "1", "input_layernorm", "post_attention_layernorm", "norm", "mlp", "self_attn"}
    assert patched_parts(pair("qwen3_5_text")[0]) == known | {"linear_attn", "q_norm", "k_norm"}
    assert "patched by fla" not in repr(pair("kimi_linear")[0].model.layers[1].self_attn).split("\n")[1]
    model = stock_model("qwen3_5_text")
    model.model.layers[0].mlp.act_fn = torch.nn.GELU()
    model.model.norm.forward = lambda x: 2 * x
    expected = model(tokens("cpu", 1, 9)).logits
    assert_agree(fla.patch(model)(tokens("cpu", 1, 9)).logits, expected)
    assert [hasattr(x, "fla_patch") for x in (model.model.norm, *(y.mlp for y in model.model.layers))] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("changed", ["Qwen3_5RMSNorm._norm", "rotate_half"])
def test_a_part_that_computes_something_else_keeps_its_code(changed, monkeypatch):
    monkeypatch.setattr(f"transformers.models.qwen3_5.modeling_qwen3_5.{changed}", lambda *x: x[-1].sin())
    (model, stock), ids = pair("qwen3_5_text"), tokens("cpu", 1, 9)
    assert "mlp" in patched_parts(model) and (
        "self_attn" if changed == "rotate_half" else "q_norm"
    ) not in patched_parts(model)
    assert_agree(model(ids).logits, stock(ids).logits)


def test_the_loss_forms_no_logits_but_a_slice_of_those_that_count(device, monkeypatch):
    monkeypatch.setattr(heads, "TOKENS_AT_ONCE", 64)
    monkeypatch.setattr("fla.modules.loss.LOGITS_AT_ONCE", 100)
    (model, stock), inputs, rows = shaken(*pair("qwen3_5_text", device)), batch(device, 300), []
    inputs["labels"][:, :200] = -100
    model.lm_head.register_forward_hook(lambda _, x, logits: rows.append(logits.numel() // 100))
    output, expected = model(**inputs), stock(**inputs)
    converted = convert_to_fp32(output)
    assert output[0] is output["loss"] is converted.loss and rows == [64, 64]
    assert_agree(output.loss, expected.loss)
    assert_gradients_agree(gradients(model, output.loss), gradients(stock, expected.loss))


READERS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "index": lambda output: output[1],
    "tuple": lambda output: output.to_tuple()[1],
    "get": lambda output: output.get("logits"),
    "items": lambda output: dict(output.items())["logits"],
    "values": lambda output: list(output.values())[1],
    "leaf": lambda output: tree_flatten(output)[0][1] / 1,
    "leaf in a list": lambda output: torch.cat([tree_flatten(output)[0][1]]),
    "accelerate": lambda output: convert_to_fp32(output).logits,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_logits_that_are_read_have_their_gradients(read, device):
    found = []
    for model in shaken(*pair("qwen3_5_text", device, tie_word_embeddings=True)):
        output = model(**batch(device))
        with torch.no_grad():
            read(output)
        logits = read(output)
        assert type(logits) is torch.Tensor
        found.append(gradients(model, output.loss + logits.sin().mean()))
    assert_gradients_agree(*found)


def test_logits_are_the_forward_passes_whenever_they_are_read(device):
    model, stock = shaken(*pair("qwen3_5_text", device))
    with torch.autocast(device.type, torch.bfloat16):
        output, expected = model(**batch(device)), stock(**batch(device)).logits
    output = convert_to_fp32(output)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    assert output.logits.dtype == torch.float32
    assert_agree(output.logits, expected, 2e-2)
    assert torch.equal(pickle.loads(pickle.dumps(output)).logits, output.logits)
    output = model(**batch(device))
    with torch.no_grad():
        model.lm_head.weight += 1
    with pytest.raises(RuntimeError, match="read it before changing"):
        output.logits  # noqa: B018


def test_logits_outlast_an_update_through_data(device):
    model, stock = shaken(*pair("qwen3_5_text", device))
    (output := model(**batch(device))).loss.backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    assert_agree(output.logits, stock(**batch(device)).logits)


@pytest.mark.parametrize("change", ["backward", "fused step", "adapter"])
def test_a_cache_that_was_not_asked_for_is_never_stale(change, device):
    model, ids = adapted(pair("qwen3_5_text", device)[0]).train(), tokens(device, 1, 8)
    model(ids, labels=ids).loss.backward()
    with model.disable_adapter() if change == "adapter" else contextlib.nullcontext():
        output = model(ids, labels=ids)
    if change == "backward":
        output.loss.backward()
    elif change == "fused step":
        torch.optim.AdamW(model.parameters(), fused=True).step()
    assert "logits=tensor" in repr(output) and len(output.to_tuple()) == 3
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        model(ids, past_key_values=output.past_key_values)


def test_a_copy_of_data_parallel_gives_the_models_loss(device):
    model = pair("qwen3_5_text", device)[0].train()
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, twin in copies.items():  # What `replicate` does for each GPU
        for name, x in [*module._modules.items(), *module._parameters.items()]:
            setattr(twin, name, x * 1 if isinstance(x, torch.Tensor) else copies.get(x))
    assert_agree(copies[model](**batch(device)).loss, model(**batch(device)).loss)


def test_a_cache_that_was_not_asked_for_is_there_when_read(device):
    (model, stock), ids = shaken(*pair("qwen3_5_text", device)), tokens(device, 2, 12)
    cache = convert_to_fp32(model(ids[:, :8], labels=ids[:, :8])).past_key_values
    assert_agree(model(ids[:, 8:], past_key_values=cache).logits, stock(ids).logits[:, 8:])
    unasked, asked = (model(ids, labels=ids, **more) for more in ({}, {"use_cache": True}))
    unasked.loss.backward()
    torch.optim.SGD(model.parameters()).step()
    assert asked.past_key_values.get_seq_length() == 12


def test_other_forms_of_the_loss(device):
    model, stock = shaken(*pair("qwen3_5_text", device))
    inputs = batch(device)
    for more in ({"num_items_in_batch": 7}, {"shift_labels": inputs["input_ids"]}, {"return_dict": False}):
        assert_agree(*(each(**inputs, **more)[0] for each in (model, stock)))
    assert_agree(*(each.eval()(**inputs).loss for each in (model, stock)))
    model.train().loss_function = lambda logits, **_: logits.mean()
    assert_agree(model(**inputs).loss, stock(**inputs).logits.mean())


def adapted(base, **options):
    torch.manual_seed(0)
    settings = {"r": 8, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(base, LoraConfig(**settings)).train()


def both_adapted(kind, device, **options):
    if kind == "kda":
        bases = [tiny_model(kind, device, impl=impl, num_hidden_layers=1) for impl in ("fused", "reference")]
    else:
        bases = pair(kind, device, "fused")
    return [adapted(base, **options) for base in bases]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kda"])
def test_plain_lora_is_fused(kind, device, monkeypatch):
    (model, stock), made, called = both_adapted(kind, device), watch_kernels(monkeypatch), []
    expected = stock(**batch(device)).loss
    monkeypatch.setattr("peft.tuners.lora.layer.Linear.forward", lambda *args: called.append(1))
    loss = model(**batch(device)).loss
    assert not called and {"project_forward", "norm_linear_forward", "swiglu_linear_forward"} <= dict(made).keys()
    assert_agree(loss, expected)
    assert_gradients_agree(gradients(model, loss), gradients(stock, expected))


def test_adapters_stay_float32_on_a_bfloat16_model(device):
    model, stock = (adapted(base.bfloat16()) for base in pair("qwen3_5_text", device, "fused"))
    found = [gradients(each, each(**batch(device)).loss) for each in (model, stock.float())]
    assert all(x.dtype == torch.float32 for x in found[0].values())
    assert_agree(*(torch.cat([x.flatten() for x in each.values()]) for each in found), 5e-2)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_dropout": 0.5}, {"lora_bias": True}], ids=str)
def test_other_adapters_are_called(options, device):
    found = []
    for model in both_adapted("qwen3_5_text", device, target_modules=["gate_proj", "down_proj"], **options):
        torch.manual_seed(0)
        found.append(gradients(model, model(**batch(device, 5)).loss))
    assert_gradients_agree(*found)


@torch.no_grad()
def test_lora_that_is_off_merged_or_doubled(device):
    models, ids = both_adapted("qwen3_5_text", device, target_modules=["up_proj", "out_proj"]), tokens(device, 1, 3)

    def check():
        assert_agree(*(model(ids).logits for model in models))

    with models[0].disable_adapter(), models[1].disable_adapter():
        check()
    for model in models:
        torch.manual_seed(0)
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        model.base_model.set_adapter(["default", "second"])
    check()
    for model in models:
        model.merge_adapter()
    check()


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_200_steps_follow_the_unpatched_loss_curve_in_bfloat16(lora, device):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    curves = []
    for model in pair("qwen3_5_text", device, **sizes):
        model = adapted(model.bfloat16(), init_lora_weights=True, lora_alpha=16) if lora else model.train()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for step in range(200):
            ids = (tokens(device, 8, 64, step) % 3).cumsum(1) % 100  # Each token has three likely successors.
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        curves.append(F.avg_pool1d(torch.stack(losses)[None], 10)[0])
    print("curves", lora, curves[1][[0, -1]].tolist(), (curves[0] / curves[1] - 1).abs().max().item())
    assert curves[1][-1] < 0.9 * curves[1][0]
    torch.testing.assert_close(*curves, rtol=0.02, atol=0)

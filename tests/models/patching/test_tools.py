"""A patched model under the tools of fine-tuning. Only a patched one keeps the documents apart."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, StaticCache

import fla
from fla.models.patching.short_steps import steps_of
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tokens
from tests.models.patching.common import MAIN, families, loss_of, mixer_of, pair, stock_model
from tests.models.patching.test_packing import marks, one_by_one
from tests.models.patching.test_whole import batch
from tests.ops.cases import DEVICE
from tests.ranks import BACKEND, on_ranks, with_ranks

LENGTHS = [5, 7]


def packed(model, mark="position_ids"):
    return model(tokens(DEVICE, 1, 12), **{mark: marks(DEVICE, LENGTHS)[mark]})


def apart(stock):
    return [one_by_one(stock, tokens(DEVICE, 1, 12), LENGTHS)]


def assert_same_step(model, stock):
    actual, expected = packed(model), apart(stock)
    assert_agree(actual[0], expected[0])
    assert_gradients_agree(gradients(model, loss_of(actual)), gradients(stock, loss_of(expected)))


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@families(quick=["qwen3_5_text"], among=[*MAIN, "qwen3_next"])
@pytest.mark.parametrize("first", ["patch", "peft"])
def test_lora(family, first):
    stock, model = (stock_model(family, DEVICE) for _ in range(2))
    model = with_lora(fla.patch(model)) if first == "patch" else fla.patch(with_lora(model))
    assert_same_step(model, stock := with_lora(stock))
    assert_agree(packed(model.merge_and_unload())[0], apart(stock)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", {"target_modules": ["in_proj_qkv"], "modules_to_save": ["linear_attn.norm", "conv1d"]}),
        ("kimi_linear", {"target_modules": ["f_b_proj", "g_a_proj"]}),
        ("kimi_linear", {"target_modules": ["o_proj"], "modules_to_save": ["forget_gate"]}),
    ],
)
def test_adapters_on_some_parts(family, options, impl):
    model, stock = (with_lora(each, **options) for each in pair(family, DEVICE, impl))
    assert_same_step(model, stock)


@families(among=MAIN)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    model, stock = pair(family, DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model.train(), stock)


def test_copies_stay_patched_and_have_their_own_weights():
    model, stock = pair("kimi_linear", DEVICE)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(mixer_of(model).o_proj.weight)
    for each in copies:
        assert_agree(packed(each)[0], apart(stock)[0])
    assert "patched by fla" in repr(mixer_of(model)) and "patched" not in repr(stock)


def test_hidden_states_are_still_recorded():
    actual, expected = (each(tokens(DEVICE, 1, 5), output_hidden_states=True) for each in pair("qwen3_5_text", DEVICE))
    assert_agree(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))


@families(quick=["kimi_linear"], among=MAIN)
@pytest.mark.parametrize("first", ["patch", "offload"])
@torch.no_grad()
def test_offloading(family, first):
    from accelerate import cpu_offload
    from accelerate.hooks import remove_hook_from_module

    stock, model = (stock_model(family, DEVICE) for _ in range(2))
    model = cpu_offload(fla.patch(model), DEVICE) if first == "patch" else fla.patch(cpu_offload(model, DEVICE))
    assert mixer_of(model).conv1d.weight.is_meta
    assert_agree(packed(model.train())[0], apart(stock)[0])
    assert_agree(packed(remove_hook_from_module(model, recurse=True))[0], apart(stock)[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN)
def test_loading_with_a_device_map(family, tmp_path):
    (stock := stock_model(family)).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.0": "disk"}, "offload_folder": tmp_path / "offloaded"}
    model = fla.patch(AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False, **options))
    assert_agree(packed(model)[0], apart(stock.to(DEVICE))[0])


def test_hub_kernels_do_not_take_its_place(monkeypatch):
    """Whatever the Hub is asked for among the mixer's parts, it gives a layer that fails."""
    pytest.importorskip("kernels", minversion="0.19")
    if not transformers.utils.is_kernels_available():
        pytest.skip("this release of transformers takes another release of kernels")
    from kernels._internals.layer import layer

    class FromTheHub:
        def forward(self, *args, **kwargs):
            raise RuntimeError("from the Hub")

    def fetch(module, **_):
        if "Gated" in type(module).kernel_layer_name or "delta" in type(module).kernel_layer_name:
            fetched.append(module)
            layer._replace_forward(module, FromTheHub, repo="a repository")

    stock, model, fetched = stock_model("qwen3_5_text", DEVICE), stock_model("qwen3_5_text", DEVICE), []
    monkeypatch.setattr(sys.modules["kernels._internals.layer.kernelize"], "kernelize_layer", fetch)
    model.set_use_kernels(True)
    with pytest.raises(RuntimeError, match="from the Hub"):
        model(tokens(DEVICE, 1, 5))
    fla.patch(model)
    fetched.clear()
    for change in (model.train, model.eval, lambda: model.set_use_kernels(True)):
        change()
        assert_agree(packed(model)[0], apart(stock)[0])
    assert not fetched


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_quantised_with_lora(family, bits, impl, tmp_path):
    pytest.importorskip("bitsandbytes")
    stock_model(family).save_pretrained(tmp_path)
    options = {"quantization_config": BitsAndBytesConfig(**{bits: True}), "device_map": DEVICE, "use_kernels": False}
    model, stock = (AutoModelForCausalLM.from_pretrained(tmp_path, **options) for _ in range(2))
    assert not all(parameter.is_floating_point() for parameter in mixer_of(model).parameters())
    model, stock = map(mixer_of, (with_lora(fla.patch(model, impl=impl)), with_lora(stock)))
    model, stock = model.train(), stock.train()
    x = torch.randn(1, 12, 64, device=DEVICE)
    actual, expected = model(x), stock(x)
    assert_agree(actual, expected)
    assert_gradients_agree(gradients(model, loss_of(actual)), gradients(stock, loss_of(expected)))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize(("mark", "fullgraph"), [("cu_seq_lens_q", True), ("position_ids", False)])
def test_compiled(family, mark, fullgraph, impl):
    model, stock = pair(family, DEVICE, impl)
    actual, expected = packed(torch.compile(model, backend=BACKEND, fullgraph=fullgraph), mark), apart(stock)
    assert_agree(actual[0], expected[0])
    assert_gradients_agree(gradients(model, loss_of(actual)), gradients(stock, loss_of(expected)))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_compiled_decoding(family, impl):
    (model, stock), ids = pair(family, DEVICE, impl), tokens(DEVICE, 2, 8)
    cache, compiled = StaticCache(model.config, 8), torch.compile(model, backend=BACKEND, fullgraph=True)
    model(ids[:, :5], past_key_values=cache)
    steps = [compiled(token, past_key_values=cache).logits for token in ids[:, 5:].split(1, 1)]
    assert_agree(torch.cat(steps, 1), stock(ids).logits[:, 5:])


@pytest.mark.slow
@with_ranks(2)
@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize("first", ["patch", "shard"])
@on_ranks
def test_fsdp2(group, family, first, impl):
    stock, model = (stock_model(family, DEVICE) for _ in range(2))
    mesh = DeviceMesh.from_group(group, torch.device(DEVICE).type)
    if first == "patch":
        fla.patch(model, impl=impl)
    for part in (mixer_of(model), *model.model.layers, model.model, model):
        fully_shard(part, mesh=mesh)
    if first == "shard":
        fla.patch(model, impl=impl)
    actual, expected = packed(model), apart(stock)
    assert_agree(actual[0], expected[0])
    loss_of(actual).backward()
    grads = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    assert_gradients_agree(grads, gradients(stock, loss_of(expected)))


@pytest.mark.slow
@with_ranks(2)
@pytest.mark.parametrize("reads", [False, True])
@on_ranks
def test_fsdp2_forms_logits_only_if_they_are_read(group, reads):
    model, stock = (each.train() for each in pair("qwen3_5_text", DEVICE))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=DeviceMesh.from_group(group, torch.device(DEVICE).type))
    output, expected = model(**batch(DEVICE)), stock(**batch(DEVICE))
    late = dict.get(output, "logits")
    (output.logits.sin().mean() if reads else output.loss).backward()
    assert (late.head.logits is not None) == reads
    grads = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    assert_gradients_agree(grads, gradients(stock, expected.logits.sin().mean() if reads else expected.loss))
    assert_agree(output.logits, expected.logits)


@pytest.mark.parametrize("first", ["patch", "liger"])
def test_with_a_forward_that_liger_kernel_sets(first):
    """As Liger's does, this one calls the decoder and shifts the labels along whole rows."""

    def lce_forward(self, input_ids, labels, **kwargs):
        logits = self.lm_head(self.model(input_ids=input_ids, **kwargs)[0])
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])

    lce_forward.__module__ = "liger_kernel.transformers.model.qwen3_5"
    model, (patched, _), ids = stock_model("qwen3_5_text").train(), pair("qwen3_5_text"), tokens("cpu", 1, 12)
    model = fla.patch(model) if first == "patch" else model
    model.forward = lce_forward.__get__(model)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": marks("cpu", LENGTHS)["position_ids"]}
    assert_agree((model if first == "patch" else fla.patch(model))(**inputs), patched(**inputs).loss)


@with_ranks(2)
@on_ranks
def test_a_decoder_under_fsdp2_is_not_captured(group):
    model = fully_shard(pair("qwen3_5_text", DEVICE)[0], mesh=DeviceMesh.from_group(group, torch.device(DEVICE).type))
    model.unshard()
    assert steps_of(model.model) is None


@with_ranks(2)
@on_ranks
def test_ddp_with_a_static_graph_averages_the_gradients_of_late_logits(group):
    ids, found = tokens(DEVICE, 1, 8, group.rank()), []
    for model in pair("qwen3_5_text", DEVICE):
        ddp = torch.nn.parallel.DistributedDataParallel(model.train(), process_group=group, static_graph=True)
        for _ in range(2):
            ddp(ids, labels=ids, use_cache=False).logits.square().mean().backward()
        found.append(torch.cat([x.grad.flatten() for x in model.parameters()]))
    assert_agree(*found)

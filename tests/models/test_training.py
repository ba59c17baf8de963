from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments
from transformers.loss.loss_utils import ForCausalLMLoss

from fla.layers import attention
from fla.models.utils import Cache
from fla.modules import loss as loss_module
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import greedy_by_full_passes, pad, tiny_model, tokens


def offsets(device, *values):
    return torch.tensor(values, device=device, dtype=torch.int32)


class LastGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.gradients = {name: p.grad.clone() for name, p in model.named_parameters()}


def test_trainer_accumulates_to_the_large_batchs_step(variant, device, tmp_path):
    samples = [{"input_ids": tokens("cpu", 1, length, seed=length)[0].tolist()} for length in (5, 30, 12, 21)]

    def train(batch_size, **options):
        model, last = tiny_model(variant, device), LastGradients()
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=4 // batch_size,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = Trainer(model, arguments, DataCollatorWithFlattening(), samples, samples, callbacks=[last])
        loss = trainer.train().training_loss
        assert trainer.evaluate()["eval_loss"] < loss
        return loss, last.gradients

    (whole_loss, whole_step), (loss, step) = train(4), train(1, gradient_checkpointing=True)
    assert loss == pytest.approx(whole_loss, rel=1e-4)
    assert_gradients_agree(step, whole_step)
    assert (tmp_path / "checkpoint-2" / "modeling_fla.py").exists()


def test_trainer_smooths_the_next_tokens_label(model, device, tmp_path):
    ids = tokens(device, 2, 10)
    expected = F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), label_smoothing=0.1)
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=0.1, report_to=[], disable_tqdm=True))
    metrics = trainer.evaluate([{"input_ids": row, "labels": row} for row in ids.cpu()])
    assert metrics["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_shift_labels_and_item_count(model, device):
    ids, targets = tokens(device, 2, 10), tokens(device, 2, 10, seed=1)
    targets[0, :4] = -100
    logits = model(ids).logits
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    assert_agree(model(ids, labels=ids, shift_labels=targets).loss, total / 16)
    assert_agree(model(ids, shift_labels=targets, num_items_in_batch=torch.tensor(50)).loss, total / 50)
    last = model(ids, shift_labels=targets[:, -2:], logits_to_keep=2).loss
    assert_agree(last, F.cross_entropy(logits[:, -2:].flatten(0, 1), targets[:, -2:].flatten()))


def test_custom_loss_function(model, device):
    ids = tokens(device, 2, 10)
    expected = model(ids, labels=ids).loss
    model.loss_function = lambda **arguments: 2 * ForCausalLMLoss(**arguments)
    assert_agree(model(ids, labels=ids).loss, 2 * expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, device, reentrant):
    ids = tokens(device, 1, 100)
    inputs = {"input_ids": ids, "labels": ids, "cu_seqlens": offsets(device, 0, 37, 100)}
    expected = model.train()(**inputs).loss
    expected_gradients = gradients(model, expected)

    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert model.config.use_cache
    with pytest.warns(UserWarning, match="use_cache is off"):
        output = model(**inputs, use_cache=True)
    assert output.past_key_values is None
    assert_agree(output.loss, expected)
    assert_gradients_agree(gradients(model, output.loss), expected_gradients)
    assert len(calls) == 2

    cache = Cache()
    with pytest.warns(UserWarning, match="checkpointing is off"):
        assert_gradients_agree(gradients(model, model(**inputs, past_key_values=cache).loss), expected_gradients)
    assert cache.get_seq_length(0) == cache.get_seq_length(1) == 100
    generated = model.generate(ids[:, :9], max_new_tokens=4)
    assert torch.equal(generated, greedy_by_full_passes(model.eval(), ids[:, :9], 4))


def test_eval_mode_has_the_same_gradients(model, device):
    ids = tokens(device, 2, 8)
    in_eval, in_train = (gradients(model, model.train(mode)(ids).logits.square().sum()) for mode in (False, True))
    assert_gradients_agree(in_eval, in_train, 1e-4)


@pytest.mark.parametrize("l2warp", [False, True])
def test_fused_linear_loss_holds_a_slice_of_the_logits(variant, device, l2warp, monkeypatch):
    monkeypatch.setattr(loss_module, "LOGITS_AT_ONCE", 16 * 100)
    ids = tokens(device, 2, 25)
    plain = tiny_model(variant, device, use_l2warp=l2warp).train()
    fused = tiny_model(variant, device, use_l2warp=l2warp, fuse_linear_cross_entropy=True).train()
    rows = []
    fused.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(logits.numel() // 100))
    expected, output = plain(ids, labels=ids), fused(ids, labels=ids)
    assert output.logits is None and rows == [16, 16, 16, 2]
    assert_agree(output.loss, expected.loss)
    assert_gradients_agree(gradients(fused, output.loss), gradients(plain, expected.loss))
    assert_agree(fused.eval()(ids, labels=ids).logits, expected.logits)


def test_l2warp_changes_only_the_top_logits_gradient(variant, device):
    ids = tokens(device, 2, 10)
    plain, warped = (tiny_model(variant, device, use_l2warp=on)(ids, labels=ids) for on in (False, True))
    assert torch.equal(plain.loss, warped.loss)
    (plain_grad,), (warped_grad,) = (torch.autograd.grad(output.loss, output.logits) for output in (plain, warped))
    top, index = plain.logits.max(-1, keepdim=True)
    assert_agree(warped_grad - plain_grad, torch.zeros_like(plain_grad).scatter(-1, index, 1e-4 * top / 20), 1e-3)


def test_lora_on_every_linear_layer(variant, device):
    base, ids = tiny_model(variant, device, fuse_linear_cross_entropy=True), tokens(device, 2, 20)
    linears = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    before = base(ids).logits
    config = LoraConfig(r=2, target_modules=linears, init_lora_weights=False, lora_alpha=1, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    adapter_gradients = gradients(model, model.train()(input_ids=ids, labels=ids).loss)
    assert len(adapter_gradients) == 2 * len(linears)
    assert all(gradient.norm() > 0 for gradient in adapter_gradients.values())

    adapted = model.eval()(input_ids=ids).logits
    assert (adapted - before).norm() > 0.01 * before.norm()
    assert torch.equal(model.generate(input_ids=ids, max_new_tokens=3), greedy_by_full_passes(model, ids, 3))
    assert_agree(model.merge_and_unload()(ids).logits, adapted)


def test_lora_finds_all_linear(model, device):
    ids, linears = tokens(device, 1, 9), sum(isinstance(module, torch.nn.Linear) for module in model.model.modules())
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    assert len(gradients(adapted, adapted(input_ids=ids, labels=ids).loss)) == 2 * linears


def test_autocast_stays_near_float32(model, device):
    ids, mask = pad([tokens(device, 1, 40)[0], tokens(device, 1, 25, seed=1)[0]], 40, "right")
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    expected = model.train()(**inputs).loss
    with torch.autocast(device.type, torch.bfloat16):
        output = model(**inputs)
    assert output.logits.dtype == torch.bfloat16 and output.loss.dtype == torch.float32
    assert_agree(output.loss, expected, 0.01)
    ours, exact = (
        torch.cat([g.flatten() for g in gradients(model, loss).values()]) for loss in (output.loss, expected)
    )
    assert_agree(ours, exact, 0.1)


def check_compiled(model, device, packed, backend, cases):
    compiled = torch.compile(model.train(), fullgraph=True, backend=backend)
    for length, boundaries in cases:
        ids = tokens(device, 1 if packed else 2, length)
        inputs = {"labels": ids} | ({"cu_seqlens": offsets(device, 0, *boundaries, length)} if packed else {})
        expected, loss = model(ids, **inputs).loss, compiled(ids, **inputs).loss
        assert_agree(loss, expected)
        assert_gradients_agree(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize("packed", [pytest.param(False, marks=pytest.mark.slow), True], ids=["dense", "packed"])
@pytest.mark.parametrize(
    "variant", ["kda-hybrid", "gdn-hybrid", *(pytest.param(name, marks=pytest.mark.slow) for name in ("kda", "gdn"))]
)
def test_compiles_as_one_graph(model, device, packed, fresh_compiler, monkeypatch):
    monkeypatch.setattr("fla.layers.softmax.QUERIES_AT_ONCE", 80)
    check_compiled(model, device, packed, "aot_eager", [(130, [37]), (130, [90])])


@pytest.mark.parametrize("chosen", [nullcontext, lambda: sdpa_kernel(SDPBackend.MATH)], ids=["by us", "by the caller"])
def test_a_block_of_attention_runs_again_on_the_same_backends(chosen, device, monkeypatch):
    """Another backend, such as cuDNN on Hopper, would save other tensors the second time."""
    monkeypatch.setattr("fla.layers.softmax.QUERIES_AT_ONCE", 16)
    model, with_cudnn, sdpa = tiny_model("kda-hybrid", device).train(), [], F.scaled_dot_product_attention
    for layer in model.modules():
        if isinstance(layer, attention.Attention):
            layer.window_size = 8

    def watched(*args, **kwargs):
        with_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    ids = torch.ones(1, 60, dtype=torch.long, device=device)
    with chosen():
        loss = model(ids, labels=ids, cu_seqlens=torch.tensor([0, 20, 60], device=device)).loss
    forward_calls = len(with_cudnn)
    loss.backward()
    assert forward_calls > 0 and with_cudnn == [False] * (2 * forward_calls)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("name", ["kda-hybrid", "gdn-hybrid"])
def test_inductor_with_symbolic_shapes(name, device, packed, fresh_compiler, monkeypatch):
    monkeypatch.setattr("fla.layers.softmax.QUERIES_AT_ONCE", 80)
    check_compiled(tiny_model(name, device), device, packed, "inductor", [(130, [37]), (200, [1, 150])])

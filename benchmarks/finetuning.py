"""Whole fine-tuning steps of Qwen3.5: under `fla.patch`, and on the stack that a user can assemble without it."""

import contextlib
import math
import random
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import calls, models, patched
from benchmarks.calls import Call, Shape

SIZES = {
    "0.8B": {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 3584, "num_attention_heads": 8},
    "4B": {"hidden_size": 2560, "num_hidden_layers": 32, "intermediate_size": 9216, "num_attention_heads": 16},
}
COMMON = {"vocab_size": 248320, "head_dim": 256, "tie_word_embeddings": True}
ROWS, RANK = 8, 16


def packed_row(shape: Shape, seed: int) -> dict[str, Any]:
    """Documents of log-normal lengths, marked as TRL's collator marks them."""
    assert shape.packed_median
    lengths, ends = random.Random(seed), [0]
    while ends[-1] < shape.tokens:
        ends.append(ends[-1] + 2 + int(lengths.lognormvariate(math.log(shape.packed_median), 0.8)))
    offsets = torch.tensor(ends, dtype=torch.int32, device=calls.DEVICE).clamp(max=shape.tokens)
    positions = torch.cat([torch.arange(length) for length in offsets.diff().tolist()]).to(calls.DEVICE)[None]
    ids, longest = models.random_tokens(shape), int(offsets.diff().max())
    row = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    return row | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def flash_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **marks: Any) -> tuple[Tensor, None]:
    """torch's own, which in 2.11 needs as many key heads as query heads."""
    from torch.nn.attention.varlen import varlen_attn

    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    cu_q, cu_k, max_q, max_k = (marks[f"{name}_{x}"] for name in ("cu_seq_lens", "max_length") for x in "qk")
    o: Any = varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, scale=marks["scaling"], window_size=(-1, 0))
    return o[None], None


def use_the_stack(model: Any) -> None:
    """`fla` is the peer here, whose ops transformers has found. This changes transformers for the whole process."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5

    from fla.modules import FusedRMSNormGated
    from fla.modules.causal_conv1d import causal_conv1d

    def convolve(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **marks: Any) -> Tensor:
        """In place of causal-conv1d's, which has no wheel."""
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=marks.get("cu_seq_lens_q"))[0].mT

    vars(sys.modules[type(model).__module__])["causal_conv1d_fn"] = convolve
    for mixer in [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]:
        mixer.norm = FusedRMSNormGated(mixer.head_v_dim, eps=model.config.rms_norm_eps).to(mixer.norm.weight)
    apply_liger_kernel_to_qwen3_5(model=model, fused_linear_cross_entropy=False)


def train_on_the_stack(model: Any) -> None:
    """Add the attention and the loss for packed rows."""
    # TRL's head takes one helper, for sharded weights, from a module that would import `datasets`.
    helpers: Any = SimpleNamespace(maybe_gather_lm_head_ctx=lambda *_: contextlib.nullcontext())
    sys.modules.setdefault("trl.trainer.utils", helpers)
    from transformers import AttentionInterface
    from trl.kernels import ChunkedLogProbFunction

    def forward(labels: Tensor, **inputs: Any) -> Any:
        """As in SFTTrainer: the decoder, and then the fused head on the tokens that have a label."""
        hidden, targets = model.model(**inputs).last_hidden_state[:, :-1], labels[:, 1:]
        scored, settings = targets != -100, (1.0, 32768, None, 1.0, ("log_probs",), None, None, None)
        found = ChunkedLogProbFunction.apply(hidden[scored], model.lm_head.weight, None, targets[scored], *settings)
        return SimpleNamespace(loss=-found[0].mean())

    AttentionInterface.register("varlen", flash_attention)
    model.config._attn_implementation = "varlen"
    model.forward = forward


def qwen(shape: Shape, size: str, stack: bool, layers: int | None) -> Any:
    settings = COMMON | SIZES[size] | {"num_key_value_heads": SIZES[size]["num_attention_heads"] // 4}
    model = patched.build(shape, "qwen3_5_text", settings | ({"num_hidden_layers": layers} if layers else {}))
    if stack:
        use_the_stack(model)
    return model


def job(shape: Shape, size: str, lora: bool = False, stack: bool = False, layers: int | None = None) -> Call:
    """The call is a whole step on one of ROWS rows. If `checked`, it gives the loss and the gradients' norm."""
    model = qwen(shape, size, stack, layers)
    if stack:
        train_on_the_stack(model)
    torch.manual_seed(0)
    rows = [packed_row(shape, seed) for seed in range(ROWS)]
    if lora:
        from peft import LoraConfig, get_peft_model

        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules="all-linear"))
    parameters = {name: x for name, x in model.train().named_parameters() if x.requires_grad}
    optimizer = torch.optim.AdamW(parameters.values(), lr=1e-6, fused=True)

    def step(row: int = 0, checked: bool = False) -> dict[str, list[float]]:
        with torch.autocast(calls.DEVICE, torch.bfloat16):
            loss = model(**rows[row], use_cache=False).loss
        loss.backward()
        samples = {}
        if checked:
            norms = torch.stack([x.grad.norm(dtype=torch.float32) for x in parameters.values()])
            samples = {"loss": [loss.item()], "gradient norm": [norms.norm().item()]}
        optimizer.step()
        optimizer.zero_grad()
        return samples

    return Call(step, {}, parameters)

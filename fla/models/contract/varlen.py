"""Flash attention over packed documents, for transformers' attention interface. It needs no mask and no host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

NAME, TRIAL = "fla_varlen", "fla_varlen_trial"


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def suits(model: Any) -> bool:
    """Whether all that its masks say is which document a token is in. The layers may yet ask for more."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    is_local = not kinds and any(getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    is_plain = kinds <= {"full_attention", "linear_attention"} and not is_local
    passes_offsets = model.is_backend_compatible() or any(hasattr(module, "fla_patch") for module in model.modules())
    return is_plain and passes_offsets and config._attn_implementation == "sdpa"


def start_trial() -> list[bool]:
    """Each call of the attention `TRIAL` computes nothing, and adds to this list whether `attend` could serve it."""
    verdicts: list[bool] = []

    def trial(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> tuple:
        extras = [attention_mask, *map(kwargs.get, ("sliding_window", "softcap", "s_aux", "position_bias"))]
        is_plain = not kwargs.get("dropout") and all(extra is None for extra in extras)
        fits = q.shape[2] == k.shape[2] and q.shape[3] == v.shape[3] <= 256 and q.shape[3] % 8 == 0
        verdicts.append(is_plain and fits and "cu_seq_lens_q" in kwargs)
        return v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None

    AttentionInterface.register(TRIAL, trial)
    return verdicts


def attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """q `[1, H, T, d]`, k and v `[1, H or fewer, T, d]` -> `[1, T, H, d]`, in autocast's precision."""
    q, k, v = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    offsets, longest, scale = kwargs["cu_seq_lens_q"], kwargs["max_length_q"], kwargs.get("scaling")
    if offsets is None:  # `fla.patch` drops those of a single document.
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2), None
    # The op tells the compiler that its results have its inputs' strides, which holds for contiguous ones.
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    o: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0))
    return o[None], None


AttentionInterface.register(NAME, attend)

"""Routed experts in a step of `generate`. Each of a few tokens reads its own experts, and nothing is sorted."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from fla.models.patching.families import is_stock
from fla.modules.backend import kernels
from fla.runtime.modules import ORDINARY, shallow_copy
from fla.utils import autocast_dtype

USUAL = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
UNUSUAL = "has_post_expert_norm", "_is_expert_parallel"


def with_quick_experts(mlp: Any) -> Any:
    """A copy of the block that keeps its router and its shared expert. If its experts are not plain SwiGLUs, itself."""
    experts: Any = getattr(mlp, "experts", None)
    if (
        not is_stock(type(experts))
        or not USUAL.items() <= vars(experts).items()
        or any(map(vars(experts).get, UNUSUAL))
    ):
        return mlp
    is_swiglu = experts._apply_gate.__name__ == "_default_apply_gate" and type(experts.act_fn) in (
        nn.SiLU,
        SiLUActivation,
    )
    if not is_swiglu or not all(
        type(x) in ORDINARY and x.is_contiguous() for x in (experts.gate_up_proj, experts.down_proj)
    ):
        return mlp
    twin = shallow_copy(mlp)
    vars(twin)["experts"] = functools.partial(run, experts)
    return twin


def run(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    if chosen.numel() > max(chosen.shape[1], len(experts.down_proj) // 2):  # Too many would read the same expert.
        return experts(x, chosen, weights)
    each = kernels().run_experts(x, chosen, experts.gate_up_proj, experts.down_proj, autocast_dtype(x))
    return (each * weights[..., None]).sum(1).to(x.dtype)

"""Look up tokens."""

from typing import Any

from torch import Tensor, nn

from fla.modules.backend import fused, runs_kernels
from fla.modules.plain import is_plain
from fla.ops.dispatch import needs_grad
from fla.ops.inputs import Impl


def embed(module: Any, ids: Any, impl: Impl | str | None) -> Tensor:
    """`module(ids)`. A plain embedding's backward is one kernel, which needs no partial sums in memory."""
    if type(module) is nn.Embedding and needs_grad([module.weight]) and is_plain(module):
        has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
        if not has_options and runs_kernels(impl, module.weight):
            return fused("embed", -1 if module.padding_idx is None else module.padding_idx, module.weight, ids)[0]
    return module(ids)

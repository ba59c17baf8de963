"""Name flash-linear-attention's model types that we lack. transformers would advise an upgrade, which cannot help."""

import re
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import AutoConfig

from fla.models.registry import OURS

MISSING = """abc cat comba cyclic_flow_attention deltaformer forgetting_transformer gated_deltaproduct gka gsa gsa2 hgrn
hgrn2 iso_kdn lightnet linear_attn log_linear_mamba2 mamba3 memory_attn mesa_net mla moba mom nsa parallax path_attn
precond_gated_deltanet precond_kda raven retnet rodimus rwkv6 rwkv7 samba stickbreaking_attn transformer
wall_transformer yoco"""


def check_not_missing(model_type: str) -> None:
    """For a type that transformers does not know."""
    if model_type in MISSING.split():
        ours = ", ".join(getattr(module, f"{prefix}Config").model_type for prefix, module in OURS.items())
        cause = f"flash-linear-attention has the model type {model_type!r}, which fla-delta lacks"
        raise ValueError(f"{cause}. It has {ours}") from None


def explain_missing_types() -> None:
    """It changes only that error. A placeholder for each type would hide a checkpoint's own code."""

    @wrapt.patch_function_wrapper(AutoConfig, "from_pretrained")
    def explained(load: Callable, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            return load(*args, **kwargs)
        except ValueError as error:
            if found := re.search(r"model type `(\w+)` but Transformers does not recognize", str(error)):
                check_not_missing(found[1])
            raise

"""Which kernels a chunked op runs, and why not faster ones."""

from dataclasses import dataclass

import torch

from fla.ops.availability import load_kernels, takes_heads, why_no_kernels, why_not_these_heads
from fla.ops.backend import resolve_impl
from fla.ops.checks import FLOATS, check_chunk_size
from fla.ops.inputs import Impl
from fla.ops.rules import CHANNEL_GLA, GDN, GDN2, GLA, KDA
from fla.utils import check_choice, check_sizes

RULES = {"kda": KDA, "gdn": GDN, "gla": GLA, "channel_gla": CHANNEL_GLA, "gdn2": GDN2}


@dataclass(frozen=True)
class KernelChoice:
    stages: dict[str, str]  # "gluon", "triton" or "reference" for each of "prepare", "scans" and "gradients"
    reasons: tuple[str, ...]  # Why a stage does not run Gluon, the fastest. Empty if all do.

    def __str__(self) -> str:
        stages = ", ".join(f"{stage}: {kernels}" for stage, kernels in self.stages.items())
        return f"{stages} ({'; '.join(self.reasons)})" if self.reasons else stages


def which_kernels(
    rule: str,
    K: int,
    V: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    chunk_size: int = 64,
    impl: Impl | str | None = None,
) -> KernelChoice:
    """The kernels that the chunked op of one of the `RULES` runs on heads of K key and V value channels.

    `dtype` is that of q, k and v. The device is the current GPU by default, or the CPU without one. Nothing is
    compiled, and what the op would refuse is refused here too.
    """
    check_choice("rule", rule, RULES)
    check_choice("dtype", dtype, FLOATS)
    check_sizes(K=K, V=V)
    C, delta = check_chunk_size(chunk_size), RULES[rule].delta
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if resolve_impl(impl, device) == Impl.REFERENCE or not takes_heads(device, dtype, K, V, impl is None):
        if impl or device.type != "cuda":
            reason = "impl='reference' is set" if impl else f"the kernels need an NVIDIA GPU, not the device {device}"
        else:
            reason = (
                why_no_kernels(device)
                or why_not_these_heads(dtype, K, V)
                or load_kernels().why_too_large(device, dtype, K)
            )
        stages = ("scans", "gradients") if RULES[rule].simple(K) else ("prepare", "scans", "gradients")
        return KernelChoice(dict.fromkeys(stages, "reference"), (reason,))
    obstacles = load_kernels().obstacles(device, dtype, delta, RULES[rule].per_channel(K), C, K, V)
    return KernelChoice(
        {stage: "triton" if reasons else "gluon" for stage, reasons in obstacles.items()},
        tuple(dict.fromkeys(reason for reasons in obstacles.values() for reason in reasons)),
    )

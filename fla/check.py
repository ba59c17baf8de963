"""Check the kernels on this machine, at the shapes of released models. Paste the output into a bug report.

Exits with 1 if a result is wrong, a kernel fails, or flash-linear-attention's files are mixed in with ours. Without a
supported GPU it checks the ops in plain torch, which run there.
"""

import argparse
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import fla
from fla import installation, requirements

if fault := installation.fault():  # Before the ops are imported, which may be another project's.
    sys.exit(f"error: {fault}")

from fla import ops
from fla.runtime.card import why_unsupported

CHUNKED: dict[str, Callable] = {"kda": ops.chunk_kda, "gdn": ops.chunk_gdn}
RECURRENT: dict[str, Callable] = {"kda": ops.fused_recurrent_kda, "gdn": ops.fused_recurrent_gdn}
TOKENS, OFFSETS, SPLIT_SIZE = 330, (0, 37, 330), 128  # Several chunks, and short ones
CALLS = 3  # The third call of a kind is the first to be replayed.

# The relative L2 errors that docs/ops.md allows in bfloat16
BOUNDS = dict.fromkeys(("o", "state", "recurrent o", "recurrent state"), 0.005)
BOUNDS |= dict.fromkeys(("dq", "dk", "dv", "dinitial_state"), 0.008)
BOUNDS |= dict.fromkeys(("dg", "dbeta", "dA_log", "ddt_bias"), 0.02)

Results = dict[str, Tensor]


class Shape(NamedTuple):
    models: str
    rule: str
    key_heads: int
    value_heads: int
    K: int
    V: int
    packed: bool = False  # Packed and split. That takes more kernels, so one shape of each rule has it.
    lower_bound: float | None = None
    max_beta: int = 1
    as_layer: bool = False  # With the gate and beta's sigmoid in the kernels, as our layers call them
    batch: int = 1  # One shape has enough sequences to fill an H100, which then takes the wide scans.

    def __str__(self) -> str:
        heads = f"{self.key_heads} key and {self.value_heads} value heads of {self.K} and {self.V} channels"
        return f"{self.models}: {self.rule.upper()}, {heads}{', packed and split' if self.packed else ''}"


SHAPES = [
    Shape("Qwen3.5 0.8B and 2B", "gdn", 16, 16, 128, 128),
    Shape("Qwen3-Next, larger Qwen3.5", "gdn", 16, 32, 128, 128, packed=True),
    Shape("OLMo-Hybrid", "gdn", 30, 30, 96, 192, max_beta=2),
    Shape("GatedDeltaNet's defaults", "gdn", 6, 6, 256, 512, as_layer=True),
    Shape("Kimi-Linear", "kda", 32, 32, 128, 128, packed=True),
    Shape("Kimi K3, GLM-5.3, Ling-3.0 (bounded gate)", "kda", 32, 32, 128, 128, lower_bound=-5.0, batch=3),
    Shape("Ai2's KDA", "kda", 16, 16, 128, 256),
]


def describe(device: torch.device) -> Iterator[str]:
    yield f"fla-delta {fla.__version__}, Python {platform.python_version()}, {platform.platform()}"
    releases = (f"{name} {requirements.release_of(name) or 'not installed'}" for name in requirements.OLDEST)
    yield f"torch {torch.__version__}, {', '.join(releases)}"
    for part, packages in ("fla.models", ["transformers"]), ("fla.train", requirements.OLDEST):
        try:
            requirements.require(part, *packages)
        except ImportError as error:
            yield str(error)
    for name, folder in installation.others().items():
        yield f"{name} is in {folder}. A program that finds that folder first imports it, and not fla-delta."
    try:
        from fla.ops import kernels  # noqa: F401
        from fla.runtime import compiler
    except Exception as error:
        yield f"The kernels failed to import: {error!r}"
    else:
        checked = "checked" if compiler.RELEASE in compiler.CHECKED_RELEASES else "not checked"
        yield f"Triton {compiler.RELEASE}, {checked} by this release of fla-delta"
        if device.type == "cuda" and torch.version.cuda:
            yield f"CUDA {torch.version.cuda} in torch, {'.'.join(map(str, compiler.driver_version()))} in the driver"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        if reason := why_unsupported(device):
            yield f"No kernel is checked, only the ops in plain torch: {reason}."
    else:
        cause = "torch finds none" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        yield f"No GPU: {cause}. So no kernel is checked, only the ops in plain torch."


def draw(shape: Shape, device: torch.device) -> dict[str, Any]:
    """An op's arguments, the same on every machine. The gates start as the layers initialise them."""
    generator = torch.Generator().manual_seed(0)
    normal, uniform = (partial(f, generator=generator) for f in (torch.randn, torch.rand))
    (_, rule, H, HV, K, V, packed, lower_bound, max_beta, as_layer, B), T = shape, TOKENS
    channels = (HV, K) if rule == "kda" else (HV,)
    x: dict[str, Any] = {name: normal(B, T, H, K).bfloat16() for name in "qk"}
    x |= {"v": normal(B, T, HV, V).bfloat16(), "beta": max_beta * normal(B, T, HV).sigmoid()}
    x["initial_state"] = normal(len(OFFSETS) - 1 if packed else B, HV, K, V)
    raw, A_log = normal(B, T, *channels), (1 + 15 * uniform(HV)).log()
    dt_bias = (uniform(channels).flatten() * 4.6 - 6.9).exp().expm1().log()
    if as_layer:
        x |= {"beta": x["beta"].logit().bfloat16(), "use_beta_sigmoid_in_kernel": True}
    if rule == "gdn" and not as_layer:
        x["g"] = -A_log.exp() * F.softplus(raw + dt_bias)
    else:
        if lower_bound:  # The gates then span their whole range.
            A_log, dt_bias = 0 * A_log, 3 * normal(HV * K)
        x |= {"g": raw.bfloat16(), "A_log": A_log, "dt_bias": dt_bias}
        x |= {"use_gate_in_kernel": True} | ({"lower_bound": lower_bound} if rule == "kda" else {})
    if packed:
        x["cu_seqlens"] = torch.tensor(OFFSETS, dtype=torch.int32)
    x |= {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    return {name: y.to(device) if isinstance(y, Tensor) else y for name, y in x.items()}


def differentiate(op: Callable, x: dict[str, Any], widen: bool = False) -> Results:
    """The results and every gradient. The results' own gradients are exact in bfloat16."""
    floats = {name: y for name, y in x.items() if isinstance(y, Tensor) and y.is_floating_point()}
    leaves = {name: (y.double() if widen else y).detach().requires_grad_() for name, y in floats.items()}
    o, state = op(**x | leaves)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in (o, state)]
    grads = torch.autograd.grad((o, state), list(leaves.values()), upstream)
    return {"o": o.detach(), "state": state.detach()} | {f"d{name}": y for name, y in zip(leaves, grads, strict=True)}


def run(shape: Shape, x: dict[str, Any], impl: str) -> Results:
    o, state = RECURRENT[shape.rule](**x, impl=impl)
    chunked = partial(CHUNKED[shape.rule], impl=impl, split_size=SPLIT_SIZE if shape.packed else 0)
    return differentiate(chunked, x) | {"recurrent o": o, "recurrent state": state}


def check(shape: Shape, device: torch.device) -> list[str]:
    """Prints the errors, and returns what is wrong."""
    x = draw(shape, device)
    fused = device.type == "cuda" and not why_unsupported(device)  # There, a broken Triton must fail the check.
    try:
        got, *repeats = (run(shape, x, "fused" if fused else "reference") for _ in range(CALLS if fused else 1))
    finally:  # Only now is it known if Gluon compiles, and the report of a failure needs this most.
        print(f"  kernels   {ops.which_kernels(shape.rule, shape.K, shape.V, device=device)}")
    want = differentiate(partial(RECURRENT[shape.rule], impl="reference"), x, widen=True)
    want |= {"recurrent o": want["o"], "recurrent state": want["state"]}
    errors = {name: ((y - want[name]).norm() / want[name].norm()).item() for name, y in got.items()}
    for title, backward in ("forward ", False), ("backward", True):
        print(f"  {title} ", ", ".join(f"{name} {e:.1e}" for name, e in errors.items() if (name[0] == "d") == backward))
    wrong = [f"{name} is off by {e:.1e}, over {BOUNDS[name]}" for name, e in errors.items() if not e <= BOUNDS[name]]
    changed = [name for name, y in got.items() if not all(torch.equal(y, again[name]) for again in repeats)]
    return wrong + ([f"repeated calls differ in {', '.join(changed)}"] if changed else [])


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m fla.check", description=__doc__).parse_args(argv)
    device, failed = torch.device("cuda" if torch.cuda.is_available() else "cpu"), 0
    for line in describe(device):
        print(line)
    print("Errors are relative, in the L2 norm, of bfloat16 against the reference in float64.")
    for number, shape in enumerate(SHAPES, 1):
        print(f"\n[{number}/{len(SHAPES)}] {shape}", flush=True)
        start = time.monotonic()
        try:
            wrong = check(shape, device)
        except Exception as error:  # The other shapes may still work.
            traceback.print_exc(file=sys.stdout)
            wrong = [f"it raised {type(error).__name__}"]
        print(f"  {'WRONG: ' + '; '.join(wrong) if wrong else 'right'} ({time.monotonic() - start:.0f} s)", flush=True)
        failed += bool(wrong)
    print(f"\n{failed} of {len(SHAPES)} shapes FAILED." if failed else f"\nAll {len(SHAPES)} shapes are right.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

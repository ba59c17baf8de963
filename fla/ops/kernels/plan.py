"""Pick each stage's kernel: in Gluon where that can run, and else the portable one, which is plain Triton."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fla.ops.inputs import Options, Tensors, segment_slots
from fla.ops.kernels import configs
from fla.ops.kernels.chain import chain
from fla.ops.kernels.channel_grads import channel_grads, score_grads
from fla.ops.kernels.head_grads import head_grads
from fla.ops.kernels.prepare import channel_prepare, head_prepare
from fla.ops.kernels.scan import scan, scan_back
from fla.ops.kernels.tiles import cdiv
from fla.ops.rules import Rule
from fla.runtime import card as cards
from fla.runtime import compiler
from fla.runtime.replay import forget_recordings
from fla.utils import is_switched_on

STAGES = ("prepare", "scans", "gradients")
Obstacles = dict[str, tuple[str, ...]]  # For each of a rule's stages, all that keeps it from Gluon
failures: dict[str, str] = {}  # The stages whose Gluon kernels have failed to compile, and how


class Launch(NamedTuple):
    kernel: Any
    config: dict[str, Any]
    width: int = 0  # The value channels that a program of a scan takes, or the key channels in the gradients


class Plan(NamedTuple):
    """The kernels of a chunked call, in the order of its backward. One that the call has no use for is None."""

    spec: configs.Spec
    gluon: set[str]  # The stages that run in Gluon
    prepare: Any
    scan: Launch
    chain: Launch
    scan_back: Launch
    score_grads: Any
    gradients: Launch


def plan_call(x: Tensors, rule: Rule, options: Options) -> Plan:
    spec, card = configs.spec_of(x, rule, options), cards.card_of(x.q.device)
    found = obstacles(x.q.device, x.q.dtype, rule.delta, spec.C, spec.K, spec.V)
    gluon = {stage for stage, reasons in found.items() if not reasons}
    hopper: Any = load_hopper() if gluon else None

    if "prepare" in gluon:
        kernel = hopper.channel_prepare if spec.per_channel else hopper.head_prepare
        prepare = Launch(kernel, configs.gluon_prepare_config(spec))
    else:
        prepare = Launch(channel_prepare if spec.per_channel else head_prepare, configs.ALL_REGISTERS)

    if "scans" in gluon:
        forward, back = (Launch(kernel, {}, hopper.SIDE.value) for kernel in (hopper.scan, hopper.scan_back))
    else:
        config = configs.scan_config(spec, card, segment_slots(x, options) * spec.heads)
        forward, back = (Launch(kernel, config, config["BV"]) for kernel in (scan, scan_back))

    scores, config = None, configs.grads_config(spec)
    if "gradients" in gluon:
        gradients = Launch(hopper.channel_grads if spec.per_channel else hopper.head_grads, {}, hopper.SIDE.value)
    elif spec.per_channel:
        scores, gradients = Launch(score_grads, configs.ALL_REGISTERS), Launch(channel_grads, config, config["BK"])
    else:
        gradients = Launch(head_grads, config, spec.K)

    config = configs.chain_config(spec, card)
    chaining = Launch(chain, config, config["BV"])
    return Plan(spec, gluon, prepare if "prepare" in found else None, forward, chaining, back, scores, gradients)


def switched_off() -> str | None:
    """Why no call runs Gluon."""
    if not is_switched_on("FLA_GLUON"):
        return "FLA_GLUON=0 is set"
    return "Triton's interpreter cannot run Gluon" if compiler.INTERPRETED else None


@functools.cache
def limits_passed(card: cards.Card, dtype: torch.dtype, delta: bool, C: int, K: int, V: int) -> Obstacles:
    """The kernels of hopper/ have no masks for channels, and hold whole keys."""
    limits = [
        (card.capability == 90, f"Gluon needs Hopper (sm_90), not sm_{card.capability}"),
        (dtype == torch.bfloat16, f"Gluon needs bfloat16, not {str(dtype).removeprefix('torch.')}"),
        (C == 64, f"Gluon needs a chunk_size of 64, not {C}"),
        (K in (64, 128), f"Gluon needs keys of 64 or 128 channels, not {K}"),
        (V % 64 == 0, f"Gluon needs values of a multiple of 64 channels, not {V}"),
    ]
    stages = {
        "prepare": limits,
        "scans": [*limits, (delta, "GLA has no scans in Gluon")],
        "gradients": [*limits, (V <= 128, f"Gluon's gradients need values of at most 128 channels, not {V}")],
    }
    if not delta:
        del stages["prepare"]
    return {stage: tuple(reason for met, reason in needs if not met) for stage, needs in stages.items()}


def obstacles(device: torch.device, dtype: torch.dtype, delta: bool, C: int, K: int, V: int) -> Obstacles:
    """Raises if the card cannot run the portable kernels either."""
    configs.check_fits(card := cards.card_of(device), dtype, K)
    found, off = limits_passed(card, dtype, delta, C, K, V), switched_off()
    if not (off or failures or all(found.values())):
        load_hopper()  # It may fail.
    if not (off or failures):
        return found
    return {stage: (*filter(None, [failures.get(stage), off]), *reasons) for stage, reasons in found.items()}


@functools.cache
def load_hopper() -> Any:
    with trying_gluon(*STAGES):
        import fla.ops.kernels.hopper as hopper

        return hopper


@contextlib.contextmanager
def trying_gluon(*stages: str) -> Iterator[None]:
    """Gluon's interface changes with each release. On an unchecked one, a failure costs these stages their Gluon.

    The rest of the block is then skipped.
    """
    try:
        yield
    except Exception as error:
        if not stages:
            raise
        if compiler.RELEASE in compiler.CHECKED_RELEASES:  # A build from source may carry such a number.
            error.add_note("This was in one of fla's Gluon kernels. FLA_GLUON=0 runs its portable kernels instead.")
            raise
        while error.__cause__:  # Triton wraps it once for each function on the way.
            error = error.__cause__  # type: ignore[assignment]
        cause = f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
        reason, first = f"Gluon failed to compile on Triton {compiler.RELEASE} ({cause})", not failures
        failures.update(dict.fromkeys(stages, reason))
        forget_recordings()
        if first:
            warnings.warn(
                f"fla runs its portable kernels for {', '.join(stages)} and any other stage that fails, because "
                f"{reason}. The chunked ops then take up to twice as long. The Gluon kernels work on Triton "
                f"{', '.join(compiler.CHECKED_RELEASES)}",
                stacklevel=1,
            )


def scans_at_once(device: torch.device, dtype: torch.dtype, delta: bool, C: int, K: int, V: int) -> int:
    """How many heads the card scans with one program on each multiprocessor."""
    rows = 16 if dtype == torch.float32 else 128 if obstacles(device, dtype, delta, C, K, V)["scans"] else 64
    return cards.card_of(device).multiprocessors // cdiv(V, rows)

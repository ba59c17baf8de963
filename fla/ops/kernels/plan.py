"""Pick each stage's kernel: in Gluon where that can run, and else in plain Triton."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fla.ops.fusing import fuses_backward, fuses_forward
from fla.ops.inputs import Options, Tensors, segment_slots
from fla.ops.kernels import configs
from fla.ops.kernels.chain import chain
from fla.ops.kernels.channel_grads import channel_grads, score_grads
from fla.ops.kernels.head_grads import head_grads
from fla.ops.kernels.prepare import channel_prepare, head_prepare
from fla.ops.kernels.scan import scan, scan_back
from fla.ops.kernels.tiles import cdiv
from fla.ops.rules import Rule
from fla.ops.widening import scans_wide
from fla.runtime import card as cards
from fla.runtime import compiler
from fla.runtime.replay import forget_recordings
from fla.utils import setting_of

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
    gluon: set[str]  # The stages that run in Gluon, and "fused" if any are
    wide: bool  # Whether the scans make Qg, Kg and Wd themselves
    prepare: Any
    scan: Launch
    scan_states: Launch  # The scan without outputs
    chain: Launch
    scan_back: Launch
    score_grads: Any
    gradients: Launch
    fused_forward: Any  # In place of the scan and, with one decay a head, of prepare
    fused_backward: Any  # In place of the scan back and the gradients


def plan_call(x: Tensors, rule: Rule, options: Options) -> Plan:
    card = card_for(x.q.device)
    spec = configs.spec_of(x, rule, options, warpgroups=card.capability == 90)
    found = obstacles(x.q.device, x.q.dtype, rule.delta, spec.per_channel, spec.C, spec.K, spec.V)
    gluon = {stage for stage, reasons in found.items() if not reasons}
    fast: Any = load_gluon() if gluon else None
    may_widen = {"prepare", "scans"} <= gluon and not options.saves_operands
    if gluon == set(STAGES) and "fused" not in failures and fuses_backward(x, rule, options, fused_at_once):
        gluon.add("fused")
    fuses_both = "fused" in gluon and fuses_forward(x, options, card.multiprocessors)
    wide = may_widen and spec.per_channel and (fuses_both or scans_wide(x, rule, options, wide_scans_at_once))
    target = {} if card == cards.card_of(x.q.device) else {"arch": f"sm{card.capability}"}

    def planned(kernel: Any, config: dict[str, Any], width: int = 0) -> Launch:
        return Launch(kernel, config | target, width)

    if "prepare" in gluon:
        kernel = fast.channel_prepare if spec.per_channel else fast.head_prepare
        prepare = planned(kernel, configs.gluon_prepare_config(spec, wide))
    else:
        prepare = planned(channel_prepare if spec.per_channel else head_prepare, configs.ALL_REGISTERS)

    lanes, whole = segment_slots(x, options) * spec.heads, 0 if options.split_size else x.q.shape[1]
    if wide:
        forward, states, back = (
            planned(kernel, configs.WIDE_SCAN, configs.WIDE.value) for kernel in (fast.scan, fast.scan, fast.scan_back)
        )
    elif "scans" in gluon:
        forward, states, back = (
            planned(kernel, configs.gluon_scan_config(spec, card, lanes, whole, reads), fast.SIDE.value)
            for kernel, reads in ((fast.scan, True), (fast.scan, False), (fast.scan_back, True))
        )
    else:
        config = configs.scan_config(spec, card, lanes)
        forward, states, back = (planned(kernel, config, config["BV"]) for kernel in (scan, scan, scan_back))

    scores, config = None, configs.grads_config(spec)
    if "gradients" in gluon:
        kernel = fast.channel_grads if spec.per_channel else fast.head_grads
        gradients = planned(kernel, configs.ALL_REGISTERS, fast.SIDE.value)
    elif spec.per_channel:
        scores, gradients = planned(score_grads, configs.ALL_REGISTERS), planned(channel_grads, config, config["BK"])
    else:
        gradients = planned(head_grads, config, spec.K)

    config = configs.chain_config(spec, card)
    chaining = planned(chain, config, config["BV"])
    forward_at_once = backward_at_once = None
    if "fused" in gluon:
        kernel = fast.fused.channel_backward if spec.per_channel else fast.fused.head_backward
        backward_at_once = planned(kernel, configs.fused_backward_config(spec))
    if fuses_both:
        kernel = fast.fused.channel_forward if spec.per_channel else fast.fused.head_forward
        keeps = (options.saves_states and options.fills_saved) or options.output_states
        forward_at_once = planned(kernel, configs.fused_forward_config(spec, keeps))
    stages = prepare if "prepare" in found else None, forward, states, chaining, back, scores, gradients
    return Plan(spec, gluon, wide, *stages, forward_at_once, backward_at_once)


def gluon_setting() -> str:
    return setting_of("FLA_GLUON", "portable")


def card_for(device: torch.device) -> cards.Card:
    """With FLA_GLUON=portable or a faulty assembler, Hopper runs the code and the launch configurations of sm_89."""
    card = cards.card_of(device)
    if card.capability == 90 and (gluon_setting() == "portable" or compiler.miscompiles_wgmma()):
        return card._replace(capability=89, shared_memory=99 * cards.KIB)
    return card


def why_too_large(device: torch.device, dtype: torch.dtype, K: int) -> str | None:
    """Why the card cannot run even the plain Triton kernels on such keys."""
    if dtype == torch.float32 and K > 128 and (memory := card_for(device).shared_memory) < configs.LARGE_SHARED_MEMORY:
        return (
            f"in float32 the kernels take a key size K up to 128 with this card's {memory // cards.KIB} KiB of shared "
            f"memory, got {K}"
        )
    return None


def switched_off() -> str | None:
    """Why no call runs Gluon."""
    if gluon_setting() == "0":
        return "FLA_GLUON=0 is set"
    return "Triton's interpreter cannot run Gluon" if compiler.INTERPRETED else None


@functools.cache
def limits_passed(
    card: cards.Card, dtype: torch.dtype, delta: bool, per_channel: bool, C: int, K: int, V: int
) -> Obstacles:
    """Gluon's copies move 16 bytes at a time, and Triton knows of a stride only whether 16 divides it."""
    limits = [
        (dtype.itemsize == 2, f"Gluon needs bfloat16 or float16, not {str(dtype).removeprefix('torch.')}"),
        (C == 64, f"Gluon needs a chunk_size of 64, not {C}"),
        (K % 16 == 0, f"Gluon needs keys of a multiple of 16 channels, not {K}"),
        (V % 16 == 0, f"Gluon needs values of a multiple of 16 channels, not {V}"),
    ]
    fits = configs.gluon_scan_bytes(per_channel, K, depth=0) < card.shared_memory
    memory = f"this card's {card.shared_memory // cards.KIB} KiB of shared memory"
    room = fits, f"Gluon needs more than {memory} for keys of {K} channels"
    stages = {
        "prepare": [*limits, room] if per_channel else limits,
        "scans": [*limits, room] if delta else [*limits, (False, "GLA has no scans in Gluon")],
        "gradients": limits,
    }
    if not (delta or per_channel):
        del stages["prepare"]
    return {stage: tuple(reason for met, reason in needs if not met) for stage, needs in stages.items()}


def obstacles(
    device: torch.device, dtype: torch.dtype, delta: bool, per_channel: bool, C: int, K: int, V: int
) -> Obstacles:
    """Raises if the card cannot run the plain Triton kernels either."""
    if reason := why_too_large(device, dtype, K):
        raise ValueError(f"{reason}; use bfloat16, float16 or impl='reference'")
    found, off = limits_passed(card_for(device), dtype, delta, per_channel, C, K, V), switched_off()
    if not (off or failures or all(found.values())):
        load_gluon()  # It may fail.
    if not (off or failures):
        return found
    return {stage: (*filter(None, [failures.get(stage), off]), *reasons) for stage, reasons in found.items()}


@functools.cache
def load_gluon() -> Any:
    with trying_gluon(*STAGES):
        import fla.ops.kernels.gluon as kernels

        return kernels


@contextlib.contextmanager
def trying_gluon(*stages: str) -> Iterator[None]:
    """Gluon's interface changes with each release. On an unchecked one, a failure costs these stages their Gluon.

    The rest of the block is then skipped.
    """
    try:
        yield
    except Exception as error:
        if not stages or isinstance(error, torch.OutOfMemoryError):
            raise
        if compiler.RELEASE in compiler.CHECKED_RELEASES:  # A build from source may carry such a number.
            error.add_note("This was in one of fla's Gluon kernels. FLA_GLUON=0 runs its plain Triton kernels instead.")
            raise
        while error.__cause__:  # Triton wraps it once for each function on the way.
            error = error.__cause__  # type: ignore[assignment]
        cause = f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
        reason, first = f"Gluon failed to compile on Triton {compiler.RELEASE} ({cause})", not failures
        failures.update(dict.fromkeys(stages, reason))
        forget_recordings()
        if first:
            others = "no fused kernels, and " if stages == ("fused",) else ""
            failed = "any" if others else f"{', '.join(stages)} and any other"
            warnings.warn(
                f"fla runs {others}its plain Triton kernels for {failed} stage that fails, because {reason}. The "
                "chunked ops may then take several times as long. The Gluon kernels work on Triton "
                f"{', '.join(compiler.CHECKED_RELEASES)}",
                stacklevel=1,
            )


def scans_at_once(
    device: torch.device, dtype: torch.dtype, delta: bool, per_channel: bool, C: int, K: int, V: int
) -> int:
    """How many heads the card scans with one program on each multiprocessor."""
    rows = (
        16 if dtype == torch.float32 else 128 if obstacles(device, dtype, delta, per_channel, C, K, V)["scans"] else 64
    )
    return cards.card_of(device).multiprocessors // cdiv(V, rows)


def wide_scans_at_once(device: torch.device, dtype: torch.dtype, C: int, K: int, V: int) -> int:
    """The same for KDA's wide scans, or 0 where those cannot run."""
    card = card_for(device)
    if card.capability != 90 or configs.WIDE.value < K or switched_off():
        return 0
    return 0 if limits_passed(card, dtype, True, True, C, K, V)["scans"] else card.multiprocessors


def fused_at_once(device: torch.device, dtype: torch.dtype, C: int, K: int, V: int) -> int:
    """The same for the fused kernels. They fold more factors into an operand than float16 has range for."""
    return wide_scans_at_once(device, dtype, C, K, V) if dtype == torch.bfloat16 and configs.WIDE.value >= V else 0

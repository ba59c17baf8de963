"""Which stages of a chunked op run in Gluon, and why the others run the portable kernels, which are plain Triton."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton

from fla.ops.kernels import compiler, configs
from fla.ops.kernels.configs import Card
from fla.ops.kernels.tiles import cdiv

Obstacles = dict[str, tuple[str, ...]]  # For each of a rule's stages, all that keeps it from Gluon


def read_switch() -> str | None:
    setting = os.environ.get("FLA_GLUON", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"FLA_GLUON must be 0 or 1, got {setting!r}")
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot run Gluon"
    return "FLA_GLUON=0 is set" if setting == "0" else None


gluon_off = read_switch()  # Why no call runs Gluon


@contextlib.contextmanager
def trying_gluon() -> Iterator[None]:
    """Gluon's interface changes with each release. On an unchecked one, a failure skips the rest of the block."""
    global gluon_off
    try:
        yield
    except Exception as error:
        if compiler.RELEASE in compiler.CHECKED_RELEASES:
            raise
        while error.__cause__:  # Triton wraps it once for each function on the way.
            error = error.__cause__  # type: ignore[assignment]
        cause = f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
        gluon_off = f"the Gluon kernels failed to compile on Triton {compiler.RELEASE} ({cause})"
        warnings.warn(
            f"fla runs its portable kernels from here on, because {gluon_off}. The chunked ops then take up to twice "
            f"as long. The Gluon kernels work on Triton {', '.join(compiler.CHECKED_RELEASES)}",
            stacklevel=1,
        )


@functools.cache
def load_hopper() -> Any:
    with trying_gluon():
        return importlib.import_module("fla.ops.kernels.hopper")


@functools.cache
def limits_passed(card: Card, dtype: torch.dtype, delta: bool, C: int, K: int, V: int) -> Obstacles:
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
    configs.check_fits(card := configs.card_of(device), dtype, K)
    found = limits_passed(card, dtype, delta, C, K, V)
    if not gluon_off and not all(found.values()):
        load_hopper()  # It may fail.
    return {stage: (gluon_off, *reasons) for stage, reasons in found.items()} if gluon_off else found


def scans_at_once(device: torch.device, dtype: torch.dtype, delta: bool, C: int, K: int, V: int) -> int:
    """How many heads the card scans with one program on each multiprocessor."""
    rows = 16 if dtype == torch.float32 else 128 if obstacles(device, dtype, delta, C, K, V)["scans"] else 64
    return configs.card_of(device).multiprocessors // cdiv(V, rows)

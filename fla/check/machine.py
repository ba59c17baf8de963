"""The releases and the GPU that a bug report needs."""

import platform
from collections.abc import Iterator

import torch

import fla
from fla import installation, requirements
from fla.runtime.card import why_unsupported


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

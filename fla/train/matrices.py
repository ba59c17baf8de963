"""The weights that a pass under autocast reads only in 16 bits, so that a bf16 copy can stand for them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fla.runtime.rehearsal import package_of


def ends_of(model: Any) -> set[Tensor]:
    """The parameters of the embeddings and, if the model names one, of the head."""
    ends = [model.get_output_embeddings(), *(x for x in model.modules() if isinstance(x, nn.Embedding))]
    return {p for module in ends if module is not None for p in module.parameters()}


def matrices_of(module: nn.Module, is_known: bool = True, path: tuple[str, ...] = ()) -> Iterator[Tensor]:
    """A router may read its own in float32, and so may a module with a forward of the user's."""
    is_library = package_of(type(module).forward) in ("fla", "torch", "transformers")
    if isinstance(module, nn.Linear | Conv1D) and is_known and is_library and not {"gate", "router"} & set(path):
        yield module.weight
    elif path and path[-1].endswith("experts") and is_library:
        yield from (p for p in module.parameters(False) if p.ndim == 3)
    if not isinstance(module, nn.Sequential | nn.ModuleDict | nn.ModuleList):
        is_known = is_library
    for name, child in module.named_children():
        yield from matrices_of(child, is_known, (*path, name))

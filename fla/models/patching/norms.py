"""A patched decoder's norms."""

from typing import Any

from torch import Tensor

from fla.models.patching.classes import named_arguments
from fla.modules.norms import Norm
from fla.runtime.modules import ORDINARY, is_unmodified, parameter


def norm_of(norm: Any) -> Norm:
    """A gated norm has an activation, and is never centred."""
    (family, impl), weight, activation = norm.fla_patch, parameter(norm, "weight"), vars(norm).get("activation")
    offset = 1.0 if family.centred_norms and activation is None else 0.0
    eps = norm.eps if offset else norm.variance_epsilon
    return Norm(weight, None, weight.shape[-1], float(eps), activation, impl, offset)


def snapshot_patched_norm(norm: Any) -> Any:
    """A `Norm` if the module is patched and otherwise unmodified, and else the module itself."""
    is_ours = (
        "fla_patch" in vars(norm) and is_unmodified(norm, type(norm)) and type(parameter(norm, "weight")) in ORDINARY
    )
    return norm_of(norm) if is_ours else norm


def norm_forward(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its arguments are the input and any gate."""
    if type(norm.weight) not in ORDINARY:
        return norm.unpatched.forward(norm, *args, **kwargs)
    return norm_of(norm)(*(named_arguments(norm, args, kwargs).values() if kwargs else args))

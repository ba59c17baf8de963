"""Simple GLA's three ways to give a decay, as one."""

from torch import Tensor

from fla.ops.checks import check_tensor


def log_decay(q: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> Tensor:
    """[B,T,H], from g, from a constant for each head, or zero."""
    if g is not None and g_gamma is not None:
        raise ValueError("pass either g or g_gamma, got both")
    if g is not None:
        return g
    B, T, H, _ = check_tensor("q", q, ["B", "T", "H", "K"]).shape
    constant = q.new_zeros(()) if g_gamma is None else check_tensor("g_gamma", g_gamma, (H,), q.device)
    return constant.expand(B, T, H)

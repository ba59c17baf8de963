"""Another home of the names in `fla.modules.convolution`, from which training frameworks import them."""

from fla.modules.convolution import ShortConvolution, causal_conv1d, causal_conv1d_update

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]

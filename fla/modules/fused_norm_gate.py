"""The gated norm, as a module and as a function."""

from fla.modules.norms import FusedRMSNormGated, rms_norm_gated

__all__ = ["FusedRMSNormGated", "rms_norm_gated"]

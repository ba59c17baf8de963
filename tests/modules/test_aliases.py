"""The other homes and names under which training frameworks import the modules."""

import pytest

import fla.modules
from fla.modules import causal_conv1d, conv, convolution, fused_norm_gate, l2norm


@pytest.mark.parametrize("home", [conv, causal_conv1d])
def test_the_convolutions_other_homes(home):
    assert home.__all__ == convolution.__all__
    assert all(getattr(home, name) is getattr(convolution, name) for name in home.__all__)


def test_the_norms_other_names():
    assert fused_norm_gate.FusedRMSNormGated is fla.modules.FusedRMSNormGated
    assert l2norm.l2_norm is l2norm.l2norm

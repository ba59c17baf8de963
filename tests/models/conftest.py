import pytest
import torch

from tests.models.common import VARIANTS, tiny_model


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def model(variant, device):
    return tiny_model(variant, device)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()

"""transformers hands the ops only the keywords that their signatures name. Packed rows must come out right."""

import pytest
import torch

from fla import requirements

if not requirements.is_recent("transformers"):
    pytest.skip("older releases do not pass packed rows on", allow_module_level=True)

from transformers import DataCollatorWithFlattening

from tests.layers.common import assert_agree
from tests.models.patching.common import families, stock_model
from tests.models.test_transformers_models import MODELS, send_cpu_tensors_to_our_ops


@families(among=MODELS)
@torch.no_grad()
def test_an_unpatched_model_keeps_the_state_of_packed_documents_apart(family, device, monkeypatch):
    """The convolution is transformers' own, and reads across a boundary. With a width of 1 it is out of the way."""
    model = stock_model(family, device, linear_conv_kernel_dim=1)
    send_cpu_tensors_to_our_ops(family, monkeypatch)
    documents = torch.randint(100, (2, 12))
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": ids.tolist()} for ids in documents])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    packed = model(**batch, use_cache=False, num_items_in_batch=22, output_hidden_states=True)
    assert_agree(packed.logits.view(2, 12, -1), model(documents.to(device), use_cache=False).logits, 1e-3)
    model(**batch, use_cache=True)

"""The examples of docs/models.md."""

import re
from pathlib import Path

import pytest
import torch

from fla.models.utils import Cache
from tests.layers.common import assert_agree
from tests.models.common import pad, tokens

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def run_example(word, layer="KimiDeltaAttention", **names):
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if word in block)
    torch.manual_seed(0)
    exec(code.replace("KimiDeltaAttention", layer), names)
    return names


def test_model_example():
    assert run_example("generated =")["generated"].shape == (2, 120)


def test_state_tuning_and_truncated_backpropagation():
    tuned = run_example("states =")
    model, ids, cache = tuned["model"], tuned["ids"], Cache()
    for i, state in enumerate(tuned["states"]):
        cache.update(recurrent_state=state.expand(4, -1, -1, -1), layer_idx=i, offset=0)
    assert model(ids, labels=ids, past_key_values=cache).loss < model(ids, labels=ids).loss
    before = model.lm_head.weight.clone()
    cache = run_example("cache.detach()", **tuned)["cache"]
    assert cache.get_seq_length() == 96 and not cache[0]["recurrent_state"].requires_grad
    assert not torch.equal(before, model.lm_head.weight)


@pytest.mark.parametrize("layer", ["KimiDeltaAttention", "GatedDeltaNet"])
def test_layer_in_a_transformer_of_ones_own(layer, device):
    model, ids, cache = run_example("class Transformer", layer)["model"].to(device), tokens(device, 2, 20), Cache()
    expected = model(ids)
    assert_agree(torch.cat([model(piece, past_key_values=cache) for piece in ids.split([19, 1], 1)], 1), expected)
    padded, mask = pad(list(ids), 25, "left")
    assert_agree(model(padded, attention_mask=mask)[:, 5:], expected)
    cu_seqlens = torch.tensor([0, 20, 40], device=device, dtype=torch.int32)
    assert_agree(model(ids.view(1, 40), cu_seqlens=cu_seqlens).view(expected.shape), expected)
    with torch.autocast(device.type, torch.bfloat16):
        assert_agree(model(ids), expected, 2e-2)

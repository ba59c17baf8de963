"""Each layer learns to look a value up by its key, from ten times further back than its convolution reaches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fla.layers import GatedDeltaNet, KimiDeltaAttention

PAIRS, VALUES, GAP = 4, 8, 40
FILLER = PAIRS + VALUES


def recall_task(batch, device):
    """Key, value, key, value, ..., filler, then the keys in another order. Each key's answer is its value."""
    keys, queries = torch.rand(2, batch, PAIRS).argsort(-1)
    value_of = torch.randint(VALUES, (batch, PAIRS))
    pairs = torch.stack([keys, PAIRS + value_of.gather(1, keys)], dim=2).flatten(1)
    ids = torch.cat([pairs, torch.full((batch, GAP), FILLER), queries], dim=1)
    return ids.to(device), value_of.gather(1, queries).to(device)


@pytest.mark.parametrize("kind", [KimiDeltaAttention, GatedDeltaNet])
@pytest.mark.parametrize("remembers", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["trained", "control"])
def test_recall_beyond_the_convolution(kind, remembers, device):
    torch.manual_seed(0)
    layer = kind(hidden_size=32, head_dim=32, num_heads=2)
    embedding, head = nn.Embedding(FILLER + 1, 32), nn.Linear(32, VALUES)
    model = nn.ModuleList([embedding, layer, head]).to(device)
    if not remembers:
        # The same layer, with a decay that wipes the state at every token: only the convolution is left.
        layer.A_log.requires_grad_(False).fill_(0)
        layer.dt_bias.requires_grad_(False).fill_(30)

    def answer(ids):
        return head(layer(embedding(ids))[0][:, -PAIRS:])

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        ids, values = recall_task(16, device)
        optimizer.zero_grad()
        F.cross_entropy(answer(ids).mT, values).backward()
        optimizer.step()

    ids, values = recall_task(128, device)
    accuracy = (answer(ids).argmax(-1) == values).float().mean()
    assert accuracy > 0.95 if remembers else accuracy < 1.5 / VALUES

"""A row that holds a prefix tree, as TRL's AsyncGRPOTrainer packs prompts with their completions."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import pair

# Two roots. Segment 2 is shorter than the convolution, and has children of its own.
OFFSETS, PARENTS = [0, 9, 14, 15, 19, 22, 26, 30], [-1, 0, 0, 2, 2, -1, 5]
SAMPLES = [[0, 1], [0, 2, 3], [0, 2, 4], [5, 6]]
PATHS = [[t for n in sample for t in range(OFFSETS[n], OFFSETS[n + 1])] for sample in SAMPLES]


def tree(device):
    positions = torch.zeros(1, 30, dtype=torch.long, device=device)
    for path in PATHS:
        positions[0, path] = torch.arange(len(path), device=device)
    offsets, parents = (torch.tensor(x, device=device, dtype=torch.int32) for x in (OFFSETS, PARENTS))
    return {
        "position_ids": positions,
        "tree_cu_seqlens_q": offsets,
        "tree_segment_parents": parents,
        "tree_n_chunks": 7,
    }


def along_paths(module, q, k, v, mask, scaling, tree_segment_parents, **kwargs):
    """It stands in for TRL's attention, which needs FlashAttention 3."""
    visible = torch.zeros(30, 30, dtype=torch.bool, device=q.device)
    for path in map(torch.tensor, PATHS):
        visible[path[:, None], path] = True
    return F.scaled_dot_product_attention(q, k, v, visible.tril(), scale=scaling, enable_gqa=True).transpose(1, 2), None


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kda"])
def test_each_completion_gets_its_prompt(kind, impl, device):
    if kind == "kda":
        model, alone = (tiny_model(kind, device, impl=x, num_hidden_layers=1) for x in (impl, "reference"))
    else:
        AttentionInterface.register("along_paths", along_paths)
        model, alone = pair(kind, device, impl)
        model.config._attn_implementation = "along_paths"
    ids = tokens(device, 1, 30)
    logits = model(ids, use_cache=False, **tree(device)).logits
    actual = torch.cat([logits[0, path] for path in PATHS])
    expected = torch.cat([alone(ids[:, path]).logits[0] for path in PATHS])
    assert_agree(actual, expected)
    assert_gradients_agree(gradients(model, actual.sin().sum()), gradients(alone, expected.sin().sum()))


def test_what_cannot_follow_a_tree_is_refused():
    ids, pure = tokens("cpu", 1, 30), tiny_model("kda", "cpu")
    for model, more, cause in [
        (pair("qwen3_5_text")[0], {}, "an attention that follows it"),
        (tiny_model("gdn-hybrid", "cpu"), {}, "take no tree_segment_parents"),
        (pure, {"labels": ids}, "give shift_labels"),
        (pure, {"use_cache": True}, "no one state to cache"),
        (pure, {"tree_segment_parents": torch.tensor([1, -1, 0, 0, 0, 0, 0])}, "after its parent"),
        (pure, {"tree_cu_seqlens_q": torch.tensor([0, 30])}, "a segment for each parent"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model(ids, **tree("cpu") | more)


def test_a_row_that_trl_packs():
    trl = pytest.importorskip("trl.trainer.async_grpo_trainer")
    model, row = tiny_model("gdn", "cpu"), trl.TreeRow()
    samples = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 11, 12], [5, 6, 7, 11, 13, 14], [20, 21]]
    for ids in map(torch.tensor, samples):
        zeros, empty = torch.zeros_like(ids).numpy(), torch.zeros(len(ids), 0).numpy()
        arrays = {
            "completion_mask": zeros + 1,
            "old_log_probs": zeros,
            "sampling_mask_counts": zeros,
            "sampling_mask": zeros[:0],
        }
        row.add(
            {
                "input_ids": ids.numpy(),
                "advantage": 1.0,
                "group_id": 0,
                "sampler_ids": empty,
                "sampler_log_probs": empty,
            }
            | arrays
        )
    packed = {name: x[None] for name, x in row.pack().items()}
    logits = model(packed["input_ids"], position_ids=packed["position_ids"], **trl.unpad_tree(packed)).logits
    expected = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in samples])
    assert_agree(logits[0, packed["token_index"][0]], expected)

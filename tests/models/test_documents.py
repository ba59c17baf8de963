"""Documents that are marked by something other than offsets, in rows that may also hold padding."""

import pytest
import torch

from fla.models.utils import Cache
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import greedy_by_full_passes, tiny_model, tokens

# Each token's document; a dot is padding.
WHOLE = ["000001111111"]
PADDED = ["..00.0122222222.", "33333333..44445.", "6666666666666666"]


def numbers(rows, device):
    return torch.tensor([[-1 if c == "." else int(c) for c in row] for row in rows], device=device)


def visible(document):
    return ((document[:, :, None] == document[:, None]) & (document[:, None] >= 0)).tril()[:, None]


def marked(document, marker):
    real, square = document >= 0, visible(document)
    positions = (square[:, 0].sum(2) - 1).where(real, 1)
    return {
        "position_ids": {"attention_mask": real.long(), "position_ids": positions},
        "seq_idx": {"attention_mask": real.long(), "seq_idx": document},
        "boolean": {"attention_mask": square},
        "additive": {"attention_mask": torch.where(square, 0, torch.finfo(torch.float32).min)},
        "4-D padding": {"attention_mask": visible(real.long() - 1), "position_ids": positions},
    }[marker]


def alone(model, ids, document, **options):
    return [model(ids[document == n][None], **options) for n in range(document.max() + 1)]


def logits_alone(model, ids, document):
    return torch.cat([output.logits[0] for output in alone(model, ids, document)])


@pytest.mark.parametrize("rows", [WHOLE, PADDED], ids=["whole", "padded"])
@torch.no_grad()
def test_documents_beside_a_mask_do_not_leak(model, device, rows):
    document = numbers(rows, device)
    ids, real = tokens(device, *document.shape), document >= 0
    expected = logits_alone(model, ids, document)
    for marker in ("position_ids", "seq_idx", "boolean", "additive", "4-D padding"):
        logits = model(ids, **marked(document, marker)).logits
        assert logits.isfinite().all()
        assert_agree(logits[real], expected, name=marker)


@torch.no_grad()
def test_seq_idx_without_a_mask(model, device):
    document, ids = numbers(WHOLE, device), tokens(device, 1, 12)
    assert_agree(model(ids, seq_idx=document).logits[0], logits_alone(model, ids, document))


def test_padded_documents_train_as_if_alone(model, device):
    document = numbers(PADDED, device)
    ids, inputs = tokens(device, *document.shape), marked(document, "position_ids")
    documents = [ids[document == n][None] for n in range(7)]
    count = sum(x.shape[1] - 1 for x in documents)
    expected = sum(model.train()(x, labels=x, num_items_in_batch=count).loss for x in documents)
    expected_gradients = gradients(model, expected)
    model.gradient_checkpointing_enable()
    loss = model(ids, labels=ids, **inputs).loss
    assert_agree(loss, expected)
    assert_gradients_agree(gradients(model, loss), expected_gradients)


@torch.no_grad()
def test_a_replay_follows_other_documents(device, replays):
    pytest.importorskip("triton")
    small = {"num_hidden_layers": 1, "num_heads": 1, "head_dim": 16, "expand_v": 1}
    fused, reference = (tiny_model("gdn", device, impl=impl, **small) for impl in ("fused", "reference"))
    for rows in (["001.", ".222"], ["0.11", "222."], ["0000", "1.22"]):
        document, ids = numbers(rows, device), tokens(device, 2, 4)
        logits = fused(ids, **marked(document, "position_ids"), use_cache=False).logits
        assert_agree(logits[document >= 0], logits_alone(reference, ids, document))
    assert replays


@torch.no_grad()
def test_attention_weights_keep_their_rows(device):
    model, document = tiny_model("kda-hybrid", device), numbers(["0011111111", "2222222333"], device)
    ids = tokens(device, 2, 10)
    positions = marked(document, "position_ids")["position_ids"]
    output = model(ids, position_ids=positions, output_attentions=True)
    weights = output.attentions[0]
    assert weights.shape == (2, 2, 10, 10) and not weights.masked_fill(visible(document), 0).any()
    assert_agree(output.logits.flatten(0, 1), logits_alone(model, ids, document))


@torch.no_grad()
def test_the_cache_has_a_row_for_each_document(device):
    model, document = tiny_model("kda", device), numbers(PADDED, device)
    ids = tokens(device, *document.shape)
    states = torch.cat([output.past_key_values[1]["recurrent_state"] for output in alone(model, ids, document)])
    assert_agree(model(ids, **marked(document, "boolean")).past_key_values[1]["recurrent_state"], states)


@torch.no_grad()
def test_positions_of_padding_start_no_document(model, device):
    document = numbers(["...000000", "111111...", "22..22222"], device)
    ids, inputs, cache = tokens(device, 3, 9), marked(document, "position_ids"), Cache()
    pieces = [
        model(ids[:, start:end], past_key_values=cache, **{name: x[:, :end] for name, x in inputs.items()}).logits
        for start, end in ((0, 5), (5, 9))
    ]
    assert_agree(torch.cat(pieces, dim=1)[document >= 0], logits_alone(model, ids, document))


def test_masks_that_no_layer_would_heed_are_refused(model, device):
    ids, causal = tokens(device, 1, 12), torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device).tril()
    blocks, window = visible(numbers(WHOLE, device)), causal.triu(-2)
    shared_prefix = blocks | (causal & (torch.arange(12, device=device) < 2))
    for mask in (shared_prefix, blocks & window):
        with pytest.raises(ValueError, match="may hide only later tokens"):
            model(ids, mask)
    for mask in (causal.float(), torch.where(causal, -0.5, -torch.inf)):
        with pytest.raises(ValueError, match="adds no bias"):
            model(ids, mask)
    if model.config.attn is None:
        with pytest.raises(ValueError, match="may hide only later tokens"):
            model(ids, window)
    else:
        windowed = tiny_model("kda", device, attn=model.config.attn | {"window_size": 3})
        assert_agree(tiny_model("kda", device, attn=model.config.attn)(ids, window).logits, windowed(ids).logits)


@pytest.mark.parametrize("marker", ["position_ids", pytest.param("additive", marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_compiled_call_with_a_mask_stays_one_graph_and_refuses_documents(marker, fresh_compiler):
    """On a CPU, as above."""
    model, ids = tiny_model("gdn", "cpu", num_hidden_layers=1, use_cache=False), tokens("cpu", 1, 12)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    padded = marked(numbers(["..0000000000"], "cpu"), marker)
    assert_agree(compiled(ids, **padded).logits[:, 2:], model(ids[:, 2:]).logits)
    with pytest.raises(RuntimeError, match="only cu_seqlens can mark documents"):
        compiled(ids, **marked(numbers(WHOLE, "cpu"), marker))


def test_generate_continues_each_rows_last_document(model, device):
    document = numbers(["..0001111111", "22233333333.", "444444444..."], device)
    ids, inputs = tokens(device, 3, 12), marked(document, "position_ids")
    expected = torch.cat([greedy_by_full_passes(model, ids[document == n][None], 4)[:, -4:] for n in (1, 3, 4)])
    for options in ({}, {"use_cache": False}, {"prefill_chunk_size": 5}):
        assert torch.equal(model.generate(ids, **inputs, max_new_tokens=4, **options)[:, 12:], expected)
    without_mask = model.generate(ids[:1, 2:], position_ids=inputs["position_ids"][:1, 2:], max_new_tokens=4)
    assert torch.equal(without_mask[:, 10:], expected[:1])
    cache = model(ids[:, :3], inputs["attention_mask"][:, :3]).past_key_values
    with pytest.raises(ValueError, match="restart after a used cache"):
        model.generate(ids, **inputs, max_new_tokens=4, past_key_values=cache)

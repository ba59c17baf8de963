"""Packed documents stay apart in every layer of a patched model, or the call is refused."""

import functools

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForImageTextToText,
    DataCollatorWithFlattening,
    DynamicCache,
)

import fla
from fla.models.patching.decoder import SPARSE
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tokens
from tests.models.patching.common import MAIN, MODELS, families, loss_of, pair, stock_model

LENGTHS = [13, 1, 2, 22]
WITH_SPARSE = [name for name in MODELS if name.startswith(("glm", "qwen4"))]


def marks(device, lengths=LENGTHS):
    lengths = torch.tensor(lengths, device=device)
    seq_idx = torch.arange(len(lengths), device=device).repeat_interleave(lengths)[None]
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    positions = torch.arange(offsets[-1], device=device) - offsets[seq_idx]
    return {"position_ids": positions, "cu_seq_lens_q": offsets.int(), "seq_idx": seq_idx.int()}


def one_by_one(model, ids, lengths=LENGTHS):
    return torch.cat([model(document, use_cache=False)[0] for document in ids.split(lengths, 1)], 1)


@families()
@torch.no_grad()
def test_under_each_mark(family, device):
    (model, stock), ids, given = pair(family, device), tokens(device, 1, 38), marks(device)
    if family in WITH_SPARSE and not SPARSE:
        with pytest.raises(ValueError, match="would not stay apart"):
            model(ids, **given)
        return
    expected = one_by_one(stock, ids)
    for name, mark in given.items():
        assert_agree(model(ids, **{name: mark})[0], expected, name=name)
        assert_agree(model(ids, torch.ones_like(ids), **{name: mark})[0], expected, name=name)
    counting_on = torch.arange(38, device=device)[None]
    assert_agree(model(ids, position_ids=counting_on, seq_idx=given["seq_idx"])[0], expected)


@families(quick=[], among=MAIN)
def test_gradients_of_a_flattening_collators_batch(family, impl, device):
    (model, stock), ids = pair(family, device, impl), tokens(device, 1, 38)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": document.tolist()} for document in ids[0].split(LENGTHS)])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    actual, expected = model(**batch), [one_by_one(stock, ids)]
    assert_agree(actual[0], expected[0])
    assert_gradients_agree(gradients(model, loss_of(actual)), gradients(stock, loss_of(expected)))


@families(among=[name for name in MODELS if name not in WITH_SPARSE])
@pytest.mark.parametrize("name", ["position_ids", "seq_idx"])
@torch.no_grad()
def test_padded_rows(family, name, device):
    (model, stock), ids, rows = pair(family, device), tokens(device, 2, 20), ([3, 8, 9], [6, 10, 4])
    mask, mark = torch.ones_like(ids), torch.cat([marks(device, lengths)[name] for lengths in rows])
    mask[0, :3] = mask[1, 16:] = 0
    expected = torch.cat([one_by_one(stock, row[None], lengths) for row, lengths in zip(ids, rows, strict=True)])
    actual = model(ids, attention_mask=mask, **{name: mark.where(mask.bool(), 0)}).logits
    assert_agree(actual[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize(("batch", "lengths"), [(2, [4, 6, 9, 1]), (2, [10, 10]), (1, [20]), (1, [8, 12, 0, 0])])
@torch.no_grad()
def test_offsets_count_through_the_rows(batch, lengths, device):
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 1, 20)
    actual = model(ids.view(batch, -1), cu_seq_lens_q=marks(device, lengths)["cu_seq_lens_q"]).logits
    assert_agree(actual.view(1, 20, -1), one_by_one(stock, ids, [length for length in lengths if length]))


@pytest.mark.parametrize("offsets", [[16, 38], [0, 16, 13, 38], [0, 39], LENGTHS, [0], []])
@pytest.mark.parametrize("masked", [False, True])
def test_offsets_that_do_not_part_the_row(offsets, masked):
    ids, offsets = tokens("cpu", 1, 38), torch.tensor(offsets, dtype=torch.int32)
    with pytest.raises(ValueError, match="must rise from 0"):
        pair("qwen3_5_text")[0](ids, torch.ones_like(ids) if masked else None, cu_seq_lens_q=offsets)


@torch.no_grad()
def test_offsets_count_the_padding_but_may_end_before_the_last(device):
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 2, 10)
    mask, offsets = torch.arange(10, device=device).expand(2, -1) < 8, functools.partial(torch.tensor, device=device)
    with pytest.raises(ValueError, match="count the padding"):
        model(ids, mask, cu_seq_lens_q=offsets([0, 3, 8, 16]))
    actual = model(ids, mask, cu_seq_lens_q=offsets([0, 3, 10, 18])).logits
    assert_agree(actual[mask][None], one_by_one(stock, ids[mask][None], [3, 5, 8]))


@torch.no_grad()
def test_offsets_override_the_other_marks_in_every_layer(device):
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 1, 38)
    given = marks(device) | {"cu_seq_lens_q": marks(device, [16, 22])["cu_seq_lens_q"]}
    assert_agree(model(ids, **given).logits, one_by_one(stock, ids, [16, 22]))


@torch.no_grad()
def test_positions_that_jump(device):
    """They keep their distances. transformers' masks would part only the softmax layers there."""
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 1, 6)
    jump, packed = torch.tensor([[[0, 1, 2, 7, 8, 9]], [[0, 1, 7, 8, 0, 1]]], device=device)
    mask, whole = torch.ones_like(ids), marks(device, [6])["cu_seq_lens_q"]
    expected = stock(ids, mask, jump).logits
    assert_agree(model(ids, mask, jump).logits, expected)
    assert_agree(model(ids, position_ids=jump, use_cache=False).logits, expected)
    assert_agree(model(ids, position_ids=packed).logits[:, :4], stock(ids[:, :4], mask[:, :4], packed[:, :4]).logits)
    assert_agree(model(ids, position_ids=jump % 7, cu_seq_lens_q=whole).logits, stock(ids).logits)
    model.set_attn_implementation("eager")
    for positions in (jump, packed):
        with pytest.raises(ValueError, match="position_ids must rise by 1"):
            model(ids, position_ids=positions)


@torch.no_grad()
def test_three_rows_of_positions_start_a_document_where_none_rises(device):
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 2, 7)
    # A word, an image of 2 x 2, and two words
    places = torch.tensor([[0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]], device=device)[:, None]
    expected = stock(ids, position_ids=places.expand(3, 2, 7)).logits
    assert_agree(model(ids, position_ids=places.expand(3, 2, 7)).logits, expected)
    assert_agree(model(ids.view(1, 14), position_ids=places.repeat(1, 1, 2)).logits, expected.view(1, 14, -1))


@torch.no_grad()
def test_blocks_of_a_square_mask_and_positions_in_images(device):
    (model, stock), ids, given = pair("qwen3_5_text", device), tokens(device, 1, 38), marks(device)
    expected, positions, seq_idx = one_by_one(stock, ids), given["position_ids"], given["seq_idx"]
    assert_agree(model(ids, attention_mask=(seq_idx == seq_idx.T).tril()[None, None]).logits, expected)
    assert_agree(model(ids, position_ids=positions.expand(4, 1, -1)).logits, expected)
    assert_agree(model(ids, position_ids=positions.expand(3, 1, -1), seq_idx=seq_idx).logits, expected)
    assert_agree(model.lm_head(model.model.forward(ids, None, positions)[0]), expected)


@torch.no_grad()
def test_flash_attention_would_get_the_offsets_of_all_rows(monkeypatch):
    seen, sdpa = {}, AttentionInterface()["sdpa"]
    monkeypatch.setitem(AttentionInterface._global_mapping, "spy", lambda *x, **y: seen.update(y) or sdpa(*x, **y))
    model = pair("qwen3_5_text", attn_implementation="spy")[0]
    model(tokens("cpu", 2, 5), seq_idx=torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]]))
    assert seen["cu_seq_lens_q"].tolist() == seen["cu_seq_lens_k"].tolist() == [0, 2, 5, 9, 10]
    assert seen["cu_seq_lens_q"].dtype == torch.int32 and seen["max_length_q"] == seen["max_length_k"] == 4


def test_refusals():
    model, ids, given = pair("qwen3_5_text")[0], tokens("cpu", 1, 38), marks("cpu")
    hole, half = torch.ones_like(ids).index_fill(1, torch.tensor(5), 0), torch.arange(38) // 19
    halves = (half == half[:, None]).tril()[None, None]
    for arguments, cause in [
        ({"cu_seq_lens_q": given["cu_seq_lens_q"], "attention_mask": half[None] + 1}, "boundary that cu_seqlens lacks"),
        ({"use_cache": True}, "use_cache=False"),
        ({"past_key_values": DynamicCache(config=model.config)}, "use_cache=False"),
        (
            {"cu_seq_lens_q": given["cu_seq_lens_q"], "max_length_q": 22, "attention_mask": halves},
            "boundary that cu_seqlens lacks",
        ),
        ({"attention_mask": -torch.rand(1, 1, 38, 38)}, "adds no bias"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model(ids, position_ids=given["position_ids"], **arguments)
    with pytest.raises(ValueError, match="must be int32 or int64"):
        model(ids, cu_seq_lens_q=given["cu_seq_lens_q"].float())
    with pytest.raises(ValueError, match="come from build_cp_context"):
        model(ids, cp_context=object())
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="padding inside a packed document"):
        model(ids, hole, seq_idx=given["seq_idx"])


@pytest.mark.slow
@pytest.mark.skipif(not SPARSE, reason="older releases refuse all packing of these models")
def test_layers_that_cannot_keep_documents_apart():
    ids, positions = tokens("cpu", 2, 38), marks("cpu")["position_ids"]
    with pytest.raises(ValueError, match="sparse attention in a batch of 2"):
        pair("qwen4_text")[0](ids, position_ids=positions)
    embeddings = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1, "eos_token_id": 1}
    model, stock = pair("qwen4_exp_text", **embeddings)
    assert torch.equal(model.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))
    with pytest.raises(ValueError, match="per-layer embeddings"):
        model(ids[:1], position_ids=positions)


@torch.no_grad()
def test_a_compiled_call_finds_documents_beside_a_mask(fresh_compiler):
    (model, stock), ids = pair("qwen3_5_text"), tokens("cpu", 1, 38)
    logits = torch.compile(model, backend="eager")(ids, torch.ones_like(ids), marks("cpu")["position_ids"]).logits
    assert_agree(logits, one_by_one(stock, ids))


@torch.no_grad()
def test_a_vision_tower_does_not_take_the_documents_offsets():
    text = stock_model("qwen3_5_text").config.to_dict()
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": text["hidden_size"], "temporal_patch_size": 1, "num_position_embeddings": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, image_token_id=99)
    model, ids = AutoModelForImageTextToText.from_config(config), torch.tensor([5, 6, 99, 99, 99, 99, 7, 8] * 2)
    images = {"pixel_values": torch.randn(32, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    expected = model(ids.view(2, 8), mm_token_type_ids=(ids == 99).int().view(2, 8), **images).logits
    marks = {"mm_token_type_ids": (ids == 99).int()[None], "cu_seqlens": torch.tensor([0, 8, 16])}
    assert_agree(fla.patch(model)(ids[None], **marks, **images).logits, expected.view(1, 16, -1))

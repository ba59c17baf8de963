import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening, StaticCache

from fla.models.utils import Cache
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import pad, tiny_model, tokens


def test_packed_documents_do_not_leak(model, device):
    ids, cu_seqlens = tokens(device, 1, 100), torch.tensor([0, 37, 100], device=device, dtype=torch.int32)
    changed = torch.cat([tokens(device, 1, 37, seed=1), ids[:, 37:]], dim=1)
    second = model(ids, cu_seqlens=cu_seqlens).logits[:, 37:]
    assert torch.equal(model(changed, cu_seqlens=cu_seqlens).logits[:, 37:], second)
    assert_agree(second, model(ids[:, 37:]).logits)


@pytest.mark.parametrize("marker", ["cu_seqlens", "cu_seq_lens_q", "position_ids", "rows"])
def test_packed_documents_train_as_if_alone(model, device, marker):
    offsets = [0, 20, 20, 21, 40, 42, 80]
    ids = tokens(device, 1, 80)
    documents = [ids[:, start:end] for start, end in pairwise(offsets) if end > start]
    predicted = 80 - len(documents)
    alone = [model.train()(document, labels=document, num_items_in_batch=predicted) for document in documents]
    expected_loss = sum(output.loss for output in alone)

    positions = torch.cat([torch.arange(document.shape[1], device=device) for document in documents])[None]
    if marker == "rows":
        ids, packing = ids.view(2, 40), {"position_ids": positions.view(2, 40)}
    else:
        packing = {marker: positions if marker == "position_ids" else torch.tensor(offsets, device=device).int()}
    packed = model(ids, labels=ids, **packing)
    assert_agree(packed.logits, torch.cat([output.logits for output in alone], dim=1).view(*ids.shape, -1))
    assert_agree(packed.loss, expected_loss)
    assert_gradients_agree(gradients(model, packed.loss), gradients(model, expected_loss))


@pytest.mark.parametrize("with_offsets", [False, True])
def test_flattening_collator(model, device, with_offsets):
    rows = [tokens(device, 1, length, seed=length)[0] for length in (5, 17, 9)]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets, return_seq_idx=with_offsets)
    batch = collate([{"input_ids": row.tolist()} for row in rows])
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    ids, mask = pad(rows, 17, "right")
    assert_agree(model(**batch).loss, model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss)


def test_tokens_past_the_last_offset_do_not_count(model, device):
    ids, cu_seqlens = tokens(device, 1, 50), torch.tensor([0, 11, 40], device=device, dtype=torch.int32)
    with_tail = model(ids, labels=ids, cu_seqlens=cu_seqlens)
    without = model(ids[:, :40], labels=ids[:, :40], cu_seqlens=cu_seqlens)
    assert_agree(with_tail.loss, without.loss)
    assert_gradients_agree(gradients(model, with_tail.loss), gradients(model, without.loss))


@torch.no_grad()
def test_packed_input_and_a_cache(model, device):
    ids, cu_seqlens = tokens(device, 2, 20), torch.tensor([0, 10, 20], device=device, dtype=torch.int32)
    cache = model(ids[:, :10].reshape(1, 20), cu_seqlens=cu_seqlens).past_key_values
    more = {"input_ids": ids[:, 10:].reshape(1, 20), "cu_seqlens": cu_seqlens, "past_key_values": cache}
    if model.config.attn is None:
        assert_agree(model(**more).logits.view(2, 10, -1), model(ids).logits[:, 10:])
    else:
        with pytest.raises(ValueError, match="non-empty key-value cache"):
            model(**more)


@pytest.mark.parametrize("offsets", [[0, 12], [0, 8], [0, 5, 12]], ids=["whole", "tail", "two"])
@torch.no_grad()
def test_decoding_after_packed_input(model, device, offsets):
    ids, step, cache = tokens(device, 1, 12), tokens(device, len(offsets) - 1, 1, seed=1), Cache()
    model(ids, cu_seqlens=torch.tensor(offsets, device=device, dtype=torch.int32), past_key_values=cache)
    if model.config.attn is None or offsets == [0, 12]:
        alone = [torch.cat([ids[0, start:end], step[i]])[None] for i, (start, end) in enumerate(pairwise(offsets))]
        expected = torch.cat([model(document).logits[:, -1:] for document in alone])
        assert_agree(model(step, past_key_values=cache).logits, expected)
    else:
        with pytest.raises(ValueError, match="packed documents cannot be continued"):
            model(step, past_key_values=cache)


@pytest.mark.parametrize("second_side", ["left", "right"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_padding_stays_out_of_the_state(model, device, batch, side, second_side):
    rows = tokens(device, batch, 30)
    expected = model(rows).logits
    cache, mask, done = Cache(), rows[:, :0], [0, 0]
    for counts, width, where in (((9, 14), 14, side), ((3, 0), 8, second_side), ((1, 1), 1, side), ((0, 1), 1, side)):
        spans = [slice(done[i], done[i] + counts[i]) for i in range(batch)]
        ids, new_mask = pad([row[span] for row, span in zip(rows, spans, strict=True)], width, where)
        mask, done = torch.cat([mask, new_mask], dim=1), [span.stop for span in spans]
        logits = model(ids, mask, past_key_values=cache).logits
        assert logits.isfinite().all()
        assert_agree(logits[new_mask.bool()], torch.cat([expected[i, span] for i, span in enumerate(spans)]))
    assert cache.get_seq_length() == 24


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_calls_of_any_length_continue_the_cache(model, device, static):
    ids, cache = tokens(device, 2, 100), StaticCache(model.config, 110) if static else Cache()
    pieces = [model(piece, past_key_values=cache, use_cache=False).logits for piece in ids.split([37, 16, 1, 46], 1)]
    assert_agree(torch.cat(pieces, dim=1), model(ids).logits)


@pytest.mark.parametrize("additive", [False, True])
@torch.no_grad()
def test_four_dimensional_mask_with_a_static_cache(model, device, additive):
    ids, mask = pad([tokens(device, 1, 20)[0], tokens(device, 1, 7, seed=1)[0]], 20, "left")
    square = (F.pad(mask, (0, 4))[:, None, None] * torch.ones(20, 24, device=device).tril()).bool()
    if additive:
        square = torch.where(square, 0, torch.finfo(torch.float32).min)
    cache = StaticCache(model.config, 24)
    pieces = [model(ids[:, at], square[:, :, at], past_key_values=cache).logits for at in (slice(11), slice(11, 20))]
    assert_agree(torch.cat(pieces, dim=1)[mask.bool()], model(ids, mask).logits[mask.bool()])


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_mask_as_wide_as_a_static_cache(model, device, side):
    rows = [tokens(device, 1, 12)[0], tokens(device, 1, 7, seed=1)[0]]
    (ids, mask), step, cache = pad(rows, 12, side), tokens(device, 2, 1, seed=2), StaticCache(model.config, 24)
    mask = F.pad(mask, (0, 12))
    prompt = model(ids, mask, past_key_values=cache, logits_to_keep=1).logits
    mask[:, 12] = 1
    logits = torch.cat([prompt, model(step, mask, past_key_values=cache).logits], dim=1)
    for i, row in enumerate(rows):
        assert_agree(logits[i], model(torch.cat([row, step[i]])[None]).logits[0, -2:])


@pytest.mark.parametrize("removed", [0, 1, 3, 7, 12])
@torch.no_grad()
def test_crop_takes_back_tokens_across_forwards(model, device, removed):
    ids, mask = pad([tokens(device, 1, 20)[0], tokens(device, 1, 11, seed=1)[0]], 20, "left")
    cache = Cache()
    cache.activate_past_recording()
    for start, end in pairwise([0, 6, 11, 12]):
        model(ids[:, start:end], mask[:, :end], past_key_values=cache)
    cache.crop(torch.tensor(-removed, device=device))
    kept = 12 - removed
    assert cache.get_seq_length() == kept
    real = mask[:, kept:].bool()
    assert_agree(
        model(ids[:, kept:], mask, past_key_values=cache).logits[real], model(ids, mask).logits[:, kept:][real]
    )


@pytest.mark.parametrize("name", ["kda", "gdn"])
@torch.no_grad()
def test_crop_in_a_static_cache(name, device):
    model, ids = tiny_model(name, device), tokens(device, 2, 20)
    cache = StaticCache(model.config, 20)
    cache.activate_past_recording()
    for start, end in ((0, 8), (5, 13), (10, 18)):
        assert_agree(model(ids[:, start:end], past_key_values=cache).logits, model(ids).logits[:, start:end])
        cache.crop(-3)
    assert cache.get_seq_length() == 15


@torch.no_grad()
def test_crop_refuses_what_was_not_recorded(model, device):
    with pytest.raises(ValueError, match="activate_past_recording"):
        model(tokens(device, 1, 5)).past_key_values.crop(-1)


@torch.no_grad()
def test_cache_rows_can_be_repeated_and_selected(model, device):
    ids = tokens(device, 2, 12)
    cache = model(ids[:, :8]).past_key_values
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2], device=device))
    assert_agree(
        model(ids[[1, 0, 1], 8:], past_key_values=copy.deepcopy(cache)).logits, model(ids).logits[[1, 0, 1], 8:]
    )
    with pytest.raises(ValueError, match="holds 3 sequences"):
        model.model.layers[model.config.layer_types.index("linear_attention")].attn(
            torch.ones(2, 1, 64, device=device), past_key_values=cache
        )


def test_outputs(model, device):
    ids = tokens(device, 2, 10)
    output = model(ids, labels=ids, output_hidden_states=True)
    embedded, middle, last = output.hidden_states
    assert torch.equal(embedded, model.get_input_embeddings()(ids))
    assert_agree(middle, model.model.layers[0](embedded)[0])
    assert_agree(model.lm_head(last), output.logits)
    assert_agree(output.loss, F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
    assert_agree(model(inputs_embeds=embedded).logits, output.logits)

    loss, logits, cache = model(ids, labels=ids, return_dict=False, logits_to_keep=3)
    assert_agree(loss, output.loss)
    assert_agree(logits, output.logits[:, -3:])
    assert isinstance(cache, Cache)
    assert_agree(model(ids, logits_to_keep=torch.tensor([1, 7], device=device)).logits, output.logits[:, [1, 7]])
    assert model.train()(ids).past_key_values is None
    assert model(ids, use_cache=True).past_key_values.get_seq_length() == 10


@pytest.mark.parametrize("shape", [(0, 5), (0, 1), (2, 0)])
def test_an_empty_batch_gives_empty_logits_and_no_gradient(variant, device, shape):
    model, ids = tiny_model(variant, device, use_l2warp=True), tokens(device, *shape)
    for inputs in ({}, {"attention_mask": ids, "position_ids": ids}):
        output = model(ids, labels=ids, **inputs)
        assert output.logits.shape == (*shape, 100) and output.loss == 0
        assert not any(gradient.any() for gradient in gradients(model, output.loss).values())


@torch.no_grad()
def test_a_hybrid_runs_without_its_first_block(device):
    model = tiny_model("kda", device, num_hidden_layers=3, attn={"layers": [1], "num_heads": 2})
    ids, first = tokens(device, 2, 6), model.model.layers[0]
    first.attn.o_proj.weight.zero_()
    first.mlp.down_proj.weight.zero_()
    expected = model(ids).logits
    model.model.layers = model.model.layers[1:]
    assert_agree(model(ids).logits, expected)


@torch.no_grad()
def test_cutting_blocks_leaves_a_shared_config_alone(device):
    model, ids = tiny_model("gdn-hybrid", device), tokens(device, 2, 6)
    attn, expected = copy.deepcopy(model.config.attn), model(ids).logits
    draft = type(model)(model.config)
    blocks = draft.model.layers
    for kept in (blocks[:1], blocks):
        draft.model.layers = kept
        assert model.config.attn == attn
        assert_agree(model(ids).logits, expected)


def test_the_meta_device_takes_positions_beside_a_mask():
    """Operations are counted there, with a tokenizer's whole batch."""
    model, ids = tiny_model("kda", "meta", impl="reference"), tokens("meta", 2, 6)
    inputs = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(6, device="meta")[None]}
    assert model(ids, **inputs).logits.shape == (2, 6, 100)


def test_bad_input_is_refused(device):
    model, ids = tiny_model("gdn-hybrid", device), tokens(device, 2, 10)
    cache = model(ids).past_key_values
    for message, inputs in {
        "exactly one": {"inputs_embeds": torch.ones(2, 10, 64, device=device)},
        "attention_mask must be": {"attention_mask": ids[:, :4]},
        "must cover the cached tokens": {"attention_mask": torch.ones_like(ids), "past_key_values": cache},
        "int32 or int64": {"cu_seqlens": torch.tensor([0.0, 10, 20], device=device)},
        "position_ids must be": {"position_ids": ids[:, :4]},
        "labels must be": {"labels": ids[:, :4]},
        "transformers Cache": {"past_key_values": [()]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kda", "gdn"])
def test_pure_model_never_waits_for_the_device(name, device):
    """But for an integer mask over several tokens, which may number documents."""
    model, ids = tiny_model(name, device), tokens(device, 2, 20)
    mask, cu_seqlens = (ids > 20).long(), torch.tensor([0, 7, 40], device=device, dtype=torch.int32)

    def run():
        model(ids.view(1, 40), labels=ids.view(1, 40), cu_seqlens=cu_seqlens).loss.backward()
        with torch.no_grad():
            cache = model(ids[:, :19], mask[:, :19].bool(), logits_to_keep=1).past_key_values
            return model(ids[:, 19:], mask, past_key_values=cache).logits

    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_agree(actual, expected)

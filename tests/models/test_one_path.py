"""However documents are marked, our models, patched ones and a bare layer give what each document gives alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AutoModelForSequenceClassification

import fla
from fla.layers import softmax
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import mixer_of, pair
from tests.models.test_documents import marked, numbers, visible

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MARKERS = ["position_ids", "seq_idx", "boolean", "additive", "4-D padding", "numbered", "offsets", "dict", "BlockMask"]
BOTH_KINDS = pytest.mark.parametrize("kind", ["kda-hybrid", "qwen3_5_text"])


@functools.cache
def build(kind):
    """The model, and the one that runs each document alone."""
    if kind in ("qwen3_5_text", "kimi_linear", "lara_mini"):
        return pair(kind, DEVICE)
    if kind == "eager":
        return pair("qwen3_5_text", DEVICE, attn_implementation="eager")
    return (tiny_model(kind, DEVICE),) * 2


def mark(document, marker):
    real, square = document >= 0, visible(document)
    if marker == "numbered":
        return {"attention_mask": document + 1}
    if marker == "offsets":  # Each document takes the padding that follows it.
        firsts = [int((document.flatten() == n).nonzero()[0]) for n in range(1, document.max() + 1)]
        return {"attention_mask": real, "cu_seqlens": torch.tensor([0, *firsts, document.numel()], device=DEVICE)}
    if marker == "dict":
        return {"attention_mask": {"full_attention": square, "sliding_attention": square, "linear_attention": None}}
    if marker == "BlockMask":
        batch, length = document.shape
        return {
            "attention_mask": create_block_mask(lambda b, h, q, k: square[b, 0, q, k], batch, 1, length, length, DEVICE)
        }
    return marked(document, marker)


@st.composite
def batches(draw):
    """Each token's document, or -1. Padding lies between documents, and the first row has two of those or more."""
    rows, count = [], 0
    for row in range(draw(st.integers(1, 3))):
        rows.append([])
        for length in draw(st.lists(st.integers(1, 12), min_size=1 if row else 2, max_size=4)):
            rows[-1] += [-1] * draw(st.sampled_from([0, 0, 1, 3])) + [count] * length
            count += 1
    width = max(map(len, rows))
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows], device=DEVICE)


def assert_as_if_alone(model, alone, document, marks, tolerance=1e-4):
    ids, real = tokens(DEVICE, *document.shape), document >= 0
    texts = [ids[document == n][None] for n in range(document.max() + 1)]
    logits = [alone(text, use_cache=False).logits[0] for text in texts]
    total = sum(F.cross_entropy(y[:-1].float(), x[0, 1:], reduction="sum") for x, y in zip(texts, logits, strict=True))
    output = model(ids, labels=ids, num_items_in_batch=7, **marks)
    assert output.logits.isfinite().all()
    assert_agree(output.logits[real], torch.cat(logits), tolerance)
    assert_agree(output.loss + 1, total / 7 + 1, tolerance)
    return output.loss, total / 7


@pytest.mark.parametrize("kind", ["gdn", "kda-hybrid", "qwen3_5_text", "kimi_linear", "eager"])
@settings(max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(batches(), st.sampled_from(MARKERS))
@torch.no_grad()
def test_any_documents_under_any_mark(kind, document, marker):
    assert_as_if_alone(*build(kind), document, mark(document, marker))


@pytest.mark.parametrize("marker", MARKERS)
@torch.no_grad()
def test_two_documents_in_both_kinds_and_in_bare_layers(marker):
    document = numbers(["0" * 12 + "1" * 12], DEVICE)
    for kind in ("gdn-hybrid", "qwen3_5_text"):
        assert_as_if_alone(*build(kind), document, mark(document, marker))
    x, ours, patched = (
        torch.randn(1, 24, 64, device=DEVICE),
        build("gdn")[0].model.layers[0].attn,
        build("qwen3_5_text")[0],
    )
    assert_agree(ours(x, **mark(document, marker))[0][:, 12:], ours(x[:, 12:])[0])
    assert_agree(mixer_of(patched)(x, **mark(document, marker))[:, 12:], mixer_of(patched)(x[:, 12:]))


@BOTH_KINDS
@pytest.mark.parametrize("marker", ["position_ids", "numbered", "offsets"])
def test_padding_inside_a_packed_document(kind, marker):
    (model, alone), document = build(kind), numbers(["0.00.111.1", "22..2223.3"], DEVICE)
    loss, expected = assert_as_if_alone(model, alone, document, mark(document, marker))
    assert_gradients_agree(gradients(model, loss), gradients(alone, expected))


@BOTH_KINDS
@torch.no_grad()
def test_offsets_may_end_early_and_span_rows(kind):
    for rows, offsets in [(["00011111...."], [0, 3, 8]), (["000111", "2233.."], [0, 3, 8, 10])]:
        assert_as_if_alone(*build(kind), numbers(rows, DEVICE), {"cu_seqlens": torch.tensor(offsets, device=DEVICE)})


@pytest.mark.parametrize("kind", ["gdn", "qwen3_5_text"])
def test_offsets_of_one_row_are_refused_for_two(kind):
    model = tiny_model(kind, "cpu") if kind == "gdn" else pair(kind)[0]
    with pytest.raises(ValueError, match="end within the last row"):
        model(tokens("cpu", 2, 6), cu_seqlens=torch.tensor([0, 2, 6]))


def test_generate_continues_the_last_numbered_document():
    model, ids = build("gdn-hybrid")[0], tokens(DEVICE, 1, 9)
    generated = model.generate(ids, attention_mask=numbers(["111122222"], DEVICE), max_new_tokens=4)
    assert torch.equal(generated[:, 4:], model.generate(ids[:, 4:], max_new_tokens=4))


def classifier(kind):
    config = build(kind)[1].config
    head = AutoModelForSequenceClassification.from_config(
        type(config).from_dict(config.to_dict() | {"pad_token_id": 1})
    )
    return (fla.patch(head) if kind == "qwen3_5_text" else head).to(DEVICE).eval()


@BOTH_KINDS
@torch.no_grad()
def test_a_classifier_scores_each_packed_text(kind):
    head, document, ids = classifier(kind), numbers(["000111112222."], DEVICE), tokens(DEVICE, 1, 13)
    expected, labels = torch.cat([head(ids[document == n][None]).logits for n in range(3)]), ids[0, :3] % 2
    for marker in ("position_ids", "offsets"):
        output = head(ids, labels=labels, **mark(document, marker))
        assert_agree(output.logits, expected)
        assert_agree(output.loss, F.cross_entropy(expected, labels))
    with pytest.raises(ValueError, match="each of 3 documents"):
        head(ids, labels=labels[:1], **mark(document, "numbered"))


@BOTH_KINDS
@torch.no_grad()
def test_a_classifier_finds_the_end_of_embedded_texts(kind):
    head, ids, real = classifier(kind), tokens(DEVICE, 2, 8), numbers(["000.....", "11111..."], DEVICE) >= 0
    expected = torch.cat([head(row[keep][None]).logits for row, keep in zip(ids, real, strict=True)])
    assert_agree(head(inputs_embeds=head.get_input_embeddings()(ids), attention_mask=real.long()).logits, expected)


@BOTH_KINDS
def test_no_mask_spans_a_packed_row(kind, monkeypatch):
    sizes, sdpa, document = [], F.scaled_dot_product_attention, numbers(["0" * 30 + "1" * 30], DEVICE)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *x, **y: sizes.append(x[1].shape[2]) or sdpa(*x, **y))
    build(kind)[0](tokens(DEVICE, 1, 60), **mark(document, "seq_idx"))
    assert sizes == [30, 30]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["kda-hybrid", "gdn-hybrid", "qwen3_5_text", "kimi_linear", "lara_mini"])
@pytest.mark.parametrize(
    "rows",
    [["0" * 150 + "1" + "2" * 149], ["..00" + "1" * 200 + "." * 96, "2" * 300], ["0" * 9 + "." * 291, "1" * 300]],
)
def test_flash_attention_agrees_with_sdpa_and_never_waits(kind, rows, monkeypatch):
    model, document, calls, flash = build(kind)[0], numbers(rows, DEVICE), [], softmax.flash
    ids, real = tokens(DEVICE, *document.shape), document >= 0
    marks = mark(document, "offsets") if document.max() > 1 else {"attention_mask": real}
    monkeypatch.setattr(softmax, "flash", lambda *args: calls.append(1) or flash(*args))

    def step():
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(ids, labels=ids.where(real, -100), use_cache=False, **marks)

    step()
    has_experts = kind in ("kimi_linear", "lara_mini")
    torch.cuda.set_sync_debug_mode("default" if has_experts or (len(rows) > 1 and document.max() > 1) else "error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert calls or (kind == "lara_mini" and document.max() == 1)
    monkeypatch.setattr(softmax, "has_flash", lambda *args: False)
    expected = step()
    assert_agree(actual.logits[real], expected.logits[real], 2e-2)
    got, wanted = (torch.cat([g.flatten() for g in gradients(model, x.loss).values()]) for x in (actual, expected))
    assert_agree(got, wanted, 5e-2)

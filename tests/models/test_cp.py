"""The layers and models on real ranks, against one process."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from fla import GatedDeltaNet, KimiDeltaAttention
from fla.models.utils import Cache
from fla.ops.cp import build_cp_context
from tests.layers.common import assert_agree, assert_gradients_agree, gradients, lengthen_memory
from tests.models.common import VARIANTS, tiny_model, tokens
from tests.models.patching.common import pair
from tests.ops.cases import BOUNDS, DEVICE, upstream
from tests.ranks import (
    BACKEND,
    DOCUMENTS,
    LENGTHY,
    ON_GPU,
    collectives,
    context_of,
    example,
    joined,
    on_ranks,
    share,
    with_ranks,
)

KINDS = {"kda": KimiDeltaAttention, "gdn": GatedDeltaNet}
every_kind = pytest.mark.parametrize("kind", KINDS)
hybrids = pytest.mark.parametrize("variant", ["kda-hybrid", "gdn-hybrid"])


def tiny_layer(kind, **options):
    torch.manual_seed(0)
    return lengthen_memory(KINDS[kind](16, head_dim=16, num_heads=1, num_v_heads=2, expand_v=1, **options)).to(DEVICE)


def assert_layer_matches(layer, group, documents, length=9):
    """Returns the bytes that a rank has sent."""
    context, offsets = context_of(group, documents, length, layer.conv_size)
    whole = torch.randn(1, length * group.size(), 16, generator=torch.Generator().manual_seed(1)).to(DEVICE)

    def results(x, dy, **keywords):
        y = layer(x := x.detach().requires_grad_(), **keywords)[0]
        return gradients(layer, (y * dy).sum()) | {"y": y, "dx": x.grad}

    with collectives() as sent:
        own = results(share(whole, group), share(upstream(whole, 0), group), cp_context=context, cu_seqlens=offsets)
    got = joined(group, own, ("y", "dx"))
    if group.rank() == 0:
        assert_gradients_agree(got, results(whole, upstream(whole, 0), cu_seqlens=offsets))
    with torch.no_grad():
        for _ in range(3 if ON_GPU else 1):  # Without a context, the third would replay the whole layer.
            assert_agree(layer(share(whole, group), cp_context=context)[0], own["y"])
    return sent


@pytest.mark.parametrize("impl", [pytest.param("fused", marks=LENGTHY), "reference"])
@every_kind
@with_ranks(4)
@on_ranks
def test_a_layer_matches_with_two_collectives_each_way(group, kind, impl):
    layer, tails, maps = tiny_layer(kind, impl=impl, conv_bias=True), 3 * 64 * 4, 2 * 16 * 32 * 4
    for documents in "starting one token before a seam", "empty ones":
        assert assert_layer_matches(layer, group, documents) == [tails, maps, maps, tails]


@every_kind
@with_ranks(2)
@on_ranks
def test_other_kinds_of_layer(group, kind):
    hooked = tiny_layer(kind)
    hooked.k_conv1d.register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))
    assert len(assert_layer_matches(hooked, group, "one across all ranks")) == 8
    assert len(assert_layer_matches(tiny_layer(kind, use_short_conv=False), group, "one across all ranks")) == 2
    assert_layer_matches(tiny_layer(kind, mode="fused_recurrent"), group, "one across all ranks")
    assert_layer_matches(tiny_layer(kind, conv_size=2), group, "one across all ranks", length=1)


def assert_model_matches(model, group, documents, length=9, called=None, shifted=False, tolerance=1e-3, **keywords):
    context, offsets = context_of(group, documents, length, getattr(model.config, "conv_size", 4))
    ids = tokens(DEVICE, 1, length * group.size())
    labels, name = ids.masked_fill(ids % 5 == 0, -100), "shift_labels" if shifted else "labels"

    def results(output):
        found = gradients(model, output.loss) | {"loss": output.loss}
        return found if output.logits is None else found | {"logits": output.logits}

    own = {"input_ids": share(ids, group), name: share(labels, group), "cp_context": context}
    got = joined(group, results((model if called is None else called)(**own, **keywords)), ["logits"])
    if group.rank() == 0:
        want = results(model(ids, **{name: labels}, cu_seqlens=offsets, **keywords))
        assert_agree(got["loss"], want["loss"], tolerance / 100, "loss")
        assert_gradients_agree(got, want, tolerance)


def model_cases():
    for size, variant in itertools.product((2, 4), VARIANTS):
        usual = (size, variant) in ((4, "kda-hybrid"), (2, "gdn-hybrid"))
        yield pytest.param(size, variant, marks=[] if usual else LENGTHY)


@pytest.mark.parametrize(("group", "variant"), list(model_cases()), indirect=["group"])
@on_ranks
def test_a_model_matches(group, variant):
    model = tiny_model(variant, DEVICE).train()
    for documents in DOCUMENTS:
        assert_model_matches(model, group, documents, length=12)


@pytest.mark.parametrize("variant", [pytest.param(name, marks=LENGTHY) for name in ("kda-hybrid", "gdn-hybrid")])
@with_ranks(2)
@on_ranks
def test_with_every_kernel(group, variant):
    model = tiny_model(variant, DEVICE, impl="fused", fuse_linear_cross_entropy=True).train()
    assert_model_matches(model, group, "ending one token after a seam")


@pytest.mark.gpu
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-3), (True, 2 * max(BOUNDS.values()))])
@hybrids
@on_ranks
def test_long_shares(group, variant, bfloat16, tolerance):
    """They are split, and softmax attention takes them in blocks. In bfloat16 both sides have an op's error."""
    model = tiny_model(variant, DEVICE, head_dim=64, initializer_range=0.02).train()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
        assert_model_matches(model, group, "ending one token after a seam", length=2500, tolerance=tolerance)


@pytest.mark.parametrize(("window", "implementation"), [(None, "sdpa"), (1, "sdpa"), (3, "eager"), (12, "sdpa")])
@with_ranks(4)
@on_ranks
def test_softmax_layers_in_blocks_and_windows(group, window, implementation, monkeypatch):
    monkeypatch.setattr("fla.layers.softmax.QUERIES_AT_ONCE", 2)
    attn = {"layers": [0], "num_heads": 4, "num_kv_heads": 2, "window_size": window}
    model = tiny_model("kda", DEVICE, num_hidden_layers=1, attn=attn).train()
    model.set_attn_implementation(implementation)
    if window == 1:  # A token then reads itself whatever its query and key are.
        model.model.layers[0].attn.q_proj.requires_grad_(False)
        model.model.layers[0].attn.k_proj.requires_grad_(False)
    assert_model_matches(model, group, "starting one token before a seam", length=5)


@with_ranks(1, 2)
@on_ranks
def test_every_form_of_the_loss(group):
    build = functools.partial(tiny_model, "gdn", DEVICE, num_hidden_layers=1)
    matches = functools.partial(assert_model_matches, group=group, documents="one across all ranks")
    matches(build().train(), num_items_in_batch=7)
    matches(build().train(), shifted=True)
    matches(build(fuse_linear_cross_entropy=True).train())
    matches(build())  # Outside training, where the default is to return a cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fla.models.causal_lm.L2WARP", 1.0)
        matches(build(use_l2warp=True).train())

    def loss_function(logits, shift_labels, num_items_in_batch, **_):
        count = (shift_labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return F.cross_entropy(logits[0], shift_labels[0], reduction="sum", label_smoothing=0.1) / count

    (model := build().train()).loss_function = loss_function
    matches(model)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=LENGTHY)])
@hybrids
@on_ranks
def test_gradient_checkpointing(group, variant, reentrant):
    model = tiny_model(variant, DEVICE).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_model_matches(model, group, "ending one token after a seam")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "variant", "checkpointed"), [(4, "kda-hybrid", False), (2, "gdn-hybrid", True)], indirect=["group"]
)
@on_ranks
def test_a_compiled_graph_serves_other_offsets(group, variant, checkpointed):
    torch.compiler.reset()
    model = tiny_model(variant, DEVICE).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    assert_model_matches(model, group, "one across all ranks", called=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_model_matches(model, group, "ending on a seam", called=compiled)
    assert_model_matches(model, group, "empty ones", called=compiled)


@with_ranks(2)
@on_ranks
def test_the_docs_example(group):
    model, ids, offsets = tiny_model("kda", DEVICE), tokens(DEVICE, 1, 16), torch.tensor([0, 5, 16], device=DEVICE)
    example("find_gradients")(model, ids, offsets, group)
    got = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_gradients_agree(got, gradients(model, model(ids, labels=ids, cu_seqlens=offsets).loss))


@with_ranks(2)
@on_ranks
def test_every_rank_refuses_bad_input_before_any_collective(group):
    context, offsets = context_of(group, "ending on a seam", 8, conv_size=4)
    model, ids = tiny_model("gdn-hybrid", DEVICE), tokens(DEVICE, 1, 8)
    x, (delta, softmax) = model.model.embeddings(ids), (block.attn for block in model.model.layers)
    refused = [
        ("past_key_values cannot be used", model, ids, {"past_key_values": Cache()}),
        ("past_key_values cannot be used", delta, x, {"past_key_values": Cache()}),
        ("past_key_values cannot be used", softmax, x, {"past_key_values": Cache()}),
        ("use_cache cannot be used", model, ids, {"use_cache": True}),
        ("output_attentions cannot be used", model, ids, {"output_attentions": True}),
        ("batch of 1 with 8 tokens", model, ids.repeat(1, 2), {}),
        ("batch of 1 with 8 tokens", delta, x.repeat(2, 1, 1), {}),
        ("labels must be", model, ids, {"labels": ids.repeat(1, 2)}),
        (r"shift_labels must be this rank's \(1, 8\)", model, ids, {"shift_labels": ids.repeat(1, 2)}),
        (
            "built with conv1d_kernel_size",
            tiny_model("kda-hybrid", DEVICE),
            ids,
            {"cp_context": build_cp_context(offsets, group)},
        ),
        ("come from build_cp_context", model, ids, {"cp_context": group}),
    ]
    with collectives() as sent:
        for message, module, given, keywords in refused:
            with pytest.raises(ValueError, match=message):
                module(given, **{"cp_context": context} | keywords)
    assert sent == []


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(x, marks=LENGTHY) for x in ("kimi_linear", "olmo_hybrid"))]
)
@on_ranks
def test_a_patched_model_matches(group, family):
    model = pair(family, DEVICE)[0].train()
    for documents in DOCUMENTS:
        assert_model_matches(model, group, documents, length=12)

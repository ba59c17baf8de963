"""The chunked ops on real ranks, against the float64 recurrence on all the tokens."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fla.ops import library
from fla.ops.backend import load_kernels
from fla.ops.cp import build_cp_context
from fla.ops.cp.comm import conv_cp_send_recv_bwd, conv_cp_send_recv_fwd
from fla.ops.utils import chunk_local_cumsum
from fla.runtime.recorder import Recording
from tests import replay_stand_in
from tests.ops import oracle
from tests.ops.cases import (
    DELTA_RULES,
    DEVICE,
    RULES,
    SHARES,
    TOKENS,
    assert_close,
    assert_same_bits,
    draw,
    floats,
    op,
    results,
    upstream,
    widen,
)
from tests.ops.conftest import checked, choose_kernels
from tests.ranks import (
    BACKEND,
    DOCUMENTS,
    LENGTHY,
    collectives,
    context_of,
    example,
    joined,
    on_ranks,
    share,
    with_ranks,
)

BY_TOKEN = ("o", *(f"d{name}" for name in TOKENS))
SMALL = {"H": 1, "K": 24, "V": 20, "dtype": torch.float32}
every_rule = pytest.mark.parametrize("rule", RULES)
every_op = pytest.mark.parametrize("rule", [*RULES, "delta", "product"])


def chunked(rule, form="chunk", **options):
    return op(rule, form, output_final_state=False, **options)


def lasting(rule, offsets, **shape):
    """Inputs whose decay is so slow that the first rank's state shows on the last."""
    x = draw(rule, T=int(offsets[-1]), offsets=offsets.tolist(), state=False, **shape)
    return x | ({"A_log": x["A_log"] - 4} if "A_log" in x else {"g": x["g"] / 20} if "g" in x else {})


def in_order(x):
    return {name: x[name] for name in TOKENS if name in x}


def own_results(function, x, context):
    """As `results`, for this rank's share. The offsets of all the tokens stay among the arguments."""
    group = context.group
    given = {name: share(y, group) if name in TOKENS else y for name, y in x.items()}
    leaves = {name: y.detach().requires_grad_() for name, y in floats(given).items()}
    o, state = function(**given | leaves, cp_context=context)
    assert state is None
    do = upstream(x["v"][:, : x["q"].shape[1]], 0)  # A product's v has several rows a token.
    grads = torch.autograd.grad(o, list(leaves.values()), share(do, group))
    return {"o": o} | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def assert_ranks_match(function, x, context, whole=oracle.recurrence):
    got = joined(context.group, own_results(function, x, context), BY_TOKEN)
    if context.rank == 0:
        assert_close(got, results(lambda **x: (whole(**x)[0], None), widen(x)), SHARES[x["q"].dtype])


@every_op
@on_ranks
def test_the_reference_matches(group, rule):
    for seed, documents in enumerate(DOCUMENTS):
        context, offsets = context_of(group, documents, 20)
        shape = SMALL | {"dtype": torch.float64, "HV": 1 if rule not in DELTA_RULES else 2}
        x = lasting(rule, offsets, **shape, seed=seed, raw=seed % 2, state_v_first=seed % 3 == 0)
        assert_ranks_match(chunked(rule, impl="reference", chunk_size=16), x, context)


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=LENGTHY) for rule in ("delta", "product")])
@with_ranks(2)
@on_ranks
def test_the_kernels_of_the_rules_that_run_as_gdn(group, rule):
    context, offsets = context_of(group, "ending one token after a seam", 20)
    x = draw(rule, T=int(offsets[-1]), offsets=offsets.tolist(), state=False, **SMALL)
    assert_ranks_match(chunked(rule, impl="fused", chunk_size=16), x, context)


@pytest.mark.parametrize("split_size", [0, 16])
@pytest.mark.parametrize("rule", [pytest.param(rule, marks=LENGTHY) for rule in ("kda", "gdn", "channel_gla")])
@with_ranks(2)
@on_ranks
def test_without_recomputing(group, rule, split_size):
    context, offsets = context_of(group, "ending one token after a seam", 20)
    function = chunked(rule, impl="fused", chunk_size=16, split_size=split_size, disable_recompute=True)
    assert_ranks_match(function, lasting(rule, offsets, **SMALL), context)


def kernel_cases():
    usual = {(2, "kda", "starting one token before a seam", 16), (2, "gla", "empty ones", 0)}
    for case in itertools.product((2, 4), RULES, DOCUMENTS, (0, 16)):
        yield pytest.param(*case, marks=[] if case in usual else LENGTHY)


@pytest.mark.parametrize(("group", "rule", "documents", "split_size"), list(kernel_cases()), indirect=["group"])
@on_ranks
def test_the_kernels_match(group, rule, documents, split_size):
    context, offsets = context_of(group, documents, 20)
    function = chunked(rule, impl="fused", chunk_size=16, split_size=split_size)
    assert_ranks_match(function, lasting(rule, offsets, **SMALL), context)


@pytest.mark.parametrize("split_size", [pytest.param(size, marks=LENGTHY) for size in (0, 64)])
@every_rule
@with_ranks(4)
@on_ranks
def test_gluon_with_fused_activations_and_grouped_heads(group, rule, split_size, monkeypatch):
    choose_kernels("gluon", monkeypatch)
    context, offsets = context_of(group, "ending one token after a seam", 70)
    x = lasting(rule, offsets, H=1, HV=1 if rule not in DELTA_RULES else 2, raw=True)
    assert_ranks_match(chunked(rule, "fused_chunk", impl="fused", split_size=split_size), x, context)


@pytest.mark.parametrize("split_size", [pytest.param(size, marks=LENGTHY) for size in (0, 64)])
@pytest.mark.parametrize("rule", ["kda", "gdn"])
@with_ranks(2)
@on_ranks
def test_the_fused_backward(group, rule, split_size, monkeypatch):
    choose_kernels("fused", monkeypatch)
    context, offsets = context_of(group, "ending one token after a seam", 140)
    x = lasting(rule, offsets, H=1, HV=2, K=128, V=128, raw=True)
    assert_ranks_match(chunked(rule, impl="fused", split_size=split_size), x, context)


@pytest.mark.gpu
@pytest.mark.parametrize("documents", ["one across all ranks", "empty ones"])
@every_rule
@on_ranks
def test_real_sizes_thrice(group, rule, documents):
    """The card picks the split. The second call is recorded, and the third replayed."""
    context, offsets = context_of(group, documents, 4100)
    x, function = lasting(rule, offsets, H=4, K=128, V=128, raw=True), chunked(rule, impl="fused")
    first = own_results(function, x, context)
    assert_ranks_match(function, x, context, whole=chunked(rule, impl="reference"))
    assert_same_bits(own_results(function, x, context), first)


@pytest.mark.parametrize("split_size", [pytest.param(size, marks=LENGTHY) for size in (0, 16)])
@every_rule
@with_ranks(2)
@on_ranks
def test_a_replay_follows_new_offsets_and_records_no_collective(group, rule, split_size, monkeypatch):
    replay_stand_in.install(monkeypatch)
    replayed, run = [], Recording.run
    monkeypatch.setattr("fla.runtime.replay.setting_of", lambda name: "1")
    monkeypatch.setattr(Recording, "run", lambda *args: replayed.append(args[0]) or run(*args))
    function = chunked(rule, impl="fused", chunk_size=16, split_size=split_size)
    for seed, offsets in enumerate([[0, 3, 20, 29, 40], [0, 9, 30, 40], [0, 17, 21, 40]]):
        offsets = torch.tensor(offsets, device=DEVICE)
        replayed.clear()
        assert_ranks_match(function, lasting(rule, offsets, **SMALL, seed=seed), build_cp_context(offsets, group))
    assert len(replayed) == 4


@pytest.mark.parametrize("impl", [pytest.param("fused", marks=LENGTHY), "reference"])
@pytest.mark.parametrize("reentrant", [False, True])
@every_op
@on_ranks
def test_checkpointing_keeps_the_bits(group, rule, impl, reentrant):
    context, offsets = context_of(group, "ending one token after a seam", 20)
    x, function = lasting(rule, offsets, **SMALL), chunked(rule, impl=impl, chunk_size=16)
    leaves = {name: share(y, group).detach().requires_grad_() for name, y in in_order(x).items()}
    rows = {"num_householder": x["num_householder"]} if rule == "product" else {}
    o = checkpoint(lambda *ys: function(*ys, **rows, cp_context=context)[0], *leaves.values(), use_reentrant=reentrant)
    o.backward(share(upstream(x["v"][:, : x["q"].shape[1]], 0), group))
    got = {"o": o} | {f"d{name}": y.grad for name, y in leaves.items()}
    assert_same_bits(got, own_results(function, x, context))


@pytest.mark.slow
@every_op
@on_ranks
def test_compiled_graphs_serve_other_offsets(group, rule, impl):
    """In both layouts each rank has one document, but other ranks share it."""
    torch.compiler.reset()
    function = chunked(rule, impl=impl, chunk_size=16)
    function = torch.compile(function, fullgraph=True, backend=BACKEND)
    for documents, stance in ("one across all ranks", "default"), ("ending on a seam", "fail_on_recompile"):
        context, offsets = context_of(group, documents, 20)
        x = lasting(rule, offsets, **SMALL, raw=True)
        with torch.compiler.set_stance(stance):
            assert_ranks_match(lambda cu_seqlens, **x: function(**x), x, context)


@pytest.mark.slow
@pytest.mark.parametrize("split_size", [0, 16])
@with_ranks(2)
@on_ranks
def test_opcheck(group, impl, split_size):
    context, _ = context_of(group, "empty ones", 20)
    given = draw("kda", T=20, offsets=context.cu_seqlens.tolist(), state=False, **SMALL)
    x, rule, options = checked("kda", given | {name: y.requires_grad_() for name, y in floats(given).items()}, impl)
    options = options._replace(output_final_state=False, chunk_size=16, split_size=split_size)
    args = *x._replace(partners=context.partners), *rule, *options._replace(group_name=context.group_name)
    assert set(torch.library.opcheck(library.chunk, args).values()) == {"SUCCESS"}


@every_rule
@with_ranks(2)
@on_ranks
def test_one_collective_each_way_whatever_the_length(group, rule):
    for documents, length in ("one across all ranks", 3), ("empty ones", 70):
        context, offsets = context_of(group, documents, length)
        with collectives() as sent:
            own_results(chunked(rule), lasting(rule, offsets, H=2, K=32, V=16), context)
        assert sent == [4 * 2 * (32 * 16 + (1 if rule == "gla" else 32 * 32))] * 2


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=LENGTHY) for rule in RULES])
@with_ranks(2)
@on_ranks
def test_a_rank_prepares_and_scans_as_one_process_does(group, rule, monkeypatch):
    stages, launched = load_kernels().stages, []
    launch = stages.launch
    monkeypatch.setattr("fla.runtime.replay.setting_of", lambda name: "0")
    monkeypatch.setattr(stages, "launch", lambda *args, **kw: launched.append(args[:2]) or launch(*args, **kw))
    context, offsets = context_of(group, "one across all ranks", 40)
    x, function = lasting(rule, offsets, **SMALL), chunked(rule, impl="fused", chunk_size=16, split_size=16)
    own_results(function, x, context)
    shared, launched[:] = list(launched), []
    results(function, {name: share(y, group) for name, y in floats(x).items()} | {"cu_seqlens": context.cu_seqlens})
    chain = load_kernels().chain.chain
    assert [y for y in shared if y[0] is not chain] == [y for y in launched if y[0] is not chain]
    assert len(shared) == len(launched) + 4


@pytest.mark.parametrize("impl", [pytest.param("fused", marks=LENGTHY), "reference"])
@pytest.mark.parametrize("split_size", [0, 16])
@with_ranks(4)
@on_ranks
def test_nan_stays_in_its_document(group, impl, split_size):
    offsets = torch.tensor([0, 25, 45, 80], device=DEVICE)
    context, x = build_cp_context(offsets, group), lasting("gdn", offsets, **SMALL)
    function = chunked("gdn", impl=impl, chunk_size=16, split_size=split_size)
    want = joined(group, own_results(function, x, context), BY_TOKEN)
    x["k"][:, :25] = x["k"][:, 45:] = torch.nan
    got = joined(group, own_results(function, x, context), BY_TOKEN)
    assert_same_bits(*({name: y[:, 25:45] for name, y in found.items()} for found in (got, want)))


@pytest.mark.gpu
@every_rule
@with_ranks(2)
@on_ranks
def test_nothing_waits_for_the_device(group, rule):
    context, offsets = context_of(group, "empty ones", 4100)
    leaves = [share(y, group).detach().requires_grad_() for y in in_order(lasting(rule, offsets)).values()]
    copy = offsets.cpu()
    try:
        for mode in "default", "error", "error":
            torch.cuda.set_sync_debug_mode(mode)
            context = build_cp_context(offsets, group, cu_seqlens_cpu=copy)
            chunked(rule)(*leaves, cp_context=context)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(y.grad.isfinite().all() for y in leaves)


@with_ranks(2)
@on_ranks
def test_the_docs_example(group):
    x = lasting("kda", torch.tensor([0, 100, 512]), **SMALL)
    want = chunked("kda", use_qk_l2norm_in_kernel=True)(**x)[0]
    assert_close({"o": example("attend")(**in_order(x), group=group)}, {"o": share(want, group)}, SHARES[torch.float32])


@with_ranks(1)
@on_ranks
def test_a_group_of_one_is_the_plain_op(group):
    for rule, form in itertools.product(RULES, ["chunk", "fused_chunk"]):
        context, offsets = context_of(group, "one across all ranks", 30)
        x, function = lasting(rule, offsets, **SMALL), chunked(rule, form)
        with collectives() as sent:
            assert_same_bits(own_results(function, x, context), results(function, x))
            alone = build_cp_context(offsets, None)
            assert torch.equal(function(**x, cp_context=alone)[0], function(**x)[0])
        assert sent == [] and context.is_cp_enabled and not alone.is_cp_enabled


@on_ranks
def test_the_contexts_fields(group):
    """Against each token's document, for every set of up to three boundaries among 12 tokens."""
    L, rank = 12 // group.size(), group.rank()
    for inner in itertools.combinations_with_replacement(range(13), 3):
        offsets = torch.tensor([0, *inner, 12])
        context = build_cp_context(offsets, group, 4, offsets)
        rows = torch.arange(4).repeat_interleave(offsets.diff()).view(-1, L).tolist()
        own = rows[rank]
        starts = [t for t in range(L) if t == 0 or own[t] != own[t - 1]]
        assert context.cu_seqlens.tolist() == context.cu_seqlens_cpu.tolist() == [*starts, L]
        assert context.cu_seqlens.dtype == torch.int32 and context.num_seqs == len(starts)
        before, after = [own[0] in row for row in rows[:rank]], [own[-1] in row for row in rows[rank + 1 :]]
        assert (context.pre_num_ranks, context.post_num_ranks) == (sum(before), sum(after))
        assert (context.is_first_rank, context.is_last_rank) == (not any(before), not any(after))
        assert context.partners.tolist() == [*before, False, *after]
        assert context.pre_num_conv_tokens == context.start_position == sum(row.count(own[0]) for row in rows[:rank])
        assert context.group is group and context.conv1d_kernel_size == 4


@on_ranks
def test_tensors_pass_to_the_neighbours(group):
    rank, mine = group.rank(), torch.full((2, 3), group.rank() + 1.0, device=DEVICE).T
    assert conv_cp_send_recv_fwd(mine, group).tolist() == [[rank] * 2] * 3
    assert conv_cp_send_recv_bwd(mine, group).tolist() == [[(rank + 2) % (group.size() + 1)] * 2] * 3


@on_ranks
def test_every_rank_refuses_bad_input_before_any_collective(group):
    context, offsets = context_of(group, "ending on a seam", 8)
    T, x = 8 * group.size(), draw("kda", T=8, state=False, **SMALL)
    build, kda = functools.partial(build_cp_context, group=group), chunked("kda", cp_context=context)
    elsewhere = build(offsets.to("meta"), cu_seqlens_cpu=offsets.cpu())
    refused = {
        f"positive multiple of the group's {group.size()} ranks, got {T + 1}": lambda: build(torch.tensor([0, T + 1])),
        "positive multiple .* got 0": lambda: build(torch.tensor([0, 0])),
        "must start at 0": lambda: build(offsets[1:]),
        "must never decrease": lambda: build(torch.tensor([0, 9, 3, T])),
        "got none": lambda: build(offsets[:0]),
        "cu_seqlens must be a tensor": lambda: build([0, T]),
        "cu_seqlens must have one of the dtypes": lambda: build(offsets.float()),
        "cu_seqlens_cpu must have shape": lambda: build(offsets, cu_seqlens_cpu=torch.tensor([0, T])),
        "width 10 needs at least 9 tokens on each rank": lambda: build(offsets, conv1d_kernel_size=10),
        "conv1d_kernel_size must be a positive": lambda: build(offsets, conv1d_kernel_size=0),
        "layout must be one of": lambda: build(offsets, layout="zigzag"),
        "that this process belongs to": lambda: build(offsets, group=dist.GroupMember.NON_GROUP_MEMBER),
        "initial_state cannot be used": lambda: kda(**x, initial_state=torch.zeros(1, 1, 24, 20, device=DEVICE)),
        "output_final_state cannot be used": lambda: kda(**x, output_final_state=True),
        "return_intermediate_states cannot be used": lambda: kda(**x, return_intermediate_states=True),
        r"batch of 1 with 8 tokens, got shape \[1, 9": lambda: kda(**draw("kda", T=9, state=False)),
        r"batch of 1 with 8 tokens, got shape \[2, 8": lambda: kda(**draw("kda", B=2, T=8, state=False)),
        "on the tokens' device": lambda: kda(**x, cp_context=elsewhere),
        "g must have shape": lambda: kda(**x | {"g": x["beta"]}),
        "only the chunked ops": lambda: chunked("kda", "fused_recurrent")(**x, cp_context=context),
        "must be None here": lambda: chunk_local_cumsum(x["g"], 16, cp_context=context),
    }
    with collectives() as sent:
        for message, call in refused.items():
            with pytest.raises(ValueError, match=message):
                call()
    assert sent == []

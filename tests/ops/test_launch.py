"""Launch configurations: that they compute the right thing, and do not multiply."""

import itertools
import sys
import textwrap

import pytest
import torch

from fla.runtime import card as cards
from tests.ops.cases import RULES, SHARES, assert_close, assert_same_bits, draw, expected, op, results
from tests.ops.conftest import choose_kernels, python

configs = pytest.importorskip("fla.ops.kernels.configs")
every_rule = pytest.mark.parametrize("rule", RULES)
DTYPES = ("bfloat16", "float16", "float32", "tf32")


def configurations():
    """Every tile of keys with every configuration of the scans, in each chunk size and each width of dtype."""
    shapes = [(64, 128), (128, 64), (256, 192)]
    for dtype, (K, V) in itertools.product(DTYPES, shapes):
        yield dtype, 64, K, V, "few sequences"
    for index, (chunk_size, (K, V)) in enumerate(itertools.product((16, 32), shapes)):
        yield from ((dtype, chunk_size, K, V, "few sequences") for dtype in DTYPES[index % 2 :: 2])
    for dtype, K in [("bfloat16", 64), ("bfloat16", 128), ("bfloat16", 256), ("float16", 128)]:
        yield dtype, 64, K, 192, "many sequences"
    for dtype, K, card in [("bfloat16", 128, "sm_80"), ("float16", 256, "sm_80"), ("float16", 128, "sm_120")]:
        yield dtype, 64, K, 64, card


PRETENCES = {
    "few sequences": {"multiprocessors": 10**6},
    "many sequences": {"multiprocessors": 1},
    "sm_80": {"capability": 80, "shared_memory": 163 * 1024},
    "sm_120": {"capability": 120, "shared_memory": 99 * 1024},
}


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize(("dtype", "chunk_size", "K", "V", "pretence"), list(configurations()))
def test_every_configuration_matches(rule, dtype, chunk_size, K, V, pretence, monkeypatch, request):
    """Those of the plain kernels. test_gluon.py has the others'."""
    choose_kernels("triton", monkeypatch)
    real = cards.card_of(torch.device("cuda"))
    card = real._replace(**PRETENCES[pretence])
    refused = K > 128 and "32" in dtype and card.shared_memory < configs.LARGE_SHARED_MEMORY
    if refused or card.shared_memory > real.shared_memory:
        pytest.skip("this card has too little shared memory")
    monkeypatch.setattr(cards, "card_of", lambda device: card)
    if dtype == "tf32":
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("high")
    x = draw(
        rule, T=200, K=K, V=V, dtype=torch.float32 if dtype == "tf32" else getattr(torch, dtype), offsets=[0, 170, 200]
    )
    x["g"][:, :64] *= 40
    x["g"][:, 64:] /= 30
    got = results(op(rule, chunk_size=chunk_size, split_size=64), x)
    assert_close(got, expected(x), 1 if dtype == "tf32" else SHARES[x["q"].dtype])


def compiled_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("fla.ops.kernels.")]
    functions = {id(f): f for module in modules for f in vars(module).values() if hasattr(f, "device_caches")}
    return sum(len(cache[0]) for f in functions.values() for cache in f.device_caches.values())


@pytest.mark.gpu
@every_rule
def test_new_lengths_compile_nothing(rule):
    def run(T, count):
        offsets = [T * n // count for n in range(count + 1)]
        for x in (draw(rule, T=T, offsets=offsets), draw(rule, B=1 + count % 3, T=T)):
            results(op(rule), x)
            op(rule, "fused_recurrent")(**x)

    run(130, 2), run(130, 3), run(4100, 2)  # Unsplit and split, with batch strides of both alignments
    run(4100, 17)  # In relay
    before = compiled_kernels()
    for index in range(20):
        run(100 + 258 * index, 1 + index * 7 % 17)
    assert before == compiled_kernels() > 0


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("split_size", [0, 64])
def test_repeats_give_the_same_bits(rule, split_size):
    x, function = draw(rule, offsets=[0, 37, 130]), op(rule, split_size=split_size)
    first = results(function, x)
    for _ in range(200):
        assert_same_bits(results(function, x), first)


@pytest.mark.gpu
@every_rule
def test_fresh_processes_give_the_same_bits(rule, tmp_path):
    script = f"""
        import sys, torch
        from tests.ops.cases import draw, op, results
        torch.save(results(op("{rule}"), draw("{rule}", raw=True)), sys.argv[1])
    """
    for name in "ab":
        done = python("-c", textwrap.dedent(script), tmp_path / f"{name}.pt", TRITON_CACHE_DIR=str(tmp_path / name))
        assert done.returncode == 0, done.stderr
    assert_same_bits(*(torch.load(tmp_path / f"{name}.pt") for name in "ab"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("chunk", "cu_seqlens=torch.tensor([0, 90, 40])", "cu_seqlens must never decrease"),
        ("fused_recurrent", "cu_seqlens=torch.tensor([0, 40, 131])", "cu_seqlens must end at T or before"),
        ("fused_recurrent", "state_indices=torch.tensor([0, 2])", "state_indices must be below"),
    ],
)
def test_the_device_refuses_bad_indices(form, change, message):
    """A failed assertion spoils the process, so it gets its own."""
    script = f"""
        import torch
        from tests.ops.cases import draw, op
        op("gdn", "{form}")(**draw("gdn", offsets=[0, 37, 130]) | dict({change}.int().cuda()))
        torch.cuda.synchronize()
    """
    done = python("-c", textwrap.dedent(script))
    assert done.returncode != 0 and message in done.stdout + done.stderr

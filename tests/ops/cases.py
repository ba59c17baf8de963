"""Draw inputs, run an op forwards and backwards on them, and hold every result against the float64 recurrence."""

import functools

import torch

from fla import ops
from tests.ops import oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RULES, IMPLS = ("kda", "gdn", "gla", "channel_gla", "gdn2"), ("fused", "reference")
DELTA_RULES, BY_CHANNEL = ("kda", "gdn", "gdn2"), ("kda", "channel_gla", "gdn2")
NAMES = {"kda": "kda", "gdn": "gated_delta_rule", "gla": "simple_gla", "channel_gla": "gla", "gdn2": "gdn2"}
NAMES |= {"delta": "delta_rule", "product": "gated_delta_product"}  # These two run as "gdn" does.
TOKENS = ("q", "k", "v", "g", "beta", "b", "w")
LAYOUTS = {
    "slices": lambda y: torch.cat([y, y, y], -1)[..., y.shape[-1] : 2 * y.shape[-1]],
    "tokens last": lambda y: y.movedim(1, -1).contiguous().movedim(-1, 1),
    "heads first": lambda y: y.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens first": lambda y: y.transpose(0, 1).contiguous().transpose(0, 1),
    "unaligned": lambda y: torch.cat([y.new_zeros(1), y.flatten()])[1:].view(y.shape),
}

# Relative L2 errors that bfloat16 may reach. Other dtypes get a share of them, by their extra bits.
BOUNDS = {"o": 0.005, "state": 0.005}
BOUNDS |= dict.fromkeys(("dq", "dk", "dv", "dinitial_state"), 0.008)
BOUNDS |= dict.fromkeys(("dg", "dbeta", "db", "dw", "dA_log", "ddt_bias"), 0.02)
SHARES = {torch.bfloat16: 1, torch.float16: 0.4, torch.float32: 0.01, torch.float64: 1e-7}


def fused_recurrent_gla(g, **x):
    return ops.fused_recurrent_gla(gk=g, **x)


def op(rule, form="chunk", **options):
    """A rule with no `fused_chunk` form gets what that would be."""
    name, options = f"{form}_{NAMES[rule]}", {"output_final_state": True} | options
    if form == "fused_chunk" and not hasattr(ops, name):
        return op(rule, **{"split_size": 0} | options)
    return functools.partial(fused_recurrent_gla if name == "fused_recurrent_gla" else getattr(ops, name), **options)


def draw(
    rule,
    B=1,
    T=130,
    H=2,
    HV=None,
    K=64,
    V=64,
    dtype=torch.bfloat16,
    gates="mild",
    offsets=None,
    state=True,
    raw=False,
    seed=0,
    **options,
):
    """An op's keyword arguments. With `raw`, the op itself applies l2norm, the gate and beta's sigmoid."""
    if rule in ("delta", "product"):
        return draw_as_gdn(rule, T, raw, options, B, H, HV, K, V, dtype, gates, offsets, state, seed)
    generator, HV = torch.Generator().manual_seed(seed), HV or H
    normal, uniform = (functools.partial(f, generator=generator) for f in (torch.randn, torch.rand))
    wide = torch.promote_types(dtype, torch.float32)
    channels = (HV, K) if rule in BY_CHANNEL else (HV,)
    q, k, v, beta = normal(B, T, H, K), normal(B, T, H, K), normal(B, T, HV, V), normal(B, T, HV)
    if raw and rule in DELTA_RULES:
        dt = (uniform(channels).flatten() * 4.6 - 6.9).exp()
        bias = dt.expm1().log() + {"mild": 0, "strong": 5, "zero": -200}[gates]
        x = {"g": normal(B, T, *channels).to(dtype), "A_log": (1 + 15 * uniform(HV)).log().to(wide)}
        x |= {"dt_bias": bias.to(wide), "use_qk_l2norm_in_kernel": True}
        x |= {"use_gate_in_kernel": True} | ({} if rule == "gdn2" else {"use_beta_sigmoid_in_kernel": True})
    else:
        q, k, beta = q / q.norm(dim=-1, keepdim=True), k / k.norm(dim=-1, keepdim=True), beta.sigmoid()
        strength = {"mild": uniform(channels) ** 4, "strong": 2 + 38 * uniform(channels), "zero": 0}[gates]
        x = {"g": (-uniform(B, T, *channels) * strength).to(wide)}
    x |= {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    if rule == "gdn2":
        x |= {"b": normal(B, T, HV, K).sigmoid().to(dtype), "w": normal(B, T, HV, V).sigmoid().to(dtype)}
    elif rule in DELTA_RULES:
        x["beta"] = beta.to(dtype)
    if offsets is not None:
        x["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    if state:
        shape = (V, K) if options.get("state_v_first") else (K, V)
        x["initial_state"] = normal(B if offsets is None else len(offsets) - 1, HV, *shape).to(wide)
    return {name: y.to(DEVICE) if torch.is_tensor(y) else y for name, y in x.items()} | options


def draw_as_gdn(rule, T, raw, options, B, H, HV, K, V, dtype, gates, offsets, state, seed):
    """A product has three rows a token unless `options` say otherwise."""
    options = ({"num_householder": 3} if rule == "product" else {}) | options | {"use_qk_l2norm_in_kernel": bool(raw)}
    x = draw(
        "gdn",
        B,
        T * options.get("num_householder", 1),
        H,
        HV,
        K,
        V,
        dtype,
        gates,
        offsets,
        state,
        False,
        seed,
        **options,
    )
    x |= {name: x[name][:, :T].contiguous() for name in "qg"} | {"k": x["k"] * (3 if raw else 1)}
    return {name: y for name, y in x.items() if name != "g" or rule == "product"}


def floats(x):
    return {name: y for name, y in x.items() if torch.is_tensor(y) and y.is_floating_point()}


def upstream(result, seed):
    """A gradient for a result that is the same in every dtype."""
    return torch.randn(result.shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(result)


def results(function, x):
    """The output, the final state, and the gradient of each floating-point input from both."""
    leaves = {name: y.detach().requires_grad_() for name, y in floats(x).items()}
    outputs = function(**x | leaves)
    used = [(y, upstream(y, seed)) for seed, y in enumerate(outputs) if y is not None and y.requires_grad]
    grads = torch.autograd.grad(
        [y for y, _ in used], list(leaves.values()), [dy for _, dy in used], materialize_grads=True
    )
    found = dict(zip(("o", "state"), outputs, strict=True)) | {
        f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)
    }
    return {name: y.detach() for name, y in found.items() if y is not None}


def widen(x):
    return x | {name: y.double() for name, y in floats(x).items()}


def expected(x):
    return results(oracle.recurrence, widen(x))


def error(got, want):
    """Relative L2 error. What underflows float32 counts as zero, and NaN never passes."""
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)).item()


def assert_close(got, want, share=1, bounds=BOUNDS):
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in want}
    wrong = [name for name in errors if not errors[name] <= bounds[name] * share]
    assert not wrong, f"{wrong} out of bounds: " + " ".join(f"{name}={e:.1e}" for name, e in errors.items())


def assert_matches(function, x):
    got = results(function, x)
    assert_close(got, expected(x), SHARES[x["q"].dtype])
    return got


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    differing = [name for name in want if not torch.equal(got[name], want[name])]
    assert not differing, ", ".join(f"{name} differs by {error(got[name], want[name]):.1e}" for name in differing)

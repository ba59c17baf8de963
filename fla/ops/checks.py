"""Turn the public ops' arguments into the values of inputs.py and rules.py, or refuse them by name."""

import math
import numbers
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.ops.availability import MAX_KEY_SIZE, MAX_VALUE_SIZE, takes_heads, warn
from fla.ops.inputs import MIN_LOWER_BOUND, Impl, Options, Tensors
from fla.ops.rules import Rule
from fla.runtime.tracing import is_eager
from fla.utils import check_keywords

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
# Options of the chunked ops that callers also hand to the others. They change at most speed and rounding.
HINTS = ("chunk_size", "disable_recompute", "max_num_seqs", "safe_gate", "split_size", "use_graph")
BESIDE_OFFSETS = ("chunk_indices", "cu_seq_lens_k", "cu_seqlens_cpu")  # With cu_seqlens, these only repeat it.
Shape = Sequence[int | str]  # A string names an axis of any size.


class Common(NamedTuple):
    """The options that every op takes."""

    scale: float | None = None
    output_final_state: bool = False
    impl: Impl | str | None = Impl.REFERENCE
    state_v_first: bool = False
    transpose_state_layout: bool | None = None
    head_first: bool = False
    kwargs: dict[str, Any] | None = None  # None in a layer's call


def check_leftovers(head_first: bool, kwargs: dict[str, Any] | None, cu_seqlens: Tensor | None) -> None:
    if head_first:
        raise ValueError("head_first=True is not supported: pass tensors as [B, T, H, ...]")
    if kwargs:
        if kwargs.get("cp_context") is not None:
            raise ValueError("cp_context must be None here: only the chunked ops pass a state between ranks")
        check_keywords(kwargs, HINTS if cu_seqlens is None else HINTS + BESIDE_OFFSETS)


def check_tensor(
    name: str,
    x: object,
    shape: Shape | None = None,
    device: torch.device | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} must have one of the dtypes {dtypes}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device}, got {x.device}")
    if shape is not None and not has_shape(x, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(x.shape)}")
    return x


def has_shape(x: Tensor, shape: Shape) -> bool:
    sizes = x.shape
    if len(sizes) != len(shape):
        return False
    for axis, want in enumerate(shape):  # noqa: SIM110  `all` takes twice as long.
        if type(want) is not str and sizes[axis] != want:
            return False
    return True


def check_number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number or None, got {value!r}")
    return float(value)


def check_offsets_form(cu_seqlens: Tensor, device: torch.device | None = None) -> None:
    if check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], device, INTEGERS).shape[0] == 0:
        raise ValueError("cu_seqlens must hold N + 1 offsets starting with 0, got none")


def check_offsets(cu_seqlens: Tensor | None, tokens: Tensor) -> None:
    if cu_seqlens is None:
        return
    check_offsets_form(cu_seqlens, tokens.device)
    if tokens.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs the sequences packed into batch size 1, got batch size {tokens.shape[0]}")


def offsets_of(
    tokens: Tensor, cu_seqlens: Tensor | None, cu_seq_lens_q: Tensor | None, seq_idx: Tensor | None
) -> Tensor | None:
    """cu_seqlens, from that or from transformers' two ways to mark documents. `seq_idx` alone waits for the device.

    Given several, it checks that they agree only on the host.
    """
    if cu_seqlens is None:
        cu_seqlens = cu_seq_lens_q
    elif cu_seq_lens_q is not None and on_host(cu_seqlens) and cu_seqlens.tolist() != cu_seq_lens_q.tolist():
        raise ValueError("cu_seq_lens_q is another name for cu_seqlens, but the two differ")
    if seq_idx is None or (cu_seqlens is not None and not on_host(cu_seqlens)):
        return cu_seqlens
    check_tensor("seq_idx", seq_idx, check_tensor("the input", tokens).shape[:2], dtypes=INTEGERS)
    starts, T = seq_idx.diff().nonzero()[:, 1] + 1, seq_idx.shape[1]
    if cu_seqlens is not None:
        if set(cu_seqlens.tolist()) - {0, T} != set(starts.tolist()):
            raise ValueError("seq_idx and cu_seqlens mark different documents")
        return cu_seqlens
    if len(starts) == 0:
        return None
    if len(seq_idx) != 1:
        raise ValueError(f"seq_idx needs the sequences packed into batch size 1, got batch size {len(seq_idx)}")
    return torch.cat([starts.new_zeros(1), starts, starts.new_full((1,), T)]).to(tokens.device, torch.int32)


def on_host(cu_seqlens: Tensor) -> bool:
    return check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], dtypes=INTEGERS).is_cpu and is_eager(cu_seqlens)


def check_bound(lower_bound: float | None) -> tuple[str, float]:
    """The gate's kind and its bound."""
    if lower_bound is None:
        return "softplus", 0.0
    if check_number("lower_bound", lower_bound) > 0:
        raise ValueError(f"lower_bound is a log decay and must not be positive, got {lower_bound}")
    if lower_bound < MIN_LOWER_BOUND:
        raise ValueError(f"lower_bound must be at least {MIN_LOWER_BOUND:g}, or float32 overflows; got {lower_bound}")
    return "bounded", float(lower_bound)


def check_gate(gate: str, g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None) -> tuple[Any, Any]:
    """A_log as [H], and dt_bias of [H*D] or [H,D], for g of [B,T,H,D] or [B,T,H]. Without a gate they are unused."""
    if gate == "none":
        return None, None
    H, D, device = g.shape[2], g.shape[3] if g.ndim == 4 else 1, g.device
    if A_log is not None:
        if has_shape(check_tensor("A_log", A_log, device=device), (1, 1, H, 1)):
            A_log = A_log.reshape(H)
        check_tensor("A_log", A_log, (H,))
    elif gate == "softplus":
        raise ValueError(f"the gate needs A_log of shape [{H}] unless lower_bound is set, got None")
    if dt_bias is not None and not has_shape(check_tensor("dt_bias", dt_bias, device=device), (H, D)):
        check_tensor("dt_bias", dt_bias, (H * D,))
    return A_log, dt_bias


def activated(
    rule: Rule,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Rule:
    """The rule of a public call."""
    if not use_gate_in_kernel and (A_log is not None or dt_bias is not None or lower_bound is not None):
        name = "A_log" if A_log is not None else "dt_bias" if dt_bias is not None else "lower_bound"
        raise ValueError(
            f"{name} needs use_gate_in_kernel=True and a raw g. If g is already the log of the decay, leave {name} out"
        )
    gate, bound = check_bound(lower_bound) if use_gate_in_kernel else ("none", 0.0)
    if use_gate_in_kernel and safe_gate and not -5 <= bound < 0:
        raise ValueError(f"safe_gate needs -5 <= lower_bound < 0, got lower_bound={lower_bound}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    beta_range = (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else 0
    return Rule(rule.decay, rule.erase, rule.write, bool(use_qk_l2norm_in_kernel), gate, bound, beta_range)


def check_qkv(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[int, int, int, int, int]:
    """B, T, HV, K and V."""
    B, T, H, K = check_tensor("q", q, ["B", "T", "H", "K"]).shape
    check_tensor("k", k, (B, T, H, K), device := q.device)
    HV, V = check_tensor("v", v, (B, T, "HV" if grouped else H, "V"), device).shape[2:]
    if H == 0 or HV == 0 or K == 0 or V == 0:
        raise ValueError(f"q and v need at least one head and one channel, got {list(q.shape)} and {list(v.shape)}")
    if HV % H:
        raise ValueError(f"v's number of heads must be a multiple of q's {H}, got {HV}")
    return B, T, HV, K, V


def or_constant(x: Tensor | None, value: float, v: Tensor) -> Tensor:
    """x, or else that value for each token and head."""
    return check_tensor("v", v, ["B", "T", "HV", "V"]).new_full((), value).expand(v.shape[:3]) if x is None else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def common_dtype(x: Tensors) -> torch.dtype:
    """The one dtype in which q, k and v are multiplied."""
    if x.q.dtype == x.k.dtype == x.v.dtype:
        return x.q.dtype
    dtype, device = torch.promote_types(torch.promote_types(x.q.dtype, x.k.dtype), x.v.dtype), x.q.device.type
    autocast = dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else dtype


def check_chunk_size(size: object) -> int:
    if not isinstance(size, numbers.Integral) or size not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, got {size!r}")
    return int(size)


def check_layout(common: Common) -> bool:
    """Whether states are [..., V, K]."""
    if common.transpose_state_layout is None:
        return bool(common.state_v_first)
    if common.state_v_first:
        raise ValueError("transpose_state_layout is an alias of state_v_first: pass only state_v_first, got both")
    warn("transpose_state_layout is deprecated: use state_v_first", deprecated=True)
    return bool(common.transpose_state_layout)


def check_inputs(
    x: Tensors, rule: Rule, common: Common, impl: Impl, pooled: bool = False, chunked: bool = False
) -> tuple[Tensors, Options]:
    """Validate a call. With `pooled`, initial_state may have any number of rows."""
    if (rule.erase == "beta") != (rule.write == "beta") or (rule.erase == "channel" and rule.decay != "channel"):
        raise NotImplementedError(f"a head's beta scales both erase and write, and a channel's needs its decay: {rule}")
    check_leftovers(common.head_first, common.kwargs, x.cu_seqlens)
    B, T, HV, K, V = check_qkv(x.q, x.k, x.v, grouped=rule.delta)
    device, v_first = x.q.device, check_layout(common)
    g = check_tensor("g", x.g, (B, T, HV, K) if rule.decay == "channel" else (B, T, HV), device)
    name, shape = ("b", (B, T, HV, K)) if rule.erase == "channel" else ("beta", (B, T, HV))
    beta = check_tensor(name, x.beta, shape, device) if rule.delta else None
    w = None if x.w is None else check_tensor("w", x.w, (B, T, HV, V), device)
    check_offsets(x.cu_seqlens, x.q)
    if x.cu_seqlens_cpu is not None:
        if x.cu_seqlens is None:
            raise ValueError("cu_seqlens_cpu is a copy of cu_seqlens and needs it too, got cu_seqlens=None")
        check_tensor("cu_seqlens_cpu", x.cu_seqlens_cpu, x.cu_seqlens.shape, torch.device("cpu"), INTEGERS)
    if x.initial_state is not None:
        state_shape = ("slots" if pooled else x.sequences, HV, *((V, K) if v_first else (K, V)))
        check_tensor("initial_state", x.initial_state, state_shape, device)

    A_log, dt_bias = check_gate(rule.gate, g, x.A_log, x.dt_bias)
    dtype = common_dtype(x)
    q, k, v = cast(x.q, dtype), cast(x.k, dtype), cast(x.v, dtype)
    x = Tensors(q, k, v, g, beta, A_log, dt_bias, x.initial_state, x.cu_seqlens, x.cu_seqlens_cpu, x.partners, w)
    large = (128 if chunked and dtype is torch.float32 else MAX_KEY_SIZE) < K or V > MAX_VALUE_SIZE
    if (large or dtype is torch.float64) and impl == Impl.FUSED:
        # A layer has by now chosen the kernels for all its steps, from its dtype alone.
        may_fall_back = common.impl is None and (common.kwargs is not None or dtype is torch.float64)
        impl = impl if takes_heads(device, dtype, index(K), index(V), may_fall_back) else Impl.REFERENCE
    scale = K**-0.5 if common.scale is None else check_number("scale", common.scale)
    return x, Options(impl.value, scale, v_first, bool(common.output_final_state))

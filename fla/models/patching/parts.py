"""The forwards of a patched decoder's other parts: its blocks, MLPs and softmax layers."""

import functools
import sys
from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla.layers.slots import Slots
from fla.layers.steps import attention_step
from fla.models.patching import layer as mixers
from fla.models.patching.classes import named_arguments
from fla.models.patching.experts import with_quick_experts
from fla.models.patching.norms import snapshot_patched_norm
from fla.modules import steps
from fla.modules.backend import runs_kernels
from fla.modules.mlp import gate_and_project, run_mlp
from fla.modules.norms import add_and_normalize
from fla.modules.projection import project, snapshot_linear
from fla.modules.rotary import rotate
from fla.runtime.modules import children_of, is_unmodified
from fla.utils import autocast_once

MLP = "gate_proj", "up_proj", "down_proj"


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    parts = children_of(mlp)
    if not is_unmodified(mlp.act_fn, type(mlp.act_fn)):
        return mlp.unpatched.forward(mlp, x)
    return run_mlp(x, [parts[name] for name in MLP], mlp.fla_patch.impl)


def block_forward(block: Any, hidden_states: Tensor, *args: Any, **call: Any) -> Tensor:
    """h += mix(norm(h));  h += mlp(norm(h)). Each norm makes the sum before it, in the same pass."""
    if args:
        call = named_arguments(block, (hidden_states, *args), call)
        del call["hidden_states"]
    parts, key = children_of(block), "past_key_values" if "past_key_values" in call else "cache"
    layer, mlp = parts["linear_attn" if "linear_attn" in parts else "self_attn"], parts["mlp"]
    is_linear = getattr(block, "block_type", "linear_attention") == "linear_attention"
    is_step = isinstance(call.get(key), Slots) and "fla_patch" in vars(layer)
    first, second = parts["input_layernorm"], parts["post_attention_layernorm"]
    if is_step or runs_kernels(block.fla_patch.impl, hidden_states):
        first, second = snapshot_patched_norm(first), snapshot_patched_norm(second)
    if is_step:
        step = mixers.step if is_linear else functools.partial(softmax_step, tables=call.get("position_embeddings"))
        x, residual = step(layer, hidden_states, call[key], first), None
        if "fla_patch" in vars(mlp):
            return steps.mlp_step(x, [snapshot_linear(getattr(mlp, name)) for name in MLP], second)
    else:
        x, residual = add_and_normalize(first, hidden_states)
        if is_linear:
            x = layer(
                x, call.pop(key, None), **{name: y for name, y in call.items() if not name.startswith("position_")}
            )
        else:
            x = layer(x, **{"attention_mask": None} | call)[0]
    x, residual = add_and_normalize(second, x, residual, casts="fla_patch" in vars(mlp))  # A router is exact.
    x = (with_quick_experts(mlp) if isinstance(call.get(key), Slots) else mlp)(x)
    return residual + (x[0] if isinstance(x, tuple) else x)


def softmax_step(layer: Any, x: Tensor, cache: Slots, norm: Any, tables: Any) -> Tensor:
    """A step of `generate`. With its block's norm, it is `x + layer(norm(x))`."""
    kind, heads, gate = layer.fla_patch.family.attention, (-1, layer.head_dim), None
    *projections, output = (snapshot_linear(getattr(layer, name)) for name in ("q_proj", "k_proj", "v_proj", "o_proj"))
    (q, k, v), norms = steps.read(x, projections, norm), tuple(map(snapshot_patched_norm, (layer.q_norm, layer.k_norm)))
    if kind == "normed whole":
        q, k, norms = layer.q_norm(q), layer.k_norm(k), (None, None)
    q, k, v = (y.unflatten(2, heads) for y in (q, k, v))
    if kind == "gated":
        q, gate = q.unflatten(2, (-1, 2)).unbind(3)
    o = attention_step(
        (q, k, v), gate, norms, tables, layer.scaling, getattr(layer, "sliding_window", None), cache, layer.layer_idx
    )
    return steps.write(o, output, None if norm is None else x)


def attention_forward(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    (family, impl), parts, x = layer.fla_patch, children_of(layer), autocast_once(hidden_states)
    cache, gate, heads = kwargs.pop("past_key_values", cache), None, (-1, layer.head_dim)
    if isinstance(cache, Slots):
        return softmax_step(layer, x, cache, None, position_embeddings), None
    *projections, output = (parts[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj"))
    if runs_kernels(impl, x):
        *projections, output = map(snapshot_linear, (*projections, output))
    q, k, v = project(x, projections)
    if family.attention == "gated":
        q, gate = (y.flatten(2).contiguous() for y in q.unflatten(2, (-1, 2, layer.head_dim)).unbind(3))
    if family.attention == "normed whole":
        q, k = parts["q_norm"](q).unflatten(2, heads), parts["k_norm"](k).unflatten(2, heads)
    else:
        q, k = parts["q_norm"](q.unflatten(2, heads)), parts["k_norm"](k.unflatten(2, heads))
    if position_embeddings is not None:
        cos, sin = position_embeddings
        q, k = rotate(q, k, cos, sin, impl)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.unflatten(2, heads).transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx, kwargs=kwargs)

    eager = sys.modules[type(layer).__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(layer.config._attn_implementation, eager)
    kwargs |= {"sliding_window": layer.sliding_window} if hasattr(layer, "sliding_window") else {}
    dropout = layer.attention_dropout if layer.training else 0.0
    o, weights = attend(layer, q, k, v, attention_mask, dropout=dropout, scaling=layer.scaling, **kwargs)
    o = o.reshape(*x.shape[:2], q.shape[1] * layer.head_dim)
    return output(o) if gate is None else gate_and_project(gate, "sigmoid", o, output, impl), weights

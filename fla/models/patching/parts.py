"""The forwards of a patched decoder's other parts: its blocks, norms, MLPs and softmax layers."""

import sys
from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla.models.patching.classes import named_arguments
from fla.modules.backend import runs_kernels
from fla.modules.mlp import gate_and_project, run_mlp
from fla.modules.norms import Norm, add_and_normalize
from fla.modules.projection import project, snapshot_linear
from fla.modules.rotary import rotate
from fla.runtime.modules import ORDINARY, children_of, is_unmodified, parameter
from fla.utils import autocast_once


def norm_of(norm: Any) -> Norm:
    """A gated norm has an activation, and is never centred."""
    (family, impl), weight, activation = norm.fla_patch, parameter(norm, "weight"), vars(norm).get("activation")
    offset = 1.0 if family.centred_norms and activation is None else 0.0
    eps = norm.eps if offset else norm.variance_epsilon
    return Norm(weight, None, weight.shape[-1], float(eps), activation, impl, offset)


def snapshot_patched_norm(norm: Any) -> Any:
    """A `Norm` if the module is patched and otherwise unmodified, and else the module itself."""
    is_ours = (
        "fla_patch" in vars(norm) and is_unmodified(norm, type(norm)) and type(parameter(norm, "weight")) in ORDINARY
    )
    return norm_of(norm) if is_ours else norm


def norm_forward(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its arguments are the input and any gate."""
    if type(norm.weight) not in ORDINARY:
        return norm.unpatched.forward(norm, *args, **kwargs)
    return norm_of(norm)(*(named_arguments(norm, args, kwargs).values() if kwargs else args))


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    parts = children_of(mlp)
    if not is_unmodified(mlp.act_fn, type(mlp.act_fn)):
        return mlp.unpatched.forward(mlp, x)
    return run_mlp(x, [parts["gate_proj"], parts["up_proj"], parts["down_proj"]], mlp.fla_patch.impl)


def block_forward(block: Any, hidden_states: Tensor, *args: Any, **call: Any) -> Tensor:
    """h += mix(norm(h));  h += mlp(norm(h)). Each norm makes the sum before it, in the same pass."""
    if args:
        call = named_arguments(block, (hidden_states, *args), call)
        del call["hidden_states"]
    parts, fusing = children_of(block), runs_kernels(block.fla_patch.impl, hidden_states)
    first, second = parts["input_layernorm"], parts["post_attention_layernorm"]
    if fusing:
        first, second = snapshot_patched_norm(first), snapshot_patched_norm(second)
    x, hidden_states = add_and_normalize(first, hidden_states)
    layer, mlp = parts["linear_attn" if "linear_attn" in parts else "self_attn"], parts["mlp"]
    if getattr(block, "block_type", "linear_attention") == "linear_attention":
        cache = call.pop("past_key_values" if "past_key_values" in call else "cache", None)
        x = layer(x, cache, **{name: y for name, y in call.items() if not name.startswith("position_")})
    else:
        x = layer(x, **{"attention_mask": None} | call)[0]
    x, hidden_states = add_and_normalize(second, x, hidden_states, casts="fla_patch" in vars(mlp))  # A router is exact.
    x = mlp(x)
    return hidden_states + (x[0] if isinstance(x, tuple) else x)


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

"""The forward of a patched mixer: its modules, read by its `Family`, under `fla.layers.mixer`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from fla.layers import mixer
from fla.layers.boundaries import find_documents
from fla.layers.cache import for_this_pass
from fla.layers.mixer import Config, Layout, Tokens, Weights
from fla.layers.slots import Slots
from fla.layers.steps import mixer_step
from fla.models.patching.cache import mix_cached
from fla.models.patching.decoder import NO_CACHE
from fla.models.patching.families import Family, is_stock
from fla.models.patching.norms import snapshot_patched_norm
from fla.modules import steps
from fla.modules.backend import runs_kernels
from fla.modules.convolution import Filter
from fla.modules.projection import Linear, LowRank, project, snapshot_linear
from fla.modules.scaled import Scaled
from fla.ops.checks import activated
from fla.runtime.autograd import needs_grad
from fla.runtime.modules import is_unmodified
from fla.utils import autocast_once


def decay_of(module: Any, family: Family) -> Any:
    """What holds A_log and dt_bias. None if a hook or a wrapper has changed it: then it is called, and gives g."""
    if family.decay is None:
        return module
    decay = getattr(module, family.decay)
    return decay if is_stock(type(decay)) and is_unmodified(decay, type(decay)) else None


def config_of(module: Any, decay: Any) -> Config:
    family, impl = module.fla_patch
    bounded = decay is not None and family.lower_bound and (not family.is_bounded or getattr(decay, family.is_bounded))
    rule = activated(
        family.rule,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=decay is not None,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=family.doubles_beta is not None and getattr(module, family.doubles_beta),
        lower_bound=getattr(decay, family.lower_bound) if bounded else None,
    )
    H, HV, K, V = (getattr(module, name) for name in family.heads)
    return Config(rule, (H, HV, K, V), False, impl)


def filter_of(conv: Any) -> Any:
    """What has the convolution's weight and bias. An adapter of PEFT's changes those only while it is called."""
    if not hasattr(conv, "base_layer"):
        return conv
    base = conv.get_base_layer()
    if not hasattr(conv, "parameter_name"):  # As in transformers, one that was trained anyway has no effect.
        if needs_grad(x for name, x in conv.named_parameters() if not name.startswith("base_layer.")):
            raise ValueError(
                "an adapter around conv1d mixes its channels, and could never be merged: "
                "name conv1d in modules_to_save, or conv1d.weight in target_parameters"
            )
        return base
    with torch.autocast(base.weight.device.type, enabled=False):
        impulses = torch.arange(2, device=base.weight.device, dtype=base.weight.dtype)[:, None, None]
        silence, response = conv(impulses.expand(2, base.in_channels, 1))
    return Filter((response - silence).flip(1)[:, None], None if base.bias is None else silence[:, 0])


def widths_of(module: Any) -> list[int]:
    """Those of q, k and v."""
    H, HV, K, V = (getattr(module, name) for name in module.fla_patch.family.heads)
    return [H * K, H * K, HV * V]


def weights_of(module: Any, decay: Any, fusing: bool) -> Weights:
    """All but the projections, which `read_in` applies. One convolution serves q, k and v."""
    family, widths, conv = module.fla_patch.family, widths_of(module), filter_of(module.conv1d)
    biases = [None] * 3 if conv.bias is None else conv.bias.split(widths)
    filters = tuple(Filter(*pair) for pair in zip(conv.weight.split(widths), biases, strict=True))
    norm, output = getattr(module, family.norm), getattr(module, family.output)
    if fusing:
        norm, output = snapshot_patched_norm(norm), snapshot_linear(output)
    return Weights((), filters, getattr(decay, "A_log", None), getattr(decay, "dt_bias", None), norm, output)  # type: ignore[arg-type]


def read_in(
    module: Any, decay: Any, x: Tensor, config: Config, fusing: bool, project: Callable = project
) -> tuple[Tokens, Tensor]:
    """A joint projection is cut by its weight's rows if it can be, which spares a copy of its result."""
    family, (H, HV, K, V) = module.fla_patch.family, config.heads
    widths = {"q": H * K, "k": H * K, "v": HV * V, "gate": HV * V, "beta": HV, "g": HV}
    layers: dict[str, Any] = {}
    for names, parts in family.projections.items():
        if parts == "g" and decay is None:
            layers[parts] = getattr(module, family.decay)
            continue
        chain = [getattr(decay if parts == "g" else module, name) for name in names.split()]
        chain = [snapshot_linear(link) for link in chain] if fusing else chain
        layer: Any = LowRank(*chain) if len(chain) == 2 else chain[0]
        if " " in parts and type(layer) in (Linear, Scaled) and not family.by_head:
            layer = layer._replace(widths=tuple(widths[part] for part in parts.split()))
        layers[parts] = layer

    found, results, groups = {}, iter(project(x, list(layers.values()))), H if family.by_head else 1
    for parts, layer in layers.items():
        if " " not in parts or (type(layer) in (Linear, Scaled) and layer.widths):
            found.update({part: next(results).flatten(2) for part in parts.split()})
            continue
        pieces = next(results).unflatten(2, (groups, -1)).split([widths[part] // groups for part in parts.split()], 3)
        found.update({part: z.flatten(2).contiguous() for part, z in zip(parts.split(), pieces, strict=True)})
    return Tokens(*(found[name] for name in Tokens._fields if name in found)), found["gate"]


def step(module: Any, x: Tensor, cache: Slots, norm: Any = None) -> Tensor:
    """A step of `generate`. With its block's norm, it is `x + mixer(norm(x))`."""
    config = config_of(module, decay := decay_of(module, module.fla_patch.family))
    weights, read = weights_of(module, decay, True), functools.partial(steps.read, norm=norm)
    tokens, gate = read_in(module, decay, x, config, True, read)
    return mixer_step(tokens, gate, config, weights, cache, module.layer_idx, None if norm is None else x)


@force_accelerate_hooks("conv1d")  # It is read and not called, so nothing else would fetch it when it is offloaded.
def mixer_forward(
    module: Any, hidden_states: Tensor, cache: Cache | None = None, attention_mask: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """Unless the call is packed, a padded token is zeroed and not skipped, as in transformers: the state decays."""
    cache = kwargs.get("cache_params") if cache is None else cache  # Its name in older releases
    if isinstance(cache, Slots):
        return step(module, hidden_states, cache)
    cache = for_this_pass(cache, module.layer_idx)
    x, documents = autocast_once(hidden_states), find_documents(hidden_states, attention_mask, kwargs)
    is_packed, real = documents.offsets is not None or documents.tree is not None, documents.real
    if not is_packed and (real := attention_mask if real is None else real) is not None:
        x = x * real.bool()[:, :, None]

    decay, fusing = decay_of(module, module.fla_patch.family), runs_kernels(module.fla_patch.impl, x)
    config = config_of(module, decay)
    weights, (tokens, gate) = weights_of(module, decay, fusing), read_in(module, decay, x, config, fusing)
    if cache is None:
        layout = Layout(real if is_packed else None, documents.offsets, False, False, documents.context, documents.tree)
        o = mixer.mix(tokens, config, weights, layout, None)[0]
    elif not is_packed:
        o = mix_cached(tokens, config, weights, cache, module.layer_idx)
    else:
        raise ValueError(NO_CACHE)
    return mixer.read_out(o, gate, weights)

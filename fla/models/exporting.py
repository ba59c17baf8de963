"""One of our models as one of transformers' own types, which inference engines serve. See docs/export.md."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedModel

from fla.layers.delta import value_heads
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.config import DeltaConfig
from fla.models.contract.engines import add_engine_keys
from fla.modules.mlp import mlp_width

Weights = dict[str, Tensor]

TOLERANCE = 1e-4  # Of the logits' relative L2 error, in float32
LATENT_EPS = 1e-6  # transformers' latent attention has this one, whatever the config says. Engines use the config's.
ENGINE_EPS = 1e-5  # vLLM 0.36 and SGLang 1.0 have this one in KDA's output norm, whatever the config says.
SHARED_KEY_DIM = 64  # The channels that latent attention appends to every key. Engines need them, and ours are zero.

# For each of our types: its counterpart, the keys that this needs, and those of the softmax layers.
FORMS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "gated_deltanet": (
        "qwen3_5_text",
        {"use_gate": True, "allow_neg_eigval": False, "output_gate_activation": "swish"},
        {"norm_qk": True, "qkv_bias": False, "window_size": None},
    ),
    "kda": (
        "kimi_linear",
        {"gate_bias": False, "expand_v": 1, "allow_neg_eigval": False, "safe_gate": False, "lower_bound": None},
        {"rope_theta": None, "norm_qk": False, "use_gate": False, "qkv_bias": False, "window_size": None},
    ),
}


@torch.no_grad()
def export(model: Any) -> PreTrainedModel:
    """A Gated DeltaNet as `qwen3_5_text`, or a KDA as `kimi_linear`: a copy in float32, with the same logits.

    A model that has no exact form is refused with a ValueError, which names the keys that would give it one.
    """
    if not isinstance(model, DeltaForCausalLM):
        raise ValueError(
            f"export takes one of fla's causal LMs, not a {type(model).__name__}. "
            "If it has adapters, call merge_and_unload() first"
        )
    config, source = exported_config(model.config), copy.deepcopy(model.config)
    weights = {name: x.to("cpu", torch.float32, copy=True) for name, x in model.state_dict().items()}
    source.impl = "reference"
    with torch.device("meta"):
        original = type(model)(source).eval()
    try:
        original.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise ValueError(f"export needs unquantized weights that fit the config, with no adapters: {error}") from None

    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    weights = dict(_renamed(original))
    if (added := source.num_hidden_layers) < config.num_hidden_layers:
        with torch.device("meta"):
            idle = kind(config).model.layers[added].state_dict(prefix=f"model.layers.{added}.")
        weights |= {name: torch.zeros(x.shape) for name, x in idle.items()}
    exported = kind.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    exported.generation_config = copy.deepcopy(model.generation_config)
    if not (distance := _distance(original, exported)) <= TOLERANCE:
        is_latent = source.model_type == "kda" and source.softmax_layers() and source.norm_eps != LATENT_EPS
        advice = f". The hidden states are too small for norm_eps: train longer, or with norm_eps: {LATENT_EPS}"
        raise ValueError(
            f"as {config.model_type}, the logits have a relative error of {distance:.1e}, where {TOLERANCE} is allowed"
            + (advice if is_latent and math.isfinite(distance) else "")
        )
    if source.model_type == "kda" and source.norm_eps != ENGINE_EPS:
        warnings.warn(
            "serve this model with transformers or llama.cpp: vLLM and SGLang ignore its norm_eps "
            f"in Kimi Linear's output norm, and give other logits. For those, train with norm_eps: {ENGINE_EPS}",
            stacklevel=3,
        )
    return exported.to(model.device)


def exported_config(config: Any) -> Any:
    if config.model_type not in FORMS:
        advice = "" if isinstance(config, DeltaConfig) else ". This is not one of fla's types, and needs no export"
        raise ValueError(f"only the model types {' and '.join(FORMS)} can be exported, not {config.model_type}{advice}")
    model_type = FORMS[config.model_type][0]
    if needs := list(dict.fromkeys(_needs(config))):
        raise ValueError(
            f"this {config.model_type} model has no exact form as {model_type}. It must be trained with "
            f"{', '.join(needs)}, as the config {config.model_type.replace('_', '-')}-export-tiny is"
        )
    attn: dict[str, Any] = next(iter(config.softmax_layers().values()), {})
    # These types cannot keep a cache without a softmax layer. If we have none, they get a last one of zeros.
    kinds = config.layer_types + ([] if attn else ["full_attention"])
    same = ("vocab_size", "hidden_size", "pad_token_id", "bos_token_id", "eos_token_id")
    keys = {key: getattr(config, key) for key in same} | {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    keys["max_position_embeddings"] = int(config.max_position_embeddings or DeltaConfig.max_position_embeddings)
    width = mlp_width(config.hidden_size, config.hidden_ratio, config.intermediate_size, config.hidden_act)
    keys |= {"intermediate_size": width, "rms_norm_eps": config.norm_eps, "linear_conv_kernel_dim": config.conv_size}

    v_heads, v_dim = value_heads(config.head_dim, config.expand_v, config.num_heads, config.num_v_heads)
    heads = attn.get("num_heads", v_heads)
    head_dim, rank = (config.hidden_size // heads, config.hidden_size) if attn else (128, 512)  # As Kimi Linear has
    if model_type == "qwen3_5_text":
        rope = {"rope_type": "default", "rope_theta": float(attn.get("rope_theta", 1e4)), "partial_rotary_factor": 1.0}
        keys |= {"linear_num_key_heads": config.num_heads, "linear_key_head_dim": config.head_dim}
        keys |= {"linear_num_value_heads": v_heads, "linear_value_head_dim": v_dim}
        keys |= {"num_key_value_heads": attn.get("num_kv_heads", heads), "head_dim": head_dim}
        keys |= {"rope_parameters": rope, "tie_word_embeddings": bool(config.tie_word_embeddings)}
    else:
        keys |= {"linear_num_heads": v_heads, "linear_head_dim": v_dim, "num_key_value_heads": heads}
        keys |= {"qk_nope_head_dim": head_dim, "v_head_dim": head_dim, "qk_rope_head_dim": SHARED_KEY_DIM}
        keys |= {"kv_lora_rank": rank, "mlp_layer_types": ["dense"] * len(kinds)}
    return add_engine_keys(AutoConfig.for_model(model_type, num_attention_heads=heads, **keys))


def _needs(config: Any) -> Iterator[str]:
    """The settings that the config lacks, as they are written in YAML."""
    _, keys, attn_keys = FORMS[config.model_type]
    is_kda, softmax = config.model_type == "kda", list(config.softmax_layers().values())
    own = {key: getattr(config, key) for key in keys}
    if own.get("output_gate_activation") == "silu":
        own["output_gate_activation"] = "swish"
    if is_kda:
        own["gate_bias"] = config.gate_bias is None or config.gate_bias
    for prefix, found, wanted in [("", own, keys), *(("attn.", attn, attn_keys) for attn in softmax)]:
        for key, value in wanted.items():
            if (bool(found[key]) if isinstance(value, bool) else found[key]) != value:
                yield f"{prefix}{key}: {'null' if value is None else str(value).lower()}"
    if not is_kda and any(attn["rope_theta"] is None for attn in softmax):
        yield "a number for attn.rope_theta"
    for key in ["num_heads"] if is_kda else ["num_heads", "num_kv_heads", "rope_theta"]:
        if len({attn[key] for attn in softmax}) > 1:
            yield f"one attn.{key} for all softmax layers"


def _renamed(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights, under the names that the counterpart's published checkpoints have."""
    is_kda = model.config.model_type == "kda"
    offset = 0 if is_kda else 1  # Qwen's norms multiply by 1 + weight, all but the gated one.
    yield "model.embed_tokens.weight", model.model.embeddings.weight
    yield "model.norm.weight", model.model.norm.weight - offset
    if is_kda or not model.config.tie_word_embeddings:  # Kimi Linear cannot tie them.
        yield "lm_head.weight", model.lm_head.weight.clone()
    for index, block in enumerate(model.model.layers):
        weights = {f"mlp.{name}": x for name, x in block.mlp.state_dict().items()}
        weights["input_layernorm.weight"] = block.attn_norm.weight - offset
        weights["post_attention_layernorm.weight"] = block.mlp_norm.weight - offset
        if block.softmax is None:
            weights |= _kimi_delta(block.attn) if is_kda else _qwen_delta(block.attn)
        else:
            weights |= _kimi_softmax(block.attn, block.attn_norm.weight) if is_kda else _qwen_softmax(block.attn)
        yield from ((f"model.layers.{index}.{name}", x) for name, x in weights.items())


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}" + ".weight" * (name not in ("A_log", "dt_bias")): x for name, x in weights.items()}


def _filters(layer: Any) -> list[Tensor]:
    """Those of q, k and v. Without a convolution, they pass each token on as it is."""
    if layer.use_short_conv:
        return [layer.q_conv1d.weight, layer.k_conv1d.weight, layer.v_conv1d.weight]
    widths = layer.key_dim, layer.key_dim, layer.value_dim
    return [F.pad(torch.ones(width, 1, 1), (layer.conv_size - 1, 0)) for width in widths]


def _qwen_delta(layer: Any) -> Weights:
    names = {
        "in_proj_z": "g_proj",
        "in_proj_b": "b_proj",
        "in_proj_a": "a_proj",
        "norm": "o_norm",
        "out_proj": "o_proj",
    }
    weights = {new: layer.get_submodule(old).weight for new, old in names.items()}
    weights["in_proj_qkv"] = torch.cat([layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight])
    weights |= {"conv1d": torch.cat(_filters(layer)), "A_log": layer.A_log, "dt_bias": layer.dt_bias}
    return _under("linear_attn", weights)


def _qwen_softmax(layer: Any) -> Weights:
    """Each head's gate follows its query. If we have no gate, Qwen's is sigmoid(0), which o_proj makes up for."""
    q, o = layer.q_proj.weight, layer.o_proj.weight
    gate, o = (layer.g_proj.weight, o) if layer.use_gate else (torch.zeros_like(q), 2 * o)
    q = torch.cat([x.unflatten(0, (layer.num_heads, -1)) for x in (q, gate)], 1).flatten(0, 1)
    weights = {"q_proj": q, "k_proj": layer.k_proj.weight, "v_proj": layer.v_proj.weight, "o_proj": o}
    return _under("self_attn", weights | {"q_norm": layer.q_norm.weight - 1, "k_norm": layer.k_norm.weight - 1})


def _ungrouped(weight: Tensor, heads: int, wanted: int) -> Tensor:
    """`[heads * d, ...]` as `[wanted, d, ...]`, with a copy of each head for every member of its group."""
    return weight.unflatten(0, (heads, -1)).repeat_interleave(wanted // heads, 0)


def _kimi_delta(layer: Any) -> Weights:
    names = {name: name for name in ("q_proj", "k_proj", "v_proj", "b_proj", "o_proj", "o_norm")}
    names |= {"f_a_proj": "f_proj.0", "f_b_proj": "f_proj.1", "g_a_proj": "g_proj.0", "g_b_proj": "g_proj.1"}
    weights = {new: layer.get_submodule(old).weight for new, old in names.items()}
    weights |= zip(("q_conv1d", "k_conv1d", "v_conv1d"), _filters(layer), strict=True)
    for name in ("q_proj", "k_proj", "q_conv1d", "k_conv1d"):
        weights[name] = _ungrouped(weights[name], layer.num_heads, layer.num_v_heads).flatten(0, 1)
    return _under("self_attn", weights | {"A_log": layer.A_log.view(1, 1, -1, 1), "dt_bias": layer.dt_bias})


def _kimi_softmax(layer: Any, norm_weight: Tensor) -> Weights:
    """Latent attention finds keys and values as `kv_b(norm(kv_a(x)))`. Our k_proj and v_proj become kv_b.

    So the latent must be our block's normed input, and its own norm must change nothing. The block's norm gives up
    its weight, which leaves a mean square of `m = 1 - eps / (mean(h^2) + eps)`. Scaled by s, the latent's norm divides
    that by `sqrt(s^2 m + eps)`, which is to be a constant. With s = 1 it is so to within `(1 - m) / 2`, which vanishes
    as training grows h. With s = 2^-14 it is 270 times closer, but then every engine must use the same eps here.
    """
    # s is applied in two halves, so that float16 and quantized weights can hold it.
    shrink = 2.0**-7 if layer.config.norm_eps == LATENT_EPS else 1.0
    heads, width, scale = layer.num_heads, len(norm_weight), shrink**2
    q = layer.q_proj.weight * norm_weight * (math.sqrt(1 + SHARED_KEY_DIM / layer.head_dim) / shrink)
    kv = [_ungrouped(x.weight, layer.num_kv_heads, heads) for x in (layer.k_proj, layer.v_proj)]
    weights = {
        "q_proj": F.pad(q.unflatten(0, (heads, -1)), (0, 0, 0, SHARED_KEY_DIM)).flatten(0, 1),
        "kv_a_proj_with_mqa": torch.eye(width + SHARED_KEY_DIM, width) * shrink,
        "kv_a_layernorm": norm_weight * (math.sqrt(scale**2 + LATENT_EPS) / scale),
        "kv_b_proj": torch.cat(kv, 1).flatten(0, 1),
        "o_proj": layer.o_proj.weight,
    }
    return _under("self_attn", weights) | {"input_layernorm.weight": torch.full_like(norm_weight, shrink)}


def _distance(original: Any, exported: Any) -> float:
    """On random tokens, enough to cross a chunk's boundary."""
    ids = torch.randint(original.config.vocab_size, (1, 100), generator=torch.Generator().manual_seed(0))
    expected, found = (model(ids, use_cache=False, return_dict=True).logits for model in (original, exported))
    return float((found - expected).norm() / expected.norm())

"""The config keys that all model types share, and their checks."""

import copy
import dataclasses
import inspect
import os
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from fla.layers.delta import MODES, DeltaLayer, value_heads
from fla.layers.kda import KimiDeltaAttention
from fla.models.helpers import MISSING, save_with_helpers
from fla.modules.backend import IMPLS
from fla.modules.mlp import mlp_width
from fla.utils import check_choice, check_flags, check_positive, check_sizes

LAYER_KEYS = (
    *("hidden_size", "expand_v", "head_dim", "num_heads", "num_v_heads"),
    *("use_short_conv", "conv_size", "allow_neg_eigval", "norm_eps", "impl"),
)
ATTN_FLAGS = ("qkv_bias", "norm_qk", "use_gate")
ATTN_DEFAULTS = {"num_kv_heads": None, "window_size": None, "rope_theta": 10000.0, **dict.fromkeys(ATTN_FLAGS, False)}
FLAG_TYPES = (bool, bool | None, "bool", "bool | None")  # transformers leaves its own annotations as text.

LOADER_MODULE = "modeling_fla"
LOADER = '''"""Lets `trust_remote_code=True` find the model in the fla-delta package, which must be installed."""

try:
    from fla.models import {name}Config, {name}ForCausalLM, {name}Model
{missing}
'''


def is_ours(cls: type) -> bool:
    """False for a user's subclass, whose code is saved in transformers' usual way."""
    return cls.__module__.startswith("fla.")


class DeltaConfig(PreTrainedConfig):
    """docs/models.md describes each key. A subclass names its layer and that layer's own keys."""

    layer_class: ClassVar[type[DeltaLayer]]
    own_layer_keys: ClassVar[tuple[str, ...]]
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]

    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    num_heads: int = 16
    num_v_heads: int | None = None
    head_dim: int = 128
    expand_v: float = 1.0
    use_short_conv: bool = True
    conv_size: int = 4
    allow_neg_eigval: bool = False
    gate_bias: bool | None = None  # None leaves it to the layer, since a variant's may not take this argument.
    hidden_ratio: float | None = 4
    intermediate_size: int | None = None
    hidden_act: str = "swish"
    norm_eps: float = 1e-6
    attn: dict[str, Any] | list[dict[str, Any]] | None = None
    attnres_block_size: int | None = None
    tie_word_embeddings: bool = False

    impl: str | None = None
    attn_mode: str = "chunk"
    max_position_embeddings: int = 2048
    fuse_norm: bool = True
    fuse_swiglu: bool = True
    fuse_cross_entropy: bool = True
    fuse_linear_cross_entropy: bool = False
    use_l2warp: bool = False

    use_cache: bool = True
    initializer_range: float = 0.02
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: Any) -> None:
        if self.fuse_cross_entropy is None and self.fuse_linear_cross_entropy:  # As `to_diff_dict` saves it
            self.fuse_cross_entropy = True
        self.check()
        check_flags(output_attentions=kwargs.get("output_attentions"))
        if kwargs.pop("layer_types", self.layer_types) != self.layer_types:
            raise ValueError("layer_types follows from attn: name the softmax layers there")
        super().__post_init__(**kwargs)

    def check(self) -> None:
        """Raise a ValueError that names the key, if the model cannot work."""
        self._check_types()
        check_sizes(
            **{key: getattr(self, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers", "conv_size")}
        )
        check_positive(norm_eps=self.norm_eps, initializer_range=self.initializer_range)
        self.check_heads()
        mlp_width(self.hidden_size, self.hidden_ratio, self.intermediate_size, self.hidden_act)
        check_choice("attn_mode", self.attn_mode, MODES)
        check_choice("impl", self.impl, IMPLS)
        check_choice("attnres_block_size", self.attnres_block_size, [None])
        if self.gate_bias is not None and not issubclass(self.layer_class, KimiDeltaAttention):
            raise ValueError(f"gate_bias has no effect in {self.model_type}: only KDA's output gate has a bias")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id ({self.pad_token_id}) must be below vocab_size ({self.vocab_size})")
        self.softmax_layers()

    def check_heads(self) -> None:
        value_heads(self.head_dim, self.expand_v, self.num_heads, self.num_v_heads)

    def _check_types(self) -> None:
        """Of the keys that no other check reads in every config."""
        flags = [field.name for field in dataclasses.fields(self) if field.type in FLAG_TYPES]
        check_flags(**{key: getattr(self, key) for key in flags})
        for key in ("hidden_ratio", "max_position_embeddings"):
            if isinstance(value := getattr(self, key), bool) or not isinstance(value, Real | None):
                raise ValueError(f"{key} must be a number or None, got {value!r}")
        for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            value = getattr(self, key)
            ids = value if key == "eos_token_id" and isinstance(value, list | tuple) else [value]
            if value is not None and any(isinstance(x, bool) or not isinstance(x, Integral) for x in ids):
                raise ValueError(f"{key} must be a token's number or None, got {value!r}")

    def layer_options(self) -> dict[str, Any]:
        """The arguments of the recurrent layers."""
        keys = (*LAYER_KEYS, *self.own_layer_keys, *(() if self.gate_bias is None else ("gate_bias",)))
        return {key: getattr(self, key) for key in keys} | {"mode": self.attn_mode}

    def impl_if(self, fuse: bool) -> str | None:
        """The `impl` of a part that one of the `fuse_` keys governs."""
        return self.impl if fuse else "reference"

    def softmax_layers(self) -> dict[int, dict[str, Any]]:
        """The arguments of each softmax layer, by its index."""
        layers: dict[int, dict[str, Any]] = {}
        for group in self._attn_groups():
            options = self._attn_options(group)
            for index in group["layers"]:
                if type(index) is not int or not 0 <= index < self.num_hidden_layers:
                    raise ValueError(f"attn['layers'] must be in range({self.num_hidden_layers}), got {index!r}")
                if index in layers:
                    raise ValueError(f"attn['layers'] names layer {index} twice")
                layers[index] = options
        return layers

    def _attn_groups(self) -> list[dict[str, Any]]:
        groups = [] if self.attn is None else [self.attn] if isinstance(self.attn, dict) else self.attn
        if not isinstance(groups, list | tuple) or not all(isinstance(group, dict) for group in groups):
            raise ValueError(f"attn must be a dict, a list of dicts or None, got {self.attn!r}")
        return groups

    def _attn_options(self, group: dict[str, Any]) -> dict[str, Any]:
        if group.get("qk_norm"):
            raise ValueError("attn['qk_norm'] is not implemented: attn['norm_qk'] normalises queries and keys")
        if unknown := group.keys() - {"layers", "num_heads", "qk_norm", *ATTN_DEFAULTS}:
            raise ValueError(f"attn has unknown entries {sorted(unknown)}")
        if not isinstance(group.get("layers"), list | tuple):
            raise ValueError(f"attn['layers'] must be a list of layer indices, got {group.get('layers')!r}")
        options = {key: group.get(key, default) for key, default in {"num_heads": None, **ATTN_DEFAULTS}.items()}
        heads: Any = options["num_heads"]
        if options["num_kv_heads"] is None:
            options["num_kv_heads"] = heads
        sizes = ["num_heads", "num_kv_heads"] + ([] if options["window_size"] is None else ["window_size"])
        check_sizes(**{f"attn['{key}']": options[key] for key in sizes})
        if rotates := options["rope_theta"] is not None:
            check_positive(**{"attn['rope_theta']": options["rope_theta"]})
        check_flags(**{f"attn['{key}']": options[key] for key in ATTN_FLAGS})
        if heads % options["num_kv_heads"]:
            raise ValueError(f"attn['num_kv_heads'] ({options['num_kv_heads']}) must divide its num_heads ({heads})")
        if heads > self.hidden_size or (rotates and self.hidden_size // heads % 2):
            raise ValueError(
                f"attn['num_heads'] ({heads}) must split hidden_size ({self.hidden_size}) into heads of even size"
            )
        return options

    @property
    def layer_types(self) -> list[str]:
        """Other libraries look here for recurrent layers, and transformers builds a cache from it."""
        # Unchecked, because drafting by early exit lowers num_hidden_layers for a while.
        softmax = {index for group in self._attn_groups() for index in group["layers"]}
        return ["full_attention" if i in softmax else "linear_attention" for i in range(self.num_hidden_layers)]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """A saved model whose config has `attn["qk_norm"]` was trained without that norm."""
        config_dict = copy.deepcopy(config_dict)
        for group in attn if isinstance(attn := config_dict.get("attn"), list) else [attn]:
            if isinstance(group, dict):
                group.pop("qk_norm", None)
        return super().from_dict(config_dict, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """flash-linear-attention has no `gate_bias`, and refuses a config in which both losses' keys are true."""
        are_both = self.fuse_cross_entropy and self.fuse_linear_cross_entropy
        keys = {key: x for key, x in super().to_diff_dict().items() if key != "gate_bias" or x is not None}
        return keys | ({"fuse_cross_entropy": None} if are_both else {})

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        # Loading with trust_remote_code calls this, after which every save would copy the package's source.
        if not is_ours(cls):
            super().register_for_auto_class(auto_class)

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also write the few lines that load the folder in a process that has not imported `fla`."""
        if is_ours(type(self)):
            name = type(self).__name__.removesuffix("Config")
            classes = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
            auto_map = {auto: f"{LOADER_MODULE}.{name}{suffix}" for auto, suffix in classes.items()}
            self.auto_map: dict[str, str] = auto_map | (getattr(self, "auto_map", None) or {})
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            Path(save_directory, f"{LOADER_MODULE}.py").write_text(LOADER.format(name=name, missing="\n".join(MISSING)))
        super().save_pretrained(save_directory, push_to_hub, **kwargs)
        if not is_ours(type(self)) and self._auto_class is not None:
            save_with_helpers(Path(inspect.getfile(type(self))), Path(save_directory))

"""The decoder of all our model types: an embedding, pre-norm blocks and a final norm."""

import warnings
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from fla.layers.attention import Attention
from fla.layers.boundaries import find_documents
from fla.layers.cache import for_this_pass, position_of, recurrent_cache_layer
from fla.layers.delta import DECAY_PARAMETERS, UNREAD, DeltaLayer
from fla.layers.documents import Documents
from fla.layers.slots import Slots
from fla.models.adapters import give_peft_targets, introduce_to_peft
from fla.models.config import DeltaConfig, is_ours
from fla.models.utils import Cache
from fla.modules import GatedMLP, RMSNorm
from fla.modules.convolution_seam import check_width
from fla.modules.embedding import embed
from fla.modules.norms import add_and_normalize, snapshot_norm
from fla.modules.projection import snapshot_linear
from fla.modules.steps import mlp_step
from fla.ops.cp.context import check_share
from fla.utils import check_keywords

# The name that this release of transformers gives the cache, in outputs and inside `generate`.
CACHE_KEY = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def given_inputs(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    given = [x for x in (input_ids, inputs_embeds) if x is not None]
    if len(given) != 1:
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    return given[0]


def documents_in(config: DeltaConfig, call: dict[str, Any], inputs: Tensor, mask: Any, cache: Any) -> Documents:
    """It takes the marks out of `call`. A cache that the recurrent layers cannot use is refused."""
    if call.get("documents") is not None:
        return find_documents(inputs, mask, call)
    types, cache = config.layer_types, for_this_pass(call.get("cache") if cache is None else cache, 0)
    if cache is None or "linear_attention" in types:
        position = position_of(None if cache is None else recurrent_cache_layer(cache, types.index("linear_attention")))
    else:
        position = cache.get_seq_length(), cache.is_compileable
    return find_documents(inputs, mask, call, *position, softmax="full_attention" in types)


def build_norm(config: DeltaConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, eps=config.norm_eps, impl=config.impl_if(config.fuse_norm))


class DeltaBlock(GradientCheckpointingLayer):
    """h += attn(attn_norm(h));  h += mlp(mlp_norm(h))"""

    def __init__(self, config: DeltaConfig, layer_idx: int) -> None:
        super().__init__()
        self.softmax = softmax = config.softmax_layers().get(layer_idx)
        self.attn_norm = build_norm(config)
        self.attn = (
            config.layer_class(**config.layer_options(), layer_idx=layer_idx)
            if softmax is None
            else Attention(config, layer_idx, **softmax)
        )
        self.mlp_norm = build_norm(config)
        sizes = config.hidden_size, config.hidden_ratio, config.intermediate_size
        self.mlp = GatedMLP(*sizes, config.hidden_act, config.fuse_swiglu, impl=config.impl)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.gradient_checkpointing or kwargs.get("past_key_values") is None:
            return super().__call__(*args, **kwargs)
        # Never checkpointed: the replay would write the cache twice, and dropping the cache would lose the context.
        self.gradient_checkpointing = False
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self.gradient_checkpointing = True

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if isinstance(cache := kwargs.get("past_key_values"), Slots):
            return self.step(hidden_states, cache), None
        x, hidden_states = add_and_normalize(self.attn_norm, hidden_states)
        x, weights, _ = self.attn(x, **kwargs)
        x, hidden_states = add_and_normalize(self.mlp_norm, x, hidden_states)
        return hidden_states + self.mlp(x), weights

    def step(self, x: Tensor, cache: Slots) -> Tensor:
        """A step of `generate`, in which the matmuls take over the norms and the sums."""
        x, norm = (
            self.attn.step(x, cache, snapshot_norm(self.attn_norm, RMSNorm)),
            snapshot_norm(self.mlp_norm, RMSNorm),
        )
        if type(self.mlp) is not GatedMLP:
            return x + self.mlp(norm(x))
        return mlp_step(
            x, [snapshot_linear(y) for y in (self.mlp.gate_proj, self.mlp.up_proj, self.mlp.down_proj)], norm
        )


def are_renumbered(blocks: Any, before: nn.ModuleList) -> bool:
    """Whether other blocks take the places of those before, each with the cache's entry of its new place."""
    if not isinstance(blocks, nn.ModuleList) or all(new is old for new, old in zip(blocks, before, strict=False)):
        return False
    return all(
        isinstance(block, DeltaBlock) and getattr(block.attn, "layer_idx", None) == i for i, block in enumerate(blocks)
    )


class DeltaPreTrainedModel(PreTrainedModel):
    config: DeltaConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules = ["DeltaBlock"]  # noqa: RUF012
    _skip_keys_device_placement = ["past_key_values", "cache"]  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = [r"attn\.D$"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = list(DECAY_PARAMETERS)  # noqa: RUF012
    _supports_sdpa = True
    _can_compile_fullgraph = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, DeltaLayer):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        # As in the config: the saved loader imports the package, whose source is not to be copied.
        if not is_ours(cls):
            super().register_for_auto_class(auto_class)


class DeltaModel(DeltaPreTrainedModel):
    def __init__(self, config: DeltaConfig) -> None:
        config.check()  # `from_pretrained` sets its overrides after the config is built.
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(DeltaBlock(config, i) for i in range(config.num_hidden_layers))
        self.norm = build_norm(config)
        self.gradient_checkpointing = False
        self.post_init()
        give_peft_targets(config.model_type)
        introduce_to_peft(DeltaModel)

    @property
    def embed_tokens(self) -> nn.Module:
        """The name under which TRL and others look for the embedding."""
        return self.embeddings

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT's `layer_replication` numbers copies anew. The config must follow, since caches are built from it."""
        if name == "layers" and hasattr(self, name) and self.config.attn and are_renumbered(value, self.layers):
            self.config.attn = [{"layers": [i]} | block.softmax for i, block in enumerate(value) if block.softmax]
        super().__setattr__("embeddings" if name == "embed_tokens" else name, value)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: transformers.Cache | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | tuple:
        """Further keywords reach the layers. docs/models.md lists those that mark packed documents."""
        given = given_inputs(input_ids, inputs_embeds)
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        cache = kwargs.pop("cache", None) if past_key_values is None else past_key_values
        documents = documents_in(self.config, kwargs, given, attention_mask, cache)
        if "linear_attention" not in self.config.layer_types:  # Else those layers do, which may be a variant's.
            check_keywords(kwargs, UNREAD)
        if documents.context is not None:
            self._check_share(documents.context, given, cache, bool(use_cache), bool(output_attentions))
        elif documents.tree is None or use_cache:
            cache = self._choose_cache(cache, use_cache)

        hidden = embed(self.embeddings, input_ids, self.config.impl) if inputs_embeds is None else inputs_embeds
        inputs, attentions = [], []
        kwargs |= {"documents": documents, "past_key_values": cache, "output_attentions": output_attentions}
        for block in islice(self.layers, self.config.num_hidden_layers):  # Drafting by early exit lowers that.
            if output_hidden_states:
                inputs.append(hidden)
            hidden, weights = block(hidden, **kwargs)
            attentions.append(weights)
        hidden = self.norm(hidden)

        fields: dict[str, Any] = {
            "last_hidden_state": hidden,
            CACHE_KEY: cache,
            "hidden_states": (*inputs, hidden) if output_hidden_states else None,
            "attentions": tuple(attentions) if output_attentions else None,
        }
        output = BaseModelOutputWithPast(**fields)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _check_share(self, context: Any, given: Tensor, cache: Any, use_cache: bool, output_attentions: bool) -> None:
        """Refuse what any layer would, before an earlier one has made a collective."""
        types = self.config.layer_types
        attends = output_attentions and "full_attention" in types
        check_share(context, given, past_key_values=cache, use_cache=use_cache, output_attentions=attends)
        if self.config.use_short_conv and "linear_attention" in types:
            check_width(context, self.config.conv_size)

    def _choose_cache(self, given: transformers.Cache | None, use_cache: bool | None) -> transformers.Cache | None:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if (
            (use_cache or given is not None)
            and self.gradient_checkpointing
            and self.training
            and torch.is_grad_enabled()
        ):
            choice = "use_cache" if given is None else "gradient checkpointing"
            warnings.warn(f"gradient checkpointing cannot write a cache: {choice} is off for this call", stacklevel=2)
            return given
        return Cache() if use_cache and given is None else given

"""The decoder with its language-modelling head and loss."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from fla.layers.documents import Documents
from fla.models.config import DeltaConfig
from fla.models.decoder import CACHE_KEY, DeltaModel, DeltaPreTrainedModel, documents_in, given_inputs
from fla.models.generation import DeltaGenerationMixin
from fla.modules.loss import (
    across_ranks,
    cross_entropy,
    divided,
    divisor,
    linear_cross_entropy,
)
from fla.runtime.modules import Forgets

L2WARP = 1e-4


def kept_tokens(hidden: Tensor, logits_to_keep: int | Tensor, documents: Documents) -> Tensor:
    """The hidden states whose logits are asked for."""
    if isinstance(logits_to_keep, Tensor):
        return hidden[:, logits_to_keep]
    length, real = hidden.shape[1], documents.real
    if logits_to_keep == 0 or real is None or length == 1:
        return hidden[:, -logits_to_keep:]
    # `generate` reads the last column, so padding stands in for the real token before it.
    latest = (real.to(hidden.device) * torch.arange(length, device=hidden.device)).cummax(1).values[:, -logits_to_keep:]
    return hidden.take_along_dim(latest[..., None], dim=1)


class DeltaForCausalLM(DeltaPreTrainedModel, DeltaGenerationMixin, Forgets):
    decoder_class: ClassVar[type[DeltaModel]]
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: DeltaConfig) -> None:
        super().__init__(config)
        self.model = self.decoder_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: int | Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple:
        """`labels` are shifted here, within each document; the keyword `shift_labels` is not. Both skip -100.

        The loss is the mean over the tokens that count, or their sum over `num_items_in_batch`. With `cp_context` it
        is this rank's part of that: the ranks' losses add up to one process's.
        """
        # Not in the signature: `Trainer` would expect it in every batch that it evaluates.
        targets = kwargs.pop("shift_labels", None)
        kwargs["position_ids"] = position_ids
        documents = documents_in(
            self.config, kwargs, given_inputs(input_ids, inputs_embeds), attention_mask, past_key_values
        )
        context: Any = documents.context
        shifts = targets is None
        if context is not None and not shifts and targets.numel() != context.length:  # Before any collective
            raise ValueError(f"shift_labels must be this rank's {(1, context.length)}, got {tuple(targets.shape)}")
        if shifts and labels is not None:
            targets = documents.targets(labels)
        decoded = self.model(
            input_ids=input_ids,
            documents=documents,
            inputs_embeds=inputs_embeds,
            past_key_values=past_key_values,
            use_cache=use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=True,
            **kwargs,
        )
        hidden, cache = decoded.last_hidden_state, getattr(decoded, CACHE_KEY)
        ranks = 1 if context is None else context.world_size
        if context is not None and targets is not None:
            own = labels if shifts else None
            targets, num_items_in_batch = across_ranks(targets, own, num_items_in_batch, context, hidden)

        loss = logits = None
        if targets is None or not (self.training and self.config.fuse_linear_cross_entropy):
            logits = self.lm_head(kept_tokens(hidden, logits_to_keep, documents))
        if targets is not None and hasattr(self, "_loss_function"):  # The user has set `loss_function`.
            if logits is None:
                raise ValueError("a custom loss_function needs the logits: turn fuse_linear_cross_entropy off")
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=self.config.vocab_size,
                shift_labels=targets,
                num_items_in_batch=num_items_in_batch,
            )
        elif targets is not None:
            loss = self._loss(hidden, logits, targets, num_items_in_batch, ranks)

        fields: dict[str, Any] = {"loss": loss, "logits": logits, CACHE_KEY: cache}
        output = CausalLMOutputWithPast(**fields, hidden_states=decoded.hidden_states, attentions=decoded.attentions)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def get_compiled_call(self, compile_config: Any) -> Callable:
        """A static cache alone does not ask for `torch.compile`, which would take minutes."""
        return self if compile_config is None else super().get_compiled_call(compile_config)

    def _loss(
        self, hidden: Tensor, logits: Tensor | None, targets: Tensor, count: int | Tensor | None, ranks: int
    ) -> Tensor:
        count = divisor(targets, count)
        # The sum is divided by the count below, and the warp is not to be.
        l2warp = L2WARP / max(targets.numel() * ranks, 1) * count if self.config.use_l2warp else None
        impl = self.config.impl_if(self.config.fuse_cross_entropy)
        if logits is not None and logits.shape[:2].numel() == targets.numel():
            total = cross_entropy(logits, targets, l2warp, impl)
        elif hidden.shape[:2].numel() == targets.numel():
            total = linear_cross_entropy(self.lm_head, hidden, targets, self.config.vocab_size, l2warp, impl)
        else:
            raise ValueError(f"shift_labels must be {tuple(hidden.shape[:2])}, got {tuple(targets.shape)}")
        return divided(total, targets, count)

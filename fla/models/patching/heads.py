"""The forwards of the models around a patched decoder: a causal LM with its loss, and a sequence classifier."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fla.models.classification import score_documents
from fla.models.decoder import CACHE_KEY
from fla.models.patching.classes import call_unpatched, foreign_methods, named_arguments
from fla.models.patching.decoder import cache_of, documents_of, inputs_of
from fla.models.patching.families import is_stock
from fla.models.patching.late import Head, LateCache, LateLogits, with_late_fields
from fla.modules.loss import across_ranks, cross_entropy, divided, linear_cross_entropy, scored_tokens
from fla.modules.projection import Linear, snapshot_linear
from fla.runtime.modules import has_hooks, has_peft_hooks, shallow_copy
from fla.runtime.tracing import is_eager
from fla.utils import autocast_dtype

TOKENS_AT_ONCE = 2048  # With fewer, adding up the gradient of a large vocabulary's head takes longer than finding it.


def classifier_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    call = named_arguments(model, args, kwargs)
    return score_documents(model, documents_of(call), call)


def causal_lm_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    call = named_arguments(model, args, kwargs)
    if (labels := call.get("labels")) is None:
        return call_unpatched(model, call)
    call["documents"] = documents = documents_of(call)
    given, count, context = call.get("shift_labels"), call.get("num_items_in_batch"), documents.context
    targets = documents.targets(labels) if given is None else given
    if given is None and documents.offsets is not None:
        call["labels"] = targets.roll(1, 1)  # Any other loss shifts them along whole rows.
    if context is not None:
        if call.get("output_router_logits", getattr(model.config.get_text_config(), "output_router_logits", False)):
            raise ValueError("with cp_context, each rank would add the experts' auxiliary loss: give no labels")
        targets, count = across_ranks(targets, labels if given is None else None, count, context, inputs_of(call))
        call |= {"shift_labels": targets, "num_items_in_batch": count}
    if not takes_our_loss(model, call):
        return call_unpatched(model, call)

    impl, head, twin = model.fla_patch.impl, snapshot_linear(model.lm_head), shallow_copy(model)
    if not (model.training and torch.is_grad_enabled() and can_slice(head, model)):
        twin.loss_function = lambda logits, *_, **__: divided(
            cross_entropy(logits, targets, None, impl), targets, count
        )
        return call_unpatched(twin, call)

    def loss_function(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        if not any(logits is hidden for hidden in read):
            raise RuntimeError(f"{type(model).__name__} changes its head's result, which fla's loss does not know")
        (hidden, kept), vocab_size = scored(logits), model.config.get_text_config().vocab_size
        return divided(linear_cross_entropy(head, hidden, kept, vocab_size, None, impl, least), targets, count)

    # transformers' own forward runs on a model without a head, so that what it takes for logits are the hidden states.
    read: list[Tensor] = []
    least = TOKENS_AT_ONCE if type(head) is not Linear or head.is_trained() else TOKENS_AT_ONCE // 2
    scored, twin.loss_function = scored_tokens(targets), loss_function
    vars(twin)["lm_head"] = lambda hidden: read.append(hidden) or hidden  # type: ignore[func-returns-value]
    is_sharded, decoder = is_fsdp_managed_module(model), model.get_decoder()
    is_unasked = call.get("use_cache") is None and cache_of(call) is None and decoder.config.use_cache
    has_none = documents.offsets is not None or decoder.gradient_checkpointing
    is_unasked = is_unasked and not (has_none or is_sharded or is_deepspeed_zero3_enabled())
    output = call_unpatched(twin, call | {"use_cache": False} if is_unasked else call)
    logits = LateLogits(Head(head, output.logits, output.loss, is_sharded), autocast_dtype(output.logits))
    if not is_unasked:
        return with_late_fields(output, logits=logits)
    again = call | {"labels": None, "use_cache": True, "logits_to_keep": 1}
    cache = LateCache(lambda: call_unpatched(model, again)[CACHE_KEY], [inputs_of(call), *model.parameters()])
    return with_late_fields(output, logits=logits, **{CACHE_KEY: cache})


def takes_our_loss(model: Any, call: dict[str, Any]) -> bool:
    """Not if the caller or another library has a loss of their own, or a compiler will fuse transformers'."""
    stock = next(filter(is_stock, type(model).__mro__[1:]))
    has_other = "own_forward" in vars(model) or hasattr(model, "_loss_function") or "ignore_index" in call
    keeps_all = isinstance(kept := call.get("logits_to_keep", 0), int) and not kept
    as_dict = model.config.return_dict if call.get("return_dict") is None else call["return_dict"]
    is_plain = keeps_all and as_dict and not has_other and is_eager(inputs_of(call))
    return is_plain and not foreign_methods(model, stock, ["forward"])


def can_slice(head: Any, model: Any) -> bool:
    """A head that gathers its own weights must be called equally often on every rank, and some adapters go by rows."""
    if type(head) is Linear:
        return True
    is_sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
    may_gather = torch.distributed.is_initialized() and has_hooks(head)
    return not (is_sharded or may_gather or has_peft_hooks(head))

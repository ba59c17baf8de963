"""The decoder with transformers' heads for classifying sequences and tokens."""

import functools
import inspect
from typing import Any

from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from fla.layers.documents import Documents
from fla.models.decoder import CACHE_KEY, DeltaPreTrainedModel, documents_in, given_inputs


def score_documents(model: Any, documents: Documents, call: dict[str, Any]) -> Any:
    """The forward of a sequence classifier, ours or a patched one: a score for each document, from its last token.

    As in transformers, that is the last one that is not the pad token, which may be the end token too.
    """
    labels, as_dict, ids = call.pop("labels", None), call.pop("return_dict", None), call.get("input_ids")
    decoded = model.base_model(**call | {"documents": documents, "return_dict": True})
    pad = model.config.get_text_config().pad_token_id
    if pad is None and call.get("attention_mask") is None and documents.offsets is None and documents.shape[0] > 1:
        raise ValueError("to find the end of each row, give an attention_mask or set the config's pad_token_id")
    scores = model.score(decoded[0])
    last = documents.last_tokens(None if pad is None or ids is None else ids != pad)
    loss, logits = None, scores.flatten(0, 1)[last.to(scores.device)]
    if labels is not None:
        if len(labels := labels.flatten() if labels.numel() == len(logits) else labels) != len(logits):
            raise ValueError(
                f"labels must have an entry for each of {len(logits)} documents, got {tuple(labels.shape)}"
            )
        loss = model.loss_function(logits=scores, labels=labels, pooled_logits=logits, config=model.config)
    rest = {name: getattr(decoded, name, None) for name in (CACHE_KEY, "hidden_states", "attentions")}
    output = SequenceClassifierOutputWithPast(loss=loss, logits=logits, **rest)
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def check_whole_rows(model: DeltaPreTrainedModel, call: dict[str, Any]) -> None:
    """These heads would take one rank's tokens for all of a row."""
    if call.get("cp_context") is not None:
        raise ValueError(f"{type(model).__name__} takes no cp_context: give each rank whole rows")


class DeltaForSequenceClassification(GenericForSequenceClassification, DeltaPreTrainedModel):
    @functools.wraps(GenericForSequenceClassification.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(inspect.signature(self.forward).parameters, args, strict=False)) | kwargs
        check_whole_rows(self, call)
        inputs, mask = given_inputs(call.get("input_ids"), call.get("inputs_embeds")), call.get("attention_mask")
        documents = documents_in(self.config, call, inputs, mask, call.get("past_key_values"))
        return score_documents(self, documents, call)


class DeltaForTokenClassification(GenericForTokenClassification, DeltaPreTrainedModel):
    @functools.wraps(GenericForTokenClassification.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        check_whole_rows(self, kwargs)
        return super().forward(*args, **kwargs)

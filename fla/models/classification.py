"""The decoder with transformers' own heads for classifying sequences and tokens."""

import functools
from collections.abc import Callable
from typing import Any

from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification

from fla.models.decoder import DeltaPreTrainedModel


def on_whole_rows(forward: Callable) -> Any:
    """These heads would take one rank's tokens for all of a row."""

    @functools.wraps(forward)
    def checked(model: DeltaPreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cp_context") is not None:
            raise ValueError(f"{type(model).__name__} takes no cp_context: give each rank whole rows")
        return forward(model, *args, **kwargs)

    return checked


class DeltaForSequenceClassification(GenericForSequenceClassification, DeltaPreTrainedModel):
    forward = on_whole_rows(GenericForSequenceClassification.forward)


class DeltaForTokenClassification(GenericForTokenClassification, DeltaPreTrainedModel):
    forward = on_whole_rows(GenericForTokenClassification.forward)

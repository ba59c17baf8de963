"""Chooses the tokenizer that goes with a model."""

from transformers import PreTrainedTokenizerBase

from fla.data.tokenizer import document_marks, load_tokenizer, vocabulary_size
from fla.models.contract.configs import Vocabulary
from fla.models.contract.loading import saved_config


def choose_tokenizer(name: str | None, model: str | None) -> PreTrainedTokenizerBase:
    """The saved model's own, which `name` must agree with; or else the one named; or else bytes."""
    if model is None:
        return load_tokenizer(name)
    saved_config(model)
    try:
        own = load_tokenizer(model)
    except ValueError as error:
        if name is None:
            raise ValueError(f"{model} has no tokenizer; name the one it used with --tokenizer") from error
        return load_tokenizer(name)
    if name is not None and load_tokenizer(name).get_vocab() != own.get_vocab():
        raise ValueError(f"tokenizer {name} is not the one that {model} was trained with")
    return own


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    return Vocabulary(vocabulary_size(tokenizer), *document_marks(tokenizer))

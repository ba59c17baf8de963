"""The byte tokenizer: ids 0 to 255 are UTF-8 bytes, and one more id parts documents."""

from collections.abc import Iterable

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

SEPARATOR = "<|endoftext|>"
SEPARATOR_ID = 256


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """A stock tokenizer, so that `AutoTokenizer` loads it with no code of ours."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([SEPARATOR])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=SEPARATOR,
        eos_token=SEPARATOR,
        pad_token=SEPARATOR,
        padding_side="left",
        # Text that spells the separator is still text, as it is in `encode_documents`.
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def encode_documents(documents: Iterable[str]) -> np.ndarray:
    """The ids that `byte_tokenizer` gives, with a separator before each document, at the speed of a copy."""
    separator = np.array([SEPARATOR_ID], np.uint16)
    return np.concatenate([ids for text in documents for ids in (separator, np.frombuffer(text.encode(), np.uint8))])

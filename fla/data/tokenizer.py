"""The byte tokenizer, and what the trainer needs to know of any other."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

BYTES = "bytes"
SEPARATOR = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ': ' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Ids 0 to 255 are UTF-8 bytes, and 256 parts documents. `AutoTokenizer` loads it with no code of ours."""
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
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def load_tokenizer(name: str | None) -> PreTrainedTokenizerBase:
    """A folder's or a hub model's tokenizer. None or "bytes": the byte tokenizer."""
    if name in (None, BYTES):
        return byte_tokenizer()
    path = Path(str(name)).expanduser()
    try:
        tokenizer = AutoTokenizer.from_pretrained(path if path.exists() else name)
    except Exception as error:  # The hub, transformers and tokenizers each have their own.
        kind = "a folder that holds one" if path.exists() else "a folder, and did not load as a hub name"
        raise ValueError(f"the tokenizer {name!r} is not {kind}: {error}") from error
    # Given only a model's config, transformers builds that model's tokenizer with an empty vocabulary.
    if not tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens):
        raise ValueError(f"the tokenizer {name!r} has no vocabulary")
    if is_bytes(tokenizer):  # Version 0.7 saved it so that no text gave the separator, not even a prompt's.
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = False
    return tokenizer


def document_marks(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """The id that goes before a document, and the id that its last token predicts."""
    starts = [mark for mark in (tokenizer.bos_token_id, tokenizer.cls_token_id) if mark is not None]
    ends = [mark for mark in (tokenizer.eos_token_id, tokenizer.sep_token_id) if mark is not None]
    if not starts and not ends:
        raise ValueError("the tokenizer has no bos or eos token to mark a document with; save it with an eos_token")
    return (starts + ends)[0], (ends + starts)[0]


def to_publish(tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> PreTrainedTokenizerBase:
    """A copy that can pad, and that truncates at this model's limit and not at that of the model it came from."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = max_length or VERY_LARGE_INTEGER
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(document_marks(tokenizer)[1])
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # As `generate` needs it
    return tokenizer


def chat_marks(tokenizer: PreTrainedTokenizerBase) -> tuple[set[int], set[int]]:
    """The start and end tokens that part a chat's turns and not documents, and the tokens that only a chat has."""
    if not tokenizer.chat_template:
        return set(), set()
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    try:
        ids = tokenizer.encode(str(tokenizer.apply_chat_template(turns, tokenize=False)), add_special_tokens=False)
    except Exception as error:  # A template is a program.
        raise ValueError(f"token ids are cut by the tokenizer's chat template, which fails: {error}") from error
    start, end = document_marks(tokenizer)
    in_turns = {end} if end in ids and end != tokenizer.bos_token_id else set()
    in_turns |= {start} if start != end and ids.count(start) >= len(turns) else set()
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return in_turns, (special & set(ids)) - {end, tokenizer.unk_token_id} - ({start} - in_turns)


def is_bytes(tokenizer: PreTrainedTokenizerBase) -> bool:
    """With the byte tokenizer a corpus becomes its bytes, even where it spells the separator."""
    return len(tokenizer) == 257 and _rules(tokenizer) == _rules(byte_tokenizer())


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Equal for two tokenizers only if they give a corpus the same ids. A saved copy has that of its original."""
    splits = is_bytes(tokenizer) or tokenizer.split_special_tokens
    text = json.dumps([_rules(tokenizer), splits, document_marks(tokenizer)], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _rules(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        parts = json.loads(backend.to_str())
        return [parts[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
    settings = {name: value for name, value in tokenizer.init_kwargs.items() if name != "name_or_path"}
    return [type(tokenizer).__name__, settings, tokenizer.get_vocab()]


def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    """The rows that an embedding needs. That is more than `len(tokenizer)` if the ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1

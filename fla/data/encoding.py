"""Tokenizes a stream of documents, on all cores and in bounded memory."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fla.data.sources import Document, TokenIds
from fla.data.tokenizer import document_marks, is_bytes, vocabulary_size

logger = logging.getLogger(__name__)

PIECE = 2**13  # characters that one core takes at a time
_BATCH = 2**21  # characters in the pieces that are tokenized together
# Where to cut, best first: tokens do not reach from a word across a space, and seldom into punctuation.
_CUTS = (re.compile(r"(?s).*\w(?= \S)"), re.compile(r"(?s).*[^\W_](?=[^\w'])"))


class Piece(NamedTuple):
    """Part of a document."""

    text: str
    before: str  # the character before it; none at the document's start


Encoded = Iterator[tuple[Piece, np.ndarray]]


def encode(tokenizer: PreTrainedTokenizerBase, documents: Iterable[Document], spell: bool = True) -> Encoded:
    """Each piece of each document, and its ids. No special token is added.

    Documents that come as ids are decoded for their text only if `spell` is true.
    """
    parts = (part for document in documents for part in _cut(document))
    for kind, run in itertools.groupby(parts, type):
        if kind is TokenIds:
            yield from _checked_ids(tokenizer, run, spell)
        else:
            yield from _tokenized(tokenizer, run)


def _checked_ids(tokenizer: PreTrainedTokenizerBase, records: Iterator[Any], spell: bool) -> Encoded:
    """A record may be packed or padded, so each stretch between start, end and padding tokens is a document."""
    largest, (start, end) = vocabulary_size(tokenizer) - 1, document_marks(tokenizer)
    padding = end if tokenizer.pad_token_id in (None, tokenizer.unk_token_id) else tokenizer.pad_token_id
    for ids, where in records:
        if len(outside := ids[(ids < 0) | (ids > largest)]):
            raise ValueError(
                f"{where}: the token id {outside[0]} is not among the tokenizer's, 0 to {largest}; "
                "name the one that made the ids with --tokenizer"
            )
        is_text = (ids != start) & (ids != end) & (ids != padding)
        for first, last in np.flatnonzero(np.diff(is_text, prepend=False, append=False)).reshape(-1, 2):
            part = ids[first:last].astype(np.uint32)
            text = tokenizer.decode(part.tolist(), clean_up_tokenization_spaces=False) if spell else ""
            yield Piece(str(text), ""), part


def _tokenized(tokenizer: PreTrainedTokenizerBase, pieces: Iterator[Any]) -> Encoded:
    if is_bytes(tokenizer):
        yield from ((piece, np.frombuffer(piece.text.encode(), np.uint8)) for piece in pieces)
        return

    unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
    (start, end), unknown_count, mark_count = document_marks(tokenizer), 0, 0
    # The tokenizer's own threads work on one batch while this one reads the next.
    pool = ThreadPoolExecutor(1)
    try:
        batch = _take_batch(pieces)
        while batch:
            job, following = pool.submit(_encode_batch, tokenizer, batch), _take_batch(pieces)
            for piece, ids in zip(batch, job.result(), strict=True):
                unknown_count += 0 if unknown is None else int((ids == unknown).sum())
                mark_count += int(((ids == start) | (ids == end)).sum())
                yield piece, ids
            batch = following
    finally:  # The reader may stop early.
        pool.shutdown()
        if unknown_count:
            logger.warning(
                "the tokenizer cannot spell all the text: %d tokens are %s", unknown_count, tokenizer.unk_token
            )
        if mark_count:
            logger.warning(
                "the text spells a start or end token %d time(s). That gives the token, but parts no documents: "
                "for that, use a file or a record for each",
                mark_count,
            )


def _cut(document: Document) -> Iterator[Piece | TokenIds]:
    """The cuts depend on the text alone, not on its blocks."""
    text = before = ""
    for block in document:
        if isinstance(block, TokenIds):
            yield block
            return
        text, start = text + block, 0
        while len(text) - start > PIECE:
            matches = (pattern.match(text, start, start + PIECE) for pattern in _CUTS)
            end = next((match.end() for match in matches if match), start + PIECE)
            yield Piece(text[start:end], before)
            start, before = end, text[end - 1]
        text = text[start:]
    yield Piece(text, before)


def _take_batch(pieces: Iterator[Piece]) -> list[Piece]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + 64) >= _BATCH:  # Even the shortest piece takes memory.
            break
    return batch


def _encode_batch(tokenizer: PreTrainedTokenizerBase, batch: list[Piece]) -> list[np.ndarray]:
    def tokenize(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids

    # Many tokenizers put a space before a text. A character before the piece takes it, and is then removed:
    # the document's own or, if that merges with the piece, one that seldom merges with anything.
    characters = sorted({piece.before for piece in batch} | {"\n", "0", ""})
    leads = dict(zip(characters, tokenize(characters), strict=True))
    encoded = []
    for piece, ids in zip(batch, tokenize([piece.before + piece.text for piece in batch]), strict=True):
        lead, others = leads[piece.before], iter(("\n", "0", ""))
        while ids[: len(lead)] != lead:
            character = next(others)
            lead, (ids,) = leads[character], tokenize([character + piece.text])
        encoded.append(np.array(ids[len(lead) :], np.uint32))
    return encoded

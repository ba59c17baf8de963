"""Tokenizes a stream of documents, on all cores and in bounded memory."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fla.data.sources import RULES, Document, TokenIds
from fla.data.tokenizer import chat_marks, document_marks, is_bytes, vocabulary_size

logger = logging.getLogger(__name__)

PIECE = 2**13  # characters that one core takes at a time
_BATCH = 2**21  # characters in the pieces that are tokenized together
# Where to cut, best first: tokens do not reach from a word across a space, and seldom into punctuation.
_CUTS = (re.compile(r"(?s).*\w(?= \S)"), re.compile(r"(?s).*[^\W_](?=[^\w'])"))


class Piece(NamedTuple):
    """Part of a document."""

    text: str
    before: str  # the character before it; none at the document's start
    locate: Callable[[int], int] = int  # Once it is tokenized: the number of its tokens before one of its characters


Encoded = Iterator[tuple[Piece, np.ndarray]]


def encode(tokenizer: PreTrainedTokenizerBase, documents: Iterable[Document], rules: int = RULES) -> Encoded:
    """Each piece of each document, and its ids. No special token is added. Documents that come as ids are decoded."""
    parts = (part for document in documents for part in _cut(document))
    for kind, run in itertools.groupby(parts, type):
        if kind is TokenIds:
            yield from _checked_ids(tokenizer, run, rules)
        else:
            yield from _tokenized(tokenizer, run)


def _checked_ids(tokenizer: PreTrainedTokenizerBase, records: Iterator[Any], rules: int) -> Encoded:
    """A record may be packed or padded, so start, end and padding tokens part documents, except within a chat."""
    largest, pad, unknown = vocabulary_size(tokenizer) - 1, tokenizer.pad_token_id, tokenizer.unk_token_id
    marks = {*document_marks(tokenizer), *([] if pad in (None, unknown) else [pad])}
    in_turns, signs = chat_marks(tokenizer) if rules > 2 else (set(), set())
    for ids, where, numbers in records:
        # Padding that is also the unknown token shows only by its place, unless a mask tells.
        at_edges = marks | ({pad} if rules > 2 and numbers is None and pad is not None else set())
        numbers = np.ones(len(ids), int) if numbers is None else numbers
        if len(outside := ids[((ids < 0) | (ids > largest)) & (numbers > 0)]):
            raise ValueError(
                f"{where}: the token id {outside[0]} is not among the tokenizer's, 0 to {largest}; "
                "name the one that made the ids with --tokenizer"
            )
        is_chat = not signs or np.isin(ids, list(signs)).any()
        numbers = numbers * ~np.isin(ids, list(marks - in_turns if is_chat else marks))
        is_edge = np.isin(ids, list(at_edges))
        for first, last in itertools.pairwise(np.flatnonzero(np.diff(numbers, prepend=0, append=0))):
            if numbers[first] and len(kept := np.flatnonzero(~is_edge[first:last])):
                # A chat may open with the start token, as part of its first turn.
                start = 0 if is_chat and ids[first] in in_turns & signs else kept[0]
                part = ids[first + start : first + kept[-1] + 1].astype(np.uint32)
                text = str(tokenizer.decode(part.tolist(), clean_up_tokenization_spaces=False)) if rules > 2 else ""
                yield Piece(text, "", _locator(tokenizer, text)), part


def _locator(
    tokenizer: PreTrainedTokenizerBase, text: str, encoding: Any = None, lead: tuple[int, int] = (0, 0)
) -> Callable[[int], int]:
    """For `Piece.locate`. `lead` counts the characters and the tokens of `text` that come before the piece."""

    def locate(character: int) -> int:
        nonlocal encoding
        if not tokenizer.is_fast:
            return len(_tokenize(tokenizer, [text[: lead[0] + character]]).input_ids[0]) - lead[1]
        encoding = encoding or _tokenize(tokenizer, [text]).encodings[0]
        tokens = map(encoding.char_to_token, range(lead[0] + character, len(text)))  # A space may be in none.
        return next((token for token in tokens if token is not None), len(encoding)) - lead[1]

    return locate


def _bytes_before(text: str, character: int) -> int:
    return len(text[:character].encode())


def _tokenized(tokenizer: PreTrainedTokenizerBase, pieces: Iterator[Any]) -> Encoded:
    if is_bytes(tokenizer):
        for text, before, _ in pieces:
            yield Piece(text, before, functools.partial(_bytes_before, text)), np.frombuffer(text.encode(), np.uint8)
        return

    unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
    (start, end), unknown_count, mark_count = document_marks(tokenizer), 0, 0
    # The tokenizer's own threads work on one batch while this one reads the next.
    pool = ThreadPoolExecutor(1)
    try:
        batch = _take_batch(pieces)
        while batch:
            job, following = pool.submit(_encode_batch, tokenizer, batch), _take_batch(pieces)
            for piece, ids in job.result():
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


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Any:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)


def _encode_batch(tokenizer: PreTrainedTokenizerBase, batch: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
    # Many tokenizers put a space before a text. A character before the piece takes it, and is then removed:
    # the document's own or, if that merges with the piece, one that seldom merges with anything.
    characters = sorted({piece.before for piece in batch} | {"\n", "0", ""})
    leads = dict(zip(characters, _tokenize(tokenizer, characters).input_ids, strict=True))
    encoded, whole = [], _tokenize(tokenizer, [piece.before + piece.text for piece in batch])
    for index, piece in enumerate(batch):
        character, result, others = piece.before, whole, iter(("\n", "0", ""))
        while (ids := result.input_ids[index])[: len(lead := leads[character])] != lead:
            character = next(others)
            result, index = _tokenize(tokenizer, [character + piece.text]), 0
        encoding = result.encodings[index] if result.encodings else None
        locate = _locator(tokenizer, character + piece.text, encoding, (len(character), len(lead)))
        encoded.append((piece._replace(locate=locate), np.array(ids[len(lead) :], np.uint32)))
    return encoded

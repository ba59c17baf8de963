"""Tokens on disk: written once, memory-mapped, and rebuilt when the data or the tokenizer changes."""

import array
import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from fla.cli.atomic import atomic_folder, write_file
from fla.data.encoding import encode
from fla.data.passages import Passages
from fla.data.sources import Source
from fla.data.tokenizer import document_marks, fingerprint, vocabulary_size

logger = logging.getLogger(__name__)

_FORMAT = 2  # Part of a cache's name. Raise it when the same data would give other files.
SHARD_TOKENS = 2**28


class Corpus:
    """The documents in a row, each after its start token.

    `passages` has three rows, in the order of the first: each one's key, its first token and the token after its last.
    """

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / "manifest.json").read_text())
        self.folder, self.version, self.digest = folder, manifest["version"], manifest["digest"]
        self.size, self.end_id, self._shard_size = manifest["tokens"], manifest["end_id"], manifest["shard_tokens"]
        self.origins: set[Path | str] = set()  # what it was read from, as `load_corpus` last found it
        self.commit: str | None = manifest.get("commit")
        for name, digest in manifest.get("tails", {}).items():
            if _tail_digest(folder / name) != digest:
                raise ValueError(f"{name} does not end as it did")
        self.starts = _mapped(folder / "starts.bin", "<i8", manifest["documents"])
        count = manifest.get("passages", 0)  # Older runs have none.
        self.passages = (_mapped(folder / "passages.bin", "<i8", 3 * count) if count else np.empty(0)).reshape(3, count)
        self._shards = [
            _mapped(folder / f"tokens-{index:05}.bin", manifest["dtype"], min(self._shard_size, left))
            for index, left in enumerate(range(self.size, 0, -self._shard_size))
        ]

    def read(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` tokens, and which of them start a document. After the last token comes the first again."""
        ids, is_start, done = np.empty(count, np.int64), np.zeros(count, bool), 0
        while done < count:
            position = (start + done) % self.size
            shard, offset = divmod(position, self._shard_size)
            part = self._shards[shard][offset : offset + count - done]
            first, last = np.searchsorted(self.starts, [position, position + len(part)])
            ids[done : done + len(part)] = part
            is_start[self.starts[first:last] - position + done] = True
            done += len(part)
        return ids, is_start


def _mapped(path: Path, dtype: str, count: int) -> np.ndarray:
    """Unlike numpy's memory map, Arrow's keeps no file open."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype, count)


def load_corpus(
    source: Source, tokenizer: PreTrainedTokenizerBase, max_tokens: int | None = None, known_digest: str | None = None
) -> Corpus:
    """From the cache, if it is current. `known_digest` is that of the run to resume."""
    source = dataclasses.replace(source)  # A copy lists its files anew.
    corpus = _load(source, tokenizer, max_tokens, known_digest)
    if source.on_hub:
        corpus.origins = {"/".join(filter(None, [source.data, source.subset, source.split or "train"]))}
    else:
        corpus.origins = {path.resolve() for path in source.files}
    return corpus


def _load(
    source: Source, tokenizer: PreTrainedTokenizerBase, max_tokens: int | None, known_digest: str | None
) -> Corpus:
    """Each commit of a hub dataset has its own folder: the user could not put back one that the hub has dropped."""
    named = source if source.data is None or source.on_hub else dataclasses.replace(source, data=_absolute(source.data))
    root, options = _cache_root(), [fingerprint(tokenizer), max_tokens]

    def folder_of(revision: str | None) -> Path:
        *fields, is_trained = dataclasses.astuple(dataclasses.replace(named, revision=revision))
        newer = [is_trained, tokenizer.pad_token_id, tokenizer.chat_template] if source.rules > 2 else []
        return root / digest_of([_FORMAT, fields, *options, *newer])

    # Version 0.7 recorded no commit, so a run that it began may have no other way to its tokens.
    first_format = root / digest_of([1, [named.data, named.column, named.subset, named.split], *options])
    old = _open(first_format) if source.rules < 3 and source.revision is None and source.encoding is None else None
    if old and old.digest == known_digest and (source.on_hub or old.version == digest_of(source.version())):
        return old
    folder = folder_of(source.revision)
    if not source.on_hub:
        return _current(folder, source.version(), source, tokenizer, max_tokens)
    if folder.exists():  # Then the revision is a commit.
        return _current(folder, source.revision, source, tokenizer, max_tokens)

    last_seen = folder.with_suffix(".commit")
    try:
        commit = source.version()
    except ConnectionError:
        if not (corpus := _open(folder_of(last_seen.read_text())) if last_seen.exists() else old):
            raise
        logger.warning("the hub did not answer, so %s is used as it was when it was tokenized", source)
        return corpus
    corpus = _current(folder_of(commit), commit, dataclasses.replace(source, revision=commit), tokenizer, max_tokens)
    with filelock.FileLock(folder.with_suffix(".lock")):
        write_file(last_seen, commit)
    return corpus


def _open(folder: Path) -> Corpus | None:
    try:
        return Corpus(folder)
    except (FileNotFoundError, ValueError, KeyError) as error:
        if folder.exists():
            logger.warning("the tokens in %s are damaged (%s), and are not used", folder, error)
        return None


def _current(
    folder: Path, version: Any, source: Source, tokenizer: PreTrainedTokenizerBase, max_tokens: int | None
) -> Corpus:
    """Of several processes the first tokenizes, and the others wait. Old tokens stay until the new ones are whole."""
    with filelock.FileLock(folder.with_suffix(".lock")):
        if (corpus := _open(folder)) and corpus.version == digest_of(version):
            return corpus
        with atomic_folder(folder) as partial:
            manifest = _write(partial, source, tokenizer, max_tokens)
            manifest |= {"data": str(source), "version": digest_of(version), "commit": source.revision}
            manifest["tails"] = {path.name: _tail_digest(path) for path in sorted(partial.iterdir())}
            (partial / "manifest.json").write_text(json.dumps(manifest, indent=2))
        return Corpus(folder)


def _write(folder: Path, source: Source, tokenizer: PreTrainedTokenizerBase, limit: int | None) -> dict[str, Any]:
    start_id, end_id = document_marks(tokenizer)
    mark = np.array([start_id], np.uint32)
    dtype = "<u2" if vocabulary_size(tokenizer) <= 2**16 else "<u4"
    # Of the content, so that a resumed run can tell new text from a file that was only copied or touched.
    token_digest, start_digest = hashlib.sha256(), hashlib.sha256()
    size = documents = 0
    passages, found = Passages(), array.array("q")  # Each one's key and first token
    with contextlib.ExitStack() as stack:
        starts, shard = stack.enter_context(open(folder / "starts.bin", "wb")), None
        bar = stack.enter_context(tqdm(desc="tokenizing", total=limit, unit=" tokens", unit_scale=True, mininterval=1))
        for piece, ids in encode(tokenizer, source.documents(), source.rules):
            if size == limit:
                break
            if is_start := not piece.before:
                starts.write(size.to_bytes(8, "little"))
                start_digest.update(size.to_bytes(8, "little"))
                documents, ids = documents + 1, np.concatenate([mark, ids])
                found.extend(itertools.chain(*passages.end_document(size)))
            found.extend(itertools.chain(*passages.add(piece.text, size + is_start, piece.locate)))
            ids = ids[: None if limit is None else limit - size].astype(dtype)
            token_digest.update(ids.tobytes())
            bar.update(len(ids))
            while len(ids):
                index, offset = divmod(size, SHARD_TOKENS)
                if shard is None or offset == 0:
                    if shard:
                        shard.close()
                    shard = stack.enter_context(open(folder / f"tokens-{index:05}.bin", "wb"))
                part, ids = ids[: SHARD_TOKENS - offset], ids[SHARD_TOKENS - offset :]
                shard.write(part.tobytes())
                size += len(part)
    if not size:
        raise ValueError(f"{source} holds no tokens but those that start, end or pad a document")
    found.extend(itertools.chain(*passages.end_document(size)))
    digest = digest_of([token_digest.hexdigest(), start_digest.hexdigest(), end_id])
    counts = {"tokens": size, "documents": documents, "shard_tokens": SHARD_TOKENS}
    counts["passages"] = _write_passages(folder / "passages.bin", np.frombuffer(found, np.int64).reshape(-1, 2), size)
    return counts | {"dtype": dtype, "end_id": end_id, "digest": digest}


def _write_passages(path: Path, found: np.ndarray, size: int) -> int:
    keys, edges = found[:, 0], np.append(np.minimum.accumulate(found[::-1, 1])[::-1], size).clip(max=size)
    order = np.argsort(keys, kind="stable")
    order = order[(edges[1:] > edges[:-1])[order]]
    with open(path, "wb") as file:
        for row in (keys, edges[:-1], edges[1:]):
            file.write(row[order].astype("<i8").data)
    return len(order)


def _cache_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("FLA_CACHE") or Path(caches, "fla")).expanduser() / "tokens"
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"tokens cannot be kept in {root} ({error.strerror}); set FLA_CACHE to another folder") from None
    return root


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _tail_digest(path: Path) -> str:
    """Shows a copy that was interrupted. Reading all of a large corpus would hold up every start."""
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - 2**16))
        return hashlib.sha256(file.read()).hexdigest()


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]

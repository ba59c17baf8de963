"""Streams the text column of Parquet files and hub datasets. Nothing else imports `datasets`, and this only to read."""

import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from fla.train.data.records import find_column

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's number and value."""
    # datasets takes a path for a glob, and by default reads a whole row group at once.
    pattern = glob.escape(str(path.absolute()))
    return _read(str(path), column, lambda sets: sets.IterableDataset.from_parquet(pattern, batch_size=_ROWS_AT_ONCE))


def read_hub(
    name: str, revision: str | None, subset: str | None, split: str | None, column: str | None
) -> Iterator[tuple[int, Any]]:
    options = {"name": subset, "split": split or "train", "revision": revision, "streaming": True}
    return _read(name, column, lambda sets: sets.load_dataset(name, **options))


def hub_revision(name: str) -> str | None:
    """The dataset's newest commit. Raises a ConnectionError if the hub cannot say."""
    try:
        return huggingface_hub.dataset_info(name, expand=["sha"], timeout=30).sha
    except huggingface_hub.errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"no file found at {name!r}, and the hub shows no dataset of that name; a private one needs `hf auth login`"
        ) from None
    except Exception as error:  # The classes are those of the hub's HTTP library, which changes between releases.
        raise ConnectionError(f"no file found at {name!r}, and the hub did not answer: {error}") from error


def _read(where: str, column: str | None, load: Callable[[Any], Any]) -> Iterator[tuple[int, Any]]:
    import datasets

    row = 0
    try:
        dataset = load(datasets)
        names = tuple(dataset.column_names or next(iter(dataset), ()))
    except Exception as error:  # Each format and file system has its own.
        raise ValueError(f"{where} could not be read: {error}") from error
    name = names[find_column(names, column, where)]
    try:
        for batch in dataset.select_columns(name).iter(_ROWS_AT_ONCE):
            for value in batch[name]:
                row += 1
                yield row, value
    except Exception as error:
        raise ValueError(f"{where}, from row {row + 1} on, could not be read: {error}") from error

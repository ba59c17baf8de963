"""Streams the text column of Parquet files and hub datasets. Nothing else imports `datasets`, and this only to read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import huggingface_hub

from fla.train.data.records import find_column

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's number and value."""
    with open(path, "rb") as file:
        yield from enumerate(_parquet_column(file, str(path), column), 1)


def read_hub(
    name: str, revision: str | None, subset: str | None, split: str | None, column: str | None
) -> Iterator[tuple[int, Any]]:
    return enumerate(_hub_column(name, split or "train", column, name=subset, revision=revision), 1)


def hub_revision(name: str, revision: str | None = None) -> str | None:
    """The commit that a revision names, by default the newest. Raises a ConnectionError if the hub cannot say."""
    try:
        return huggingface_hub.dataset_info(name, revision=revision, expand=["sha"], timeout=30).sha
    except huggingface_hub.errors.RevisionNotFoundError:
        raise ValueError(f"the hub dataset {name} has no revision {revision!r}") from None
    except huggingface_hub.errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"no file found at {name!r}, and the hub shows no dataset of that name; a private one needs `hf auth login`"
        ) from None
    except Exception as error:  # The classes are those of the hub's HTTP library, which changes between releases.
        raise ConnectionError(f"no file found at {name!r}, and the hub did not answer: {error}") from error


def _parquet_column(file: Any, where: str, column: str | None) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with _reading(where):
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # By default it reads a whole row group at once.
        names = tuple(table.schema_arrow.names)
    name = names[find_column(names, column, where)]
    yield from _values((batch.to_pydict() for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[name])), name, where)


def _hub_column(dataset: str, split: str, column: str | None, **options: Any) -> Iterator[Any]:
    import datasets

    urls = []
    with _reading(dataset):
        try:
            rows = datasets.load_dataset(dataset, split=split, streaming=True, **options)
            names = tuple(rows.column_names or next(iter(rows), ()))
        except ValueError as error:
            # datasets wants a type of its own for every column, and has none for Parquet's map and uuid.
            if "datasets dtype equivalent" not in str(error):
                raise
            builder = datasets.load_dataset_builder(dataset, **options)
            if (
                builder.name != "parquet"
                or builder.config.filters
                or not (urls := builder.config.data_files.get(split))
            ):
                raise
    for url in urls:
        with _reading(url):
            file = fsspec.open(url).open()
        with file:
            yield from _parquet_column(file, url, column)
    if not urls:
        name = names[find_column(names, column, dataset)]
        yield from _values(rows.select_columns(name).iter(_ROWS_AT_ONCE), name, dataset)


def _values(batches: Iterator[Any], name: str, where: str) -> Iterator[Any]:
    done = 0
    while True:
        with _reading(f"{where}, from row {done + 1} on,"):
            if (batch := next(batches, None)) is None:
                return
        yield from batch[name]
        done += len(batch[name])


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each format and file system has its own.
        raise ValueError(f"{where} could not be read: {error}") from error

"""Streams one column of Parquet files, Arrow files and hub datasets. Only the last need `datasets`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import huggingface_hub
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from fla.data.records import Records, find_column
from fla.data.text import decompressed

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, column: str | None, encoding: str | None) -> Records:
    with open(path, "rb") as file, decompressed(path) as unpacked:
        # In pandas' name .parquet.gzip, the ending tells how the pages inside are compressed.
        yield from _rows(str(path), _parquet_column(file if file.peek(4)[:4] == b"PAR1" else unpacked, column))


def read_arrow(path: Path, column: str | None, encoding: str | None) -> Records:
    with decompressed(path) as file:
        yield from _rows(str(path), _arrow_column(file, column))


def read_hub(name: str, revision: str | None, subset: str | None, split: str | None, column: str | None) -> Records:
    return _rows(name, _hub_column(name, split or "train", column, name=subset, revision=revision))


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


def _rows(where: str, batches: Iterator[Iterable[Any]]) -> Records:
    row = 0
    try:
        for batch in batches:
            if isinstance(batch, pa.Array):  # Token ids come as arrays, which is far faster than as lists.
                batch = batch.to_numpy(zero_copy_only=False) if batch.type.num_fields else batch.to_pylist()
            for value in batch:
                yield f"{where}, row {(row := row + 1)}", value
    except Exception as error:  # Each format and file system has its own.
        raise ValueError(f"{where}{f', from row {row + 1} on,' if row else ''} could not be read: {error}") from error


def _parquet_column(file: Any, column: str | None) -> Iterator[pa.Array]:
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # By default it reads a whole row group at once.
    name = (names := tuple(table.schema_arrow.names))[find_column(names, column)]
    yield from (batch[name] for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[name]))


def _arrow_column(file: Any, column: str | None) -> Iterator[pa.Array]:
    reader = batches = (pa.ipc.open_file if file.peek(6)[:6] == b"ARROW1" else pa.ipc.open_stream)(file)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        batches = map(reader.get_batch, range(reader.num_record_batches))
    index = find_column(tuple(reader.schema.names), column)
    yield from (batch[index] for batch in batches)


def _hub_column(dataset: str, split: str, column: str | None, **options: Any) -> Iterator[Iterable[Any]]:
    import datasets

    try:
        rows = datasets.load_dataset(dataset, split=split, streaming=True, **options)
        names = tuple(rows.column_names or next(iter(rows), ()))
    except ValueError as error:
        # datasets wants a type of its own for every column, and has none for Parquet's map and uuid.
        builder = "datasets dtype equivalent" in str(error) and datasets.load_dataset_builder(dataset, **options)
        if not builder or builder.name != "parquet" or builder.config.filters or split not in builder.config.data_files:
            raise
        for url in builder.config.data_files[split]:
            with fsspec.open(url) as file:
                yield from _parquet_column(file, column)
    else:
        name = names[find_column(names, column)]
        yield from (batch[name] for batch in rows.select_columns(name).iter(_ROWS_AT_ONCE))

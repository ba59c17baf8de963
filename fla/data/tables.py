"""Streams the text or token ids of Parquet files, Arrow files and hub datasets. Only the last need `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import huggingface_hub
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from fla.data.files import suffix
from fla.data.records import Options, Records, wanted_columns
from fla.data.text import decompressed

_ROWS_AT_ONCE = 256

Batches = Iterator[dict[str, Any]]  # Columns, by name


def read_table(path: Path, options: Options) -> Records:
    """The name is kept from xopen: in .parquet.gz, it may only tell how the pages inside are compressed."""
    columns = _arrow_columns if suffix(path) == ".arrow" else _parquet_columns
    with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        yield from _rows(str(path), columns(decompressed(file, options.strict), options))


def read_hub(name: str, revision: str | None, subset: str | None, split: str | None, options: Options) -> Records:
    """With no `split`, the dataset's only one."""
    return _rows(name, _hub_columns(name, split, options, name=subset, revision=revision))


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


def _rows(where: str, batches: Batches) -> Records:
    row = 0
    try:
        for batch in batches:
            for values in zip(*map(_values, batch.values()), strict=True):
                yield f"{where}, row {(row := row + 1)}", dict(zip(batch, values, strict=True))
    except Exception as error:  # Each format and file system has its own.
        raise ValueError(f"{where}{f', from row {row + 1} on,' if row else ''} could not be read: {error}") from error


def _values(column: Any) -> Any:
    if not isinstance(column, pa.Array):
        return column
    return column.to_numpy(zero_copy_only=False) if column.type.num_fields else column.to_pylist()  # Lists are slow.


def _parquet_columns(file: Any, options: Options) -> Batches:
    # By default it reads a whole row group at once.
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=options.strict)
    names = wanted_columns(tuple(table.schema_arrow.names), options)
    yield from ({name: batch[name] for name in names} for batch in table.iter_batches(_ROWS_AT_ONCE, columns=names))


def _arrow_columns(file: Any, options: Options) -> Batches:
    reader = batches = (pa.ipc.open_file if file.peek(6)[:6] == b"ARROW1" else pa.ipc.open_stream)(file)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        batches = map(reader.get_batch, range(reader.num_record_batches))
    names = wanted_columns(tuple(reader.schema.names), options)
    yield from ({name: batch[name] for name in names} for batch in batches)
    if options.strict and batches is reader and file.read(1):  # Zeros, as a failed download leaves, end a stream.
        raise ValueError("its rows end before the file does, so it is damaged or was joined from several")


def _hub_columns(dataset: str, split: str | None, options: Options, **which: Any) -> Batches:
    import datasets

    if split is None:
        split, *others = map(str, datasets.load_dataset_builder(dataset, **which).config.data_files or ["train"])
        if others:
            raise ValueError(f"it has the splits {', '.join([split, *others])}; name the one to score with --split")
    try:
        rows = datasets.load_dataset(dataset, split=split, streaming=True, **which)
        names = tuple(rows.column_names or next(iter(rows), ()))
    except ValueError as error:
        # datasets wants a type of its own for every column, and has none for Parquet's map and uuid.
        builder = "datasets dtype equivalent" in str(error) and datasets.load_dataset_builder(dataset, **which)
        if not builder or builder.name != "parquet" or builder.config.filters or split not in builder.config.data_files:
            raise
        for url in builder.config.data_files[split]:
            with fsspec.open(url) as file:
                yield from _parquet_columns(file, options)
    else:
        wanted = wanted_columns(names, options)
        yield from ({name: batch[name] for name in wanted} for batch in rows.select_columns(wanted).iter(_ROWS_AT_ONCE))

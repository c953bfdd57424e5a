"""Parquet files, Arrow files and Arrow tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset

from interp.errors import InputError, first_line
from interp.inputs.cells import are_whole_with_gaps, with_integers, without_filler
from interp.text import Row

_N_ROWS_AT_ONCE = 256
"""Few, since a row may hold an image."""
_FILE_MAGIC = b"ARROW1"


def read_parquet(path: Path) -> Iterator[Row]:
    with _reading(path):
        yield from _rows(pyarrow.dataset.dataset(path, format="parquet"), f"{path.name} row")


def read_arrow(path: Path) -> Iterator[Row]:
    """Arrow's file format, which Feather is, or its stream format, which `datasets` writes."""
    with _reading(path), pa.memory_map(str(path)) as file:
        is_stream = file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        yield from table_rows(reader.read_all(), f"{path.name} row")


def table_rows(table: pa.Table, origin: str) -> Iterator[Row]:
    """Each row's origin is `origin` and its number, from 0."""
    return _rows(pyarrow.dataset.dataset(table), origin)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None


def _rows(data: pyarrow.dataset.Dataset, origin: str) -> Iterator[Row]:
    if len(set(data.schema.names)) < len(data.schema.names):
        raise InputError("The table has two columns of the same name. Rename one.")
    floats = [column.name for column in data.schema if pa.types.is_floating(column.type)]
    numbers = data.to_table(columns=floats)
    whole = {name for name in floats if are_whole_with_gaps(numbers[name].to_pylist())}
    # pandas saves an index that has no name as a column.
    names = [name for name in data.schema.names if not name.startswith("__index_level_")]
    batches = data.to_batches(columns=names, batch_size=_N_ROWS_AT_ONCE, use_threads=False)
    rows = (
        row for batch in batches for row in _in_decimals(batch).to_pylist(maps_as_pydicts="strict")
    )
    for index, row in enumerate(rows):
        cells = {name: without_filler(cell) for name, cell in row.items()}
        yield Row(f"{origin} {index}", with_integers(cells, whole))


def _in_decimals(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A float32's 0.1 stays 0.1, and does not become 0.10000000149011612."""
    for index, column in enumerate(batch.schema):
        if pa.types.is_float32(column.type):
            widened = batch[index].cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, column.name, widened)
    return batch

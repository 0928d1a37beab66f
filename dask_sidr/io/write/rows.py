"""Writes a Dataset as the rows of a Parquet or CSV file, a batch at a time, with Arrow."""

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xarray as xr
from dask.array.core import normalize_chunks

from dask_sidr.compat.dask import slices_from_chunks
from dask_sidr.compat.distributed import machine_size

Box = Mapping[Hashable, slice]
T = TypeVar("T")

_BATCH_ROWS = 2**18
# Each thread holds a batch, which is tens of megabytes as text.
_THREADS = min(machine_size()[0], 4)
# A spreadsheet takes text that begins so for a formula, even if it is in quotes.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_DATE_UNITS = ("D", "s", "ms", "us", "ns")


def write_rows(table: xr.Dataset, path: Path, is_csv: bool) -> None:
    """Write a Dataset to a CSV or Parquet file, with a row for each cell in row-major order.

    The columns are the dimensions' coordinates, the other coordinates, and the data variables.
    """
    sizes = {dim: n for array in table.values() for dim, n in array.sizes.items()} | {**table.sizes}
    names = [*(dim for dim in sizes if dim in table.variables), *table.coords, *table.data_vars]
    columns = {name: _plain(table.variables[name]) for name in names}
    if is_csv:
        _write_csv(columns, sizes, path)
    else:
        _write_parquet(columns, sizes, table.attrs, path)


def _write_parquet(
    columns: Mapping[Hashable, xr.Variable],
    sizes: Mapping[Hashable, int],
    attrs: Mapping[Hashable, object],
    path: Path,
) -> None:
    """Write variables as the columns of a Parquet file, broadcast to the dimensions in ``sizes``.

    Their attributes, and the table's ``attrs``, are stored as metadata.
    """
    names, convert = [_text(name, False) for name in columns], partial(_as_arrow, is_csv=False)

    def rows(box: Box) -> pa.RecordBatch:
        """Return an Arrow batch with a row for each cell in ``box``, a slice for each dimension."""
        return pa.record_batch([_column(v, box, sizes, convert) for v in columns.values()], names)

    batches = _in_threads(rows, _boxes(sizes))
    first = next(batches)
    pairs = zip(first.schema, columns.values(), strict=True)
    fields = [field.with_metadata(_metadata(column.attrs)) for field, column in pairs]
    schema = pa.schema(fields, _metadata(attrs))
    with pyarrow.parquet.ParquetWriter(
        path, schema, compression="zstd", write_page_checksum=True
    ) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _write_csv(
    columns: Mapping[Hashable, xr.Variable], sizes: Mapping[Hashable, int], path: Path
) -> None:
    """Write variables as the columns of a CSV file, broadcast to the dimensions in ``sizes``.

    Arrow's own writer would format a coordinate's label again for every row.
    """
    dates = {name: _date_dtype(v) for name, v in columns.items() if v.dtype.kind == "M"}
    ends = [*[","] * (len(columns) - 1), "\n"]
    formats = [partial(_fields, dates.get(n), end) for n, end in zip(columns, ends, strict=True)]

    def lines(box: Box) -> pa.Buffer:
        """Return CSV text with a line for each cell in ``box``, a slice for each dimension."""
        pairs = zip(columns.values(), formats, strict=True)
        text = pc.binary_join_element_wise(*(_column(v, box, sizes, f) for v, f in pairs), "")
        return text.buffers()[2][: pc.sum(pc.binary_length(text), min_count=0).as_py()]

    header = _fields(None, "", np.array([str(name) for name in columns], object)).to_pylist()
    with open(path, "wb") as file:
        file.write(f"{','.join(header)}\n".encode())
        file.writelines(_in_threads(lines, _boxes(sizes)))


def _fields(dtype: str | None, end: str, values: np.ndarray) -> pa.Array:
    """Return values as CSV fields that each end in ``end``, cast first to ``dtype`` if given."""
    array = _as_arrow(values.astype(dtype or values.dtype, copy=False), is_csv=True)
    if pa.types.is_string(array.type):
        array = pc.binary_join_element_wise('"', pc.replace_substring(array, '"', '""'), '"', "")
    return pc.binary_join_element_wise(array.cast(pa.string()), end, "", null_handling="replace")


def _column(
    column: xr.Variable,
    box: Box,
    sizes: Mapping[Hashable, int],
    convert: Callable[[np.ndarray], pa.Array],
) -> pa.Array:
    """Return one column of a table for the cells in ``box``, as a flat Arrow array.

    The variable is sliced, passed to ``convert``, and then broadcast over the table's dimensions,
    ``sizes``. So a coordinate's label is converted once, and repeated.
    """
    shape = {dim: len(range(sizes[dim])[box[dim]]) for dim in sizes}
    part = column.isel(box, missing_dims="ignore")
    array = convert(part.values.ravel())
    if part.dims == tuple(sizes):
        return array
    places = xr.Variable(part.dims, np.arange(part.size, dtype=np.int32).reshape(part.shape))
    return pc.take(array, places.set_dims(shape).values.ravel(), boundscheck=False)


def _in_threads(make: Callable[[Box], T], boxes: Iterable[Box]) -> Iterator[T]:
    """Yield ``make(box)`` for each of ``boxes``, in order, while threads compute the next few."""
    with ThreadPoolExecutor(_THREADS) as pool:
        due: deque[Future[T]] = deque()
        for box in boxes:
            due.append(pool.submit(make, box))
            if len(due) > _THREADS:
                yield due.popleft().result()
        yield from (future.result() for future in due)


def _plain(column: xr.Variable) -> xr.Variable:
    """Return the column with a NumPy dtype, in place of any extension dtype of pandas.

    Converted batch by batch, such a column could get a different type in each batch.
    """
    if isinstance(column.dtype, np.dtype):
        return column
    return xr.Variable(column.dims, column.values, column.attrs)


def _boxes(sizes: Mapping[Hashable, int]) -> list[Box]:
    """Divide an array with these ``sizes`` into batches of table rows, in row-major order.

    Each batch is a dict with a slice for each dimension. An array without cells gives one empty
    batch, so that the table's columns are still written.
    """
    shape = tuple(sizes.values())
    if not all(shape):
        return [dict.fromkeys(sizes, slice(0))]
    steps = tuple(max(1, _BATCH_ROWS // math.prod(shape[a + 1 :])) for a in range(len(shape)))
    boxes = slices_from_chunks(normalize_chunks(steps, shape))
    return [dict(zip(sizes, box, strict=True)) for box in boxes]


def _date_dtype(column: xr.Variable) -> str:
    """Return the coarsest dtype that holds all of a column's dates, so that they print alike."""
    units = list(_DATE_UNITS)
    for box in _boxes(column.sizes):
        dates = column.isel(box).values
        while not np.array_equal(dates.astype(f"M8[{units[0]}]"), dates, equal_nan=True):
            del units[0]
    return f"M8[{units[0]}]"


def _as_arrow(values: np.ndarray, is_csv: bool) -> pa.Array:
    """Return values as an Arrow array, in which what is missing is null.

    Objects, such as the dates of a model's calendar, become text. So do durations in CSV.
    """
    if values.dtype.kind in "OSUT" or (is_csv and values.dtype.kind == "m"):
        codes, distinct = pd.factorize(
            pd.Index(values) if values.dtype.kind == "m" else values.astype(object)
        )
        texts = pa.array([_text(each, is_csv) for each in distinct], pa.string())
        return texts.take(pa.array(codes, mask=codes < 0))
    dtype = np.dtype("f4") if values.dtype == "f2" else values.dtype.newbyteorder("=")
    return pa.array(values.astype(dtype, copy=False), from_pandas=True)


def _text(value: object, is_csv: bool) -> str:
    """Return a value as text for a table.

    In CSV, text that a spreadsheet would take for a formula gets a leading apostrophe.
    """
    if isinstance(value, pd.Timedelta) and value.days < 0:
        return value.isoformat()  # The usual form begins with a minus.
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    is_formula = _FORMULA.match(text) and not pd.api.types.is_number(value)
    return f"'{text}" if is_csv and is_formula else text


def _metadata(attrs: Mapping[Hashable, object]) -> dict[str, str]:
    """Return attributes as the text that Parquet keeps beside a table or a column."""
    return {str(key): str(value) for key, value in attrs.items()}

"""Writes a Dataset as the rows of a Parquet or CSV file, a batch at a time, with Arrow."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import xarray as xr

_BATCH_ROWS = 2**18
# A spreadsheet takes text that begins so for a formula, even if it is in quotes.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_DATE_UNITS = ("D", "s", "ms", "us", "ns")


def write_rows(table: xr.Dataset, path: Path, is_csv: bool) -> None:
    """Write a row for each cell of ``table``, in row-major order. Its dimensions come first."""
    sizes = {dim: n for array in table.values() for dim, n in array.sizes.items()} | {**table.sizes}
    names = [*(dim for dim in sizes if dim in table.variables), *table.coords, *table.data_vars]
    columns = {name: _plain(table.variables[name]) for name in names}
    dates = {n: _date_dtype(v) for n, v in columns.items() if is_csv and v.dtype.kind == "M"}

    def rows(box: Mapping[Hashable, slice]) -> pa.RecordBatch:
        """Return the rows of the cells in ``box``."""
        shape = {dim: len(range(sizes[dim])[box[dim]]) for dim in sizes}
        arrays = []
        for name, column in columns.items():
            part = column.isel(box, missing_dims="ignore")
            values = part.values.ravel().astype(dates.get(name, part.values.dtype), copy=False)
            # Each label is converted once, and then repeated.
            places = xr.Variable(part.dims, np.arange(part.size).reshape(part.shape))
            arrays.append(_as_arrow(values, is_csv).take(places.set_dims(shape).values.ravel()))
        return pa.record_batch(arrays, [_text(name, is_csv) for name in columns])

    batches = map(rows, _boxes(sizes))
    first = next(batches)
    pairs = zip(first.schema, columns.values(), strict=True)
    fields = [field.with_metadata(_metadata(column.attrs)) for field, column in pairs]
    schema = pa.schema(fields, _metadata(table.attrs))
    with (
        pyarrow.csv.CSVWriter(str(path), schema)
        if is_csv
        else pyarrow.parquet.ParquetWriter(
            path, schema, compression="zstd", write_page_checksum=True
        )
    ) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _plain(column: xr.Variable) -> xr.Variable:
    """Return a column with a NumPy dtype. One of pandas could convert otherwise in each batch."""
    if isinstance(column.dtype, np.dtype):
        return column
    return xr.Variable(column.dims, column.values, column.attrs)


def _boxes(sizes: Mapping[Hashable, int]) -> Iterator[dict[Hashable, slice]]:
    """Yield boxes of at most a batch of cells, in row-major order. There is always one."""
    lengths, axes = list(sizes.values()), []
    if not all(lengths):
        yield dict.fromkeys(sizes, slice(0))
        return
    for axis, length in enumerate(lengths):
        step = max(1, _BATCH_ROWS // math.prod(lengths[axis + 1 :]))
        axes.append([slice(start, start + step) for start in range(0, length, step)])
    for box in itertools.product(*axes):
        yield dict(zip(sizes, box, strict=True))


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
    """Return a value as text. In CSV, an apostrophe keeps a spreadsheet from evaluating it."""
    if isinstance(value, pd.Timedelta) and value.days < 0:
        return value.isoformat()  # The usual form begins with a minus.
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    is_formula = _FORMULA.match(text) and not pd.api.types.is_number(value)
    return f"'{text}" if is_csv and is_formula else text


def _metadata(attrs: Mapping[Hashable, object]) -> dict[str, str]:
    """Return attributes as the text that Parquet keeps beside a table or a column."""
    return {str(key): str(value) for key, value in attrs.items()}

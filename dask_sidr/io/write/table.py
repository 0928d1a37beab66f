"""Parquet and CSV output: a long table, with a column for each coordinate and variable.

Blocks arrive in any order, and a row draws on a block of every variable. So the blocks wait in a
spool, and the rows are written when all are there.
"""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from importlib.util import find_spec
from typing import cast

import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrImportError, SidrValueError
from dask_sidr.inspection import bounds_links
from dask_sidr.io.write.header import with_values
from dask_sidr.io.write.output_path import LocalOutputPath
from dask_sidr.io.write.single_file import FileSink
from dask_sidr.io.write.sink import BlockGrid, Position
from dask_sidr.io.write.spool import Kept, SpooledArray

ENDINGS = {".parquet": b"PAR1", ".csv": b"\n"}
"""The last bytes of a whole table, by the suffix of its name."""


class TableSink(FileSink):
    """Writes a job's result to a Parquet or CSV file.

    The result's chunks stay in a scratch file, from which the job's lazy result is read.
    """

    def stream_hits(self, chunks: Iterable[xr.Dataset], sample: xr.Dataset) -> None:
        """Put the cells that passed a filter into a scratch file, until the table is written.

        ``chunks`` are consecutive batches of rows. ``sample`` is some rows that have the columns'
        dtypes and attributes.
        """
        (dim,), lengths = sample.dims, []
        columns: dict[Hashable, dict[Position, Kept]] = defaultdict(dict)
        for number, chunk in enumerate(chunks):
            lengths.append(chunk.sizes[dim])
            for name in (name for name, variable in sample.variables.items() if variable.ndim):
                columns[name][number,] = self._keep(chunk.variables[name].values)
        grids = {name: BlockGrid((tuple(lengths),), sample[name].values.dtype) for name in columns}
        arrays = {name: SpooledArray(grids[name], columns[name]).lazy() for name in columns}
        self._header = self._options.applied(with_values(sample, arrays), self._output)

    def open(self) -> xr.Dataset:
        """Return the job's result as a Dataset that reads lazily from the scratch file of chunks.

        It has the result's own dimensions. The Parquet or CSV file is not read.
        """
        dense = {} if self._sparse else self._streamed
        arrays = {n: SpooledArray(grid, self._kept[str(n)]).lazy() for n, grid in dense.items()}
        return with_values(cast(xr.Dataset, self._header), arrays)

    def _encode_header(self) -> None:
        """Raise if Arrow is missing or a table cannot hold the result. Nothing is written yet."""
        if find_spec("pyarrow") is None:
            raise SidrImportError(
                f"output {self.name!r} needs pyarrow; run pip install 'dask-sidr[tables]'."
            )
        if not isinstance(self._header, xr.Dataset):
            raise SidrValueError(
                f"a DataTree cannot be stored in the one table {self.name!r}; submit each of its "
                "groups to a table of its own, or write a .zarr store or a .nc file."
            )
        for name, variable in self._header.variables.items():
            if variable.dtype.kind in "cV":
                raise SidrValueError(
                    f"{name!r} cannot be stored in the table {self.name!r}, since it holds "
                    f"{variable.dtype} values; make a variable of each of their parts."
                )

    def _finish(self) -> None:
        """Write the whole result as CSV or Parquet rows, to the output's temporary file."""
        from dask_sidr.io.write.rows import write_rows

        table = _without_bounds(self.open())
        if not self._sparse:
            unlabelled = table.sizes.keys() - table.variables.keys()
            table = table.assign_coords({dim: range(table.sizes[dim]) for dim in unlabelled})
        # The levels of a stacked dimension are columns already.
        stacked = [dim for dim in table.dims if isinstance(table.indexes.get(dim), pd.MultiIndex)]
        write_rows(table.reset_index(stacked), self._draft, is_csv=self._output.suffix == ".csv")


def is_whole_table(location: LocalOutputPath) -> bool:
    """Return whether a Parquet file ends with its magic bytes, or a CSV file with a newline."""
    ending = ENDINGS[location.suffix]
    with open(location.url, "rb") as file:
        file.seek(max(0, os.path.getsize(location.url) - len(ending)))
        return file.read() == ending


def _without_bounds(dataset: xr.Dataset) -> xr.Dataset:
    """Drop the bounds of coordinates, whose further dimension would repeat every row."""
    named = {name for variable in dataset.variables.values() for name in bounds_links(variable)}
    return dataset.drop_vars(named & dataset.variables.keys())

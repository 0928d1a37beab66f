"""Outputs of a filter. How many hits there are is known only at the end.

So each block's hits are kept as a list, and the output is written from all of them in one step.
"""

import io
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.io.write.chunks import BlockWriter
from dask_sidr.io.write.header import header_of
from dask_sidr.io.write.netcdf import NetCDFSink
from dask_sidr.io.write.record import HITS, Record, key_of
from dask_sidr.io.write.sink import Position
from dask_sidr.io.write.zarr import OTHER_PLAN, ZarrSink
from dask_sidr.io.write.zarr_header import encode_header


class HitsWriter(BlockWriter):
    """A block's hits are one ``.npy`` file, which needs no mark to be final."""

    def read(self, position: Position) -> np.ndarray:
        with self.location.errors("read", "pass overwrite=True to compute it again"):
            data = self.location.get(f"{HITS}/{self.variable}/{key_of(position)}")
            return np.load(io.BytesIO(data))

    def _encode(self, position: Position, values: np.ndarray) -> bytes:
        buffer = io.BytesIO()
        np.save(buffer, values, allow_pickle=False)
        return buffer.getvalue()

    def _store(self, key: str, data: bytes) -> None:
        self.location.put(f"{HITS}/{self.variable}/{key}", data, self._is_wanted)


class HitsZarrSink(ZarrSink):
    """Keeps the lists in the checkpoint. They cannot be cut anew, so they need their first plan."""

    sparse = True
    describe: Callable[[xr.Dataset], Any]

    def set_hits(self, hits: xr.Dataset) -> None:
        self._header = self.describe(header_of(hits))
        self._files = encode_header(self._header, {}, self.name)

    def _difference(self, found: Record | None) -> str | None:
        other_blocks = found is not None and found.blocks != self._record.blocks
        return super()._difference(found) or (OTHER_PLAN if other_blocks else None)

    def _new_writer(self, name: Hashable) -> BlockWriter:
        return HitsWriter(self._location, self._record.owner, str(name))


class HitsNetCDFSink(NetCDFSink):
    """Keeps the lists in memory."""

    describe: Callable[[xr.Dataset], Any]

    def set_hits(self, hits: xr.Dataset) -> None:
        self._header = self.describe(header_of(hits))
        self._create(self._header)

    def _write(self, variable: str, position: Position, values: np.ndarray) -> None:
        self._done[variable, position] = values

    def _read(self, variable: str, position: Position) -> np.ndarray:
        return self._done[variable, position]

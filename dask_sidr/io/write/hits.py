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
from dask_sidr.io.write.record import HITS
from dask_sidr.io.write.sink import Position
from dask_sidr.io.write.zarr import ZarrSink
from dask_sidr.io.write.zarr_header import encode_header


class HitsWriter(BlockWriter):
    """Stores a block's hits as one ``.npz`` file, which has a checksum."""

    def _key(self, position: Position) -> str:
        return f"{HITS}/{super()._key(position)}"

    def _encode(self, position: Position, values: np.ndarray) -> bytes:
        np.savez(buffer := io.BytesIO(), hits=values, allow_pickle=False)
        return buffer.getvalue()

    def _decode(self, position: Position, data: bytes) -> np.ndarray:
        loaded = np.load(io.BytesIO(data))  # Before format 3 it was a ``.npy`` file.
        return loaded if isinstance(loaded, np.ndarray) else loaded["hits"]


class HitsZarrSink(ZarrSink):
    """Keeps the lists in the checkpoint."""

    sparse = True
    describe: Callable[[xr.Dataset], Any]

    def set_hits(self, hits: xr.Dataset) -> None:
        self._header = self.describe(header_of(hits))
        self._files = encode_header(self._header, {}, self.name)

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

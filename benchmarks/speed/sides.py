"""The ways of answering one row. Each goes from opening the file to the result in the client."""

import itertools
import math
import shutil
import subprocess
import tempfile
import time
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import dask_sidr as sidr
from benchmarks.speed.analyses import ANALYSES
from benchmarks.speed.regridding import REGRIDDING
from benchmarks.speed.rows import ROWS
from benchmarks.speed.series import SERIES
from benchmarks.speed.writing import WRITING
from dask_sidr.expression.tracing import trace
from dask_sidr.positions import as_indexer

EVERY_ROW = ROWS | ANALYSES | SERIES | REGRIDDING | WRITING
_FLOOR_TASKS = 8
_FLOOR_READ_BYTES = 2**20


class Written:
    """A store or file that ``write(path)`` fills. It is removed when this object is dropped."""

    def __init__(self, ending, write):
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder)
        self.path = Path(folder, f"result{ending}")
        write(self.path)

    def sample(self):
        """Every seventh row and column, which meets all chunks but the narrowest."""
        some = dict.fromkeys(["lat", "lon"], slice(None, None, 7))
        options = {"consolidated": False} if self.path.suffix == ".zarr" else {}
        with xr.open_dataset(self.path, chunks={}, **options) as dataset:
            return dataset.v.isel(some).compute(scheduler="sync")


@dataclass(frozen=True)
class Sides:
    """One row on one dataset. ``corner`` narrows it further, for warming up."""

    number: int
    path: Path
    corner: tuple = ()

    @property
    def row(self):
        return EVERY_ROW[self.number]

    def small(self):
        """Enough to import and compile all that the row needs."""
        steps = {"wind": 2, "hourly": 48, "flow": 48, "daily": 1096}[self.row.dataset]
        # In the first rows of the daily data, half of these columns are missing and half are not.
        return replace(self, corner=(("time", slice(steps)), ("lon", slice(42, 78))))

    def _narrow(self, dataset):
        whole = dataset if self.row.dataset == "flow" else dataset.v
        return whole.isel(self.row.select).isel(dict(self.corner))

    def direct(self):
        many = self.path.is_dir() and not self.path.suffix
        return self._narrow(sidr.open(self.path / "*.nc" if many else self.path))

    def _by_xarray(self, chunks):
        if self.path.suffix == ".zarr":
            return self._narrow(xr.open_zarr(self.path, chunks=chunks, consolidated=False))
        if self.path.suffix:
            return self._narrow(xr.open_dataset(self.path, chunks=chunks))
        quickest = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
        files = sorted(self.path.glob("*.nc"))
        dataset = xr.open_mfdataset(files, combine="nested", concat_dim="time", **quickest)
        return self._narrow(dataset.chunk(chunks))

    def lazy(self):
        return self.row.ours(self.direct())

    def ours(self):
        if self.row.into:
            client = dask.config.get("scheduler")  # that of the stopwatch, as for the peer
            submit = partial(sidr.submit, self.lazy(), client, encoding=self.row.encoding)
            return Written(self.row.into, lambda path: submit(to=path).result().close())
        return self.lazy().compute()

    def submitted(self, client):
        return sidr.submit(self.lazy(), client).result()

    def own_object(self):
        """Our query on xarray's own Dask array."""
        return self.row.ours(self._by_xarray(self.row.own_chunks)).compute()

    def peer(self, name):
        peer = self.row.peers[name]
        with xr.set_options(**peer.options), warnings.catch_warnings(action="ignore"):
            lazy = peer.query(self._by_xarray(peer.chunks))
            if not self.row.into:
                return lazy.compute()
            lazy, encoding = lazy.drop_encoding().rename("v"), self.row.encoding
            writers = {".zarr": partial(lazy.to_zarr, zarr_format=2), ".nc": lazy.to_netcdf}
            if self.row.into == ".nc":
                # Each task then writes a whole chunk, where the library's own would be shared.
                encoding = {"v": {**encoding["v"], "chunksizes": lazy.data.chunksize}}
            # xarray's lock on a NetCDF file looks for the current client.
            with getattr(dask.config.get("scheduler"), "as_current", nullcontext)():
                return Written(self.row.into, partial(writers[self.row.into], encoding=encoding))

    def other(self, query, chunks):
        """The result of another library's ``query``, on xarray's own lazy array."""
        with warnings.catch_warnings(action="ignore"):
            return query(self._by_xarray(chunks)).compute()

    def floor(self):
        return decode(self.direct())

    def cdo_seconds(self, limit):
        """CDO's time with two threads, or infinity past ``limit``. None if it is not to be had."""
        if not (self.row.cdo and shutil.which("cdo")):
            return None
        source = self.path if self.path.suffix == ".nc" else _as_netcdf(self.path)
        with tempfile.TemporaryDirectory() as folder:
            command = ["cdo", "-s", "-P", "2", *self.row.cdo.split(), source, Path(folder, "o.nc")]
            start = time.perf_counter()
            try:
                subprocess.run(command, check=True, capture_output=True, timeout=limit)
            except subprocess.TimeoutExpired:
                return math.inf
            return time.perf_counter() - start


def decode(opened):
    """Decode the input with our readers, into memory that is reused, and do nothing."""
    arrays = opened.values() if isinstance(opened, xr.Dataset) else [opened]
    return dask.compute([_decoding_tasks(_stored(array.data)) for array in arrays])


def _stored(array):
    """The stored data behind an opened variable or a slice of one."""
    view = trace(array.dask, array.name, array.dtype, array.chunks)
    return view.source.select([as_indexer(along) for along in view.positions])


def _decoding_tasks(source):
    edges = [np.cumsum((0, *lengths)).tolist() for lengths in source.chunks]
    if source.sliceable:
        rows = _FLOOR_READ_BYTES // (math.prod(source.shape[2:]) * source.dtype.itemsize)
        edges[0] = range(source.shape[0] + 1)
        edges[1] = [*range(0, source.shape[1], rows), source.shape[1]]
    boxes = list(itertools.product(*(itertools.pairwise(along) for along in edges)))
    return [dask.delayed(_decode)(source, share) for share in np.array_split(boxes, _FLOOR_TASKS)]


def _decode(source, boxes):
    with source.reader() as read:
        for box in boxes.tolist():
            read(tuple(itertools.starmap(slice, box)))


def _as_netcdf(store):
    """The same values for CDO, which cannot read the store: uncompressed, which favours it."""
    copy = store.with_name(f"{store.stem}-for-cdo.nc")
    if not copy.exists():
        draft = copy.with_name(f"draft-{copy.name}")
        dataset = xr.open_zarr(store, consolidated=False).drop_encoding()
        encoding = {name: {"_FillValue": 1e20} for name in dataset} | {"time": {"dtype": "f8"}}
        dataset.to_netcdf(draft, unlimited_dims=["time"], encoding=encoding)
        draft.rename(copy)
    return copy


def check(ours, theirs, atol):
    """The peers add up in float32, so they agree with us only to its rounding."""
    ours, theirs = (each.sample() if isinstance(each, Written) else each for each in (ours, theirs))
    if isinstance(theirs, xr.Dataset):
        for name in theirs:
            check(ours[name], theirs[name], atol)
    elif isinstance(ours, xr.Dataset):
        np.testing.assert_array_equal(ours.v, theirs)
    elif ours.dtype.kind == "i" or ours.attrs.get("units") == "days":
        # A day that equals its threshold, but for that rounding, is counted by one side alone.
        gaps = abs(ours.values - theirs.transpose(*ours.dims).values)
        assert gaps.max() <= 2 and gaps.mean() < 1e-3
    else:
        np.testing.assert_allclose(ours, theirs.transpose(*ours.dims), rtol=2e-5, atol=atol)

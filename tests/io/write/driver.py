"""Drives a sink by hand, as a job would."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from zarr.storage import LocalStore

from dask_sidr.io.write import open_sink
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.provenance import Outline
from dask_sidr.io.write.reuse import Reuse

LAYOUT = "format 2"


def ten_blocks():
    """Ten blocks, of which the second is all fill value and the last is short."""
    values = np.arange(29 * 4, dtype="f4").reshape(29, 4)
    values[3:6] = np.nan
    coords = {"time": pd.date_range("2000-01-01", periods=29), "x": [10.0, 20.0, 30.0, 40.0]}
    return xr.Dataset({"tas": (("time", "x"), values, {"units": "K"})}, coords).chunk(time=3)


def start(to, template, query="query-1", overwrite=False, inputs=(), **options):
    """Open a sink for a query that is known by its name alone."""
    lineage = SimpleNamespace(
        unknown=[],
        outline=Outline(query, [], []),
        digest=lambda: query,
        digests=lambda *_: [],
        input_labels=list,
    )
    given = {"lineage_of": lambda _: lineage, "inputs": inputs, "reuse": Reuse(overwrite)}
    given["options"] = WriteOptions()
    if LAYOUT != "format 2":
        is_sharded = LAYOUT == "shards" and "tas" in template and not options.get("sparse")
        encoding = {"tas": {"chunks": (1, 3), "shards": (3, 6)}} if is_sharded else {}
        given["options"] = WriteOptions(encoding, zarr_format=3)
    return open_sink(to, template, **given | options)


def chunk(store, name):
    """The path of a chunk or shard, from its name in format 2."""
    return store / (name if LAYOUT == "format 2" else name.replace("/", "/c/").replace(".", "/"))


def blocks(template):
    return [
        (name, position)
        for name, variable in template.variables.items()
        if variable.chunks is not None
        for position in np.ndindex(variable.data.numblocks)
    ]


def values_of(template, name, position):
    array = template[name].data
    return np.asarray((array.blocks[position] if position else array).compute(scheduler="sync"))


def fill(sink, template, limit=None):
    """Write the first ``limit`` missing blocks, and return them."""
    finished = sink.finished()
    missing = [block for block in blocks(template) if block not in finished][:limit]
    for name, position in missing:
        sink.writer(name)(position, values_of(template, name, position))
    return missing


def write(to, template, **options):
    sink = start(to, template, **options)
    fill(sink, template)
    sink.commit()
    return sink


def load(path, **options):
    if str(path).endswith(".zarr"):
        return xr.load_dataset(LocalStore(path, read_only=True), engine="zarr", **options)
    return xr.load_dataset(path, engine="netcdf4", **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def disk_full(after_bytes):
    """The kernel fails this process's writes part-way through a file, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

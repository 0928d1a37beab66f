"""Makes ``format-2-stores.tar.gz`` with the code of the release that wrote checkpoint format 2.

The archive stands for users' stores. It was made as follows, and must not be made by newer code:

    mkdir release && git archive 69f787a | tar -x -C release
    cp tests/identity/format2_stores.py release/tests/identity
    (cd release && python -m tests.identity.format2_stores)

The inputs are those of ``format1_stores``.
"""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import dask_sidr as sidr
from tests.identity import format1_stores
from tests.identity.format1_stores import HERE, months, netcdf, weights, zarr

ARCHIVE = Path(__file__).resolve().with_name("format-2-stores.tar.gz")


def by_month(obj):
    return sidr.query(obj, time=sidr.Cycle("month"), keyblocks=4)


def hot(obj, limit):
    return sidr.query(obj, keyblocks=4).filter(above=limit)


def spread(values):
    return values.max() - values.min()


# Every part of these is known, so they resume with no flag.
KNOWN = format1_stores.QUERIES | {
    "weights": lambda: months(zarr().days).sum(weights=weights()),
    "in-memory": lambda: months(netcdf().tas.compute()).mean(),
    "expression": lambda: months((netcdf().tas - 273.15).where(zarr().days > 0)).mean(),
    "derived": lambda: months(netcdf().tas).mean() - 273.15,
    "packed": lambda: months(netcdf().tas).max(),
    "filter-of-expression": lambda: hot(np.abs(zarr().tas - 280), 5),
    "filter-of-query": lambda: hot(sidr.query(zarr().tas, time=2).max(), 283),
    "filter-of-anomaly": lambda: hot(by_month(zarr().tas).anomaly(standardize=True), 1),
    "expanded": lambda: by_month(zarr().tas).expand(by_month(zarr().tas).max()),
    "tree": lambda: months(xr.DataTree.from_dict({"a/b": zarr()})).max(),
    "copy": lambda: sidr.open(f"{HERE}/inputs/part*.nc").tas.chunk(time=30),
}
# Format 2 knew the values by their Dask name, which another Dask or NumPy may change.
NAMED = {"chunked-in-memory": lambda: months(netcdf().tas.compute().chunk(time=50)).mean()}
UNKNOWN = {
    "function": lambda: months(netcdf().tas).apply(spread),
    "dask-step": lambda: months(netcdf().tas).mean().cumsum("lon"),
}
ENCODINGS = {
    "packed": {"tas": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -1}}
}


def main():
    os.chdir(tempfile.mkdtemp())
    format1_stores.write_inputs()
    for name, ask in (KNOWN | NAMED | UNKNOWN).items():
        sidr.submit(ask(), to=f"finished/{name}.zarr", encoding=ENCODINGS.get(name)).result()
        copy = shutil.copytree(f"finished/{name}.zarr", f"unfinished/{name}.zarr")
        format1_stores.interrupted(Path(copy), format=2)
    format1_stores.write_versions()
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main()

"""Makes ``format-1-stores.tar.gz`` with the code of the release that wrote checkpoint format 1.

The archive stands for users' stores. It was made as follows, and must not be made by newer code:

    mkdir release && git archive 13a6467 | tar -x -C release
    PYTHONPATH=release python tests/identity/format1_stores.py

Format 1 hashes the path and the time of each input. So inputs are named through
``/proc/self/cwd``, which is the same text in any folder, and the archive keeps their times.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import dask_sidr as sidr

ARCHIVE = Path(__file__).resolve().with_name("format-1-stores.tar.gz")
HERE = "/proc/self/cwd"


def months(obj, **options):
    return sidr.query(obj, time="MS", keyblocks=4, **options)


def netcdf():
    return sidr.open(f"{HERE}/inputs/packed.nc")


def zarr():
    return sidr.open(f"{HERE}/inputs/plain.zarr")


def weights():
    return xr.DataArray([1, 2, 3, 4], dims="lon")


QUERIES = {
    "dataset-mean": lambda: months(netcdf()).mean(),
    "count": lambda: months(netcdf().tas).count().assign_attrs(note="mine"),
    "sliced-quantiles": lambda: months(zarr().tas[5:, ::2].T).quantile([0.1, 0.9], "nearest"),
    "agg": lambda: months(netcdf()).agg(v=("var", 1), h=("histogram", [0, 280, 400])),
    "anomaly": lambda: sidr.query(netcdf().tas, time=sidr.Cycle("month"), keyblocks=4).anomaly(),
    "cycle": lambda: sidr.query(zarr().tas, time=sidr.Cycle("dayofyear", 3), keyblocks=4).max(),
    "seam": lambda: months(netcdf(), lon=2).sum(),
    "chained": lambda: months(sidr.query(netcdf().tas, time=sidr.Rolling(3)).std()).max(),
    "series": lambda: months(sidr.open(f"{HERE}/inputs/part*.nc").tas).median(),
    "opened-by-xarray": lambda: months(xr.open_zarr(f"{HERE}/inputs/plain.zarr").tas).min(),
    "filter": lambda: sidr.query(netcdf().tas, keyblocks=4).filter(above=285),
}
# Format 1's identity of these had Dask's names or hashes in it.
DASK_QUERIES = {
    "integer-weights": lambda: months(zarr().days).sum(weights=weights()),
    "apply": lambda: months(netcdf().tas).apply(np.nanmax),
    "in-memory": lambda: months(netcdf().tas.compute()).mean(),
    "expression": lambda: months(netcdf().tas - 273.15).mean(),
    "masked-list": lambda: months(zarr().tas.isel(lon=[0, 3]).chunk(time=50)).mean(),
}
# Format 1's identity of this was its plan.
PLANNED_QUERIES = {"derived": lambda: months(netcdf().tas).mean() - 273.15}


def write_inputs():
    edges = xr.date_range("2001-01-01", "2001-05-01", unit="ns").values
    values = np.random.default_rng(0).normal(280, 5, (120, 4)).astype("f4")
    attrs = {
        "units": "K",
        "standard_name": "air_temperature",
        "actual_range": np.array([200, 350], "f4"),
        "cell_methods": "time: point",
        "grid_mapping": "crs",
    }
    east = {"units": "degrees_east", "actual_range": [-179.5, 179.5]}
    lon = ("lon", [179.5, -179.5, -178.5, -177.5], east)
    dataset = xr.Dataset(
        {
            "tas": (("time", "lon"), values, attrs),
            "time_bnds": (("time", "nv"), np.stack([edges[:-1], edges[1:]], 1)),
            "crs": ((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
        },
        {"time": ("time", edges[:-1], {"bounds": "time_bnds"}), "lon": lon},
        {"frequency": "day", "time_coverage_resolution": "P1D"},
    )
    dataset.time.encoding["units"] = "days since 2001-01-01"
    os.mkdir("inputs")
    packing = {"tas": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -1}}
    dataset.to_netcdf("inputs/packed.nc", format="NETCDF3_64BIT", encoding=packing)
    for n in 0, 1:
        dataset.isel(time=slice(60 * n, 60 * n + 60)).to_netcdf(f"inputs/part{n}.nc")
    plain = dataset[["tas"]].assign(days=(dataset.tas > 280).astype("i2").drop_attrs())
    plain.tas.attrs["actual_range"] = [200.0, 350.0]
    plain.chunk(time=25).to_zarr("inputs/plain.zarr", zarr_format=2)
    for path in Path("inputs").rglob("*"):
        os.utime(path, (1_000_000_000, 1_000_000_000))


def interrupted(store, format=1):
    """Leave the store as a job that was killed after each variable's first block would."""
    record = json.loads((store / ".sidr/record.json").read_text())
    assert record["format"] == format, "this is not the release's code"
    (store / ".sidr/complete").unlink()
    for name in record["blocks"]:
        folder = store / ".sidr/hits" / name if record["sparse"] else store / name
        first, *rest = sorted(folder.glob("[0-9]*"))
        for block in rest:
            block.unlink()
        if not record["sparse"]:
            (store / ".sidr/final" / name).mkdir(parents=True)
            (store / ".sidr/final" / name / first.name).touch()


def write_versions():
    Path("versions").write_text(f"{dask.__version__} {np.__version__}")


def main():
    os.chdir(tempfile.mkdtemp())
    write_inputs()
    for name, ask in (QUERIES | DASK_QUERIES | PLANNED_QUERIES).items():
        sidr.submit(ask(), to=f"finished/{name}.zarr").result()
        interrupted(Path(shutil.copytree(f"finished/{name}.zarr", f"unfinished/{name}.zarr")))
    write_versions()
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main()

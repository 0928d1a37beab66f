"""Writes every operator's result, and fails on any CF error that its input did not have.

Usage: python ci/cf_check.py CHECKER [WORD ...]

CHECKER is the compliance-checker program. With words, only the inputs whose names hold one of them
are checked. ci/cf.sh installs the checker and runs this script.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from distributed import Client

import dask_sidr as sidr

SUITE = "cf:1.11"
DATA = Path(os.environ.get("SIDR_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
MOST_CELLS = 12
"""Real files are cut to this many cells along each dimension; only their metadata matters."""

TOTAL = sidr.Operator(lambda v, axis: (np.nansum(v, axis),), lambda a, b: (a[0] + b[0],), sum, "f8")
STATISTICS: dict[str, Any] = {
    **{name: name for name in ("count", "sum", "mean", "min", "max", "ptp", "var", "std")},
    **{name: name for name in ("median", "sort", "mode", "any", "all")},
    "quantile": ("quantile", [0.1, 0.9]),
    "histogram": ("histogram", [0, 280, 400]),
    "apply": np.max,
    "reduce": TOTAL,
}


def made_up() -> xr.Dataset:
    """A file without errors, with the attributes that a query can make false."""
    shape, dims = (8, 4, 6), ("time", "lat", "lon")
    values = np.random.default_rng(0).normal(280, 5, shape).astype("f4")
    tas = {
        "standard_name": "air_temperature",
        "units": "K",
        "units_metadata": "temperature: on_scale",
        "valid_range": np.array([200, 350], "f4"),
        "actual_range": np.array([values.min(), values.max()]),
        "cell_methods": "area: mean time: mean (interval: 1 hour)",
        "cell_measures": "area: cell_area",
        "ancillary_variables": "quality",
        "grid_mapping": "crs",
    }
    flags = {"flag_values": np.array([0, 1], "i1"), "flag_meanings": "good bad"}
    variables = {
        "tas": (dims, values, tas),
        "quality": (dims, (values > 285).astype("i1"), {"standard_name": "status_flag", **flags}),
        "cell_area": (dims[1:], np.ones(shape[1:]), {"standard_name": "cell_area", "units": "m2"}),
        "crs": ((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
    }
    axes = {
        "time": (27.5, "time", "days since 2000-01-01", "T"),
        "lat": (10.5, "latitude", "degrees_north", "Y"),
        "lon": (20.5, "longitude", "degrees_east", "X"),
    }
    for (dim, (start, name, units, axis)), length in zip(axes.items(), shape, strict=True):
        labels = start + np.arange(length)
        attrs = {"standard_name": name, "units": units, "axis": axis, "bounds": f"{dim}_bnds"}
        variables[dim] = (dim, labels, attrs | {"actual_range": labels[[0, -1]]})
        variables[f"{dim}_bnds"] = ((dim, "bnds"), labels[:, None] + [-0.5, 0.5], {})
    ds = xr.Dataset(variables, attrs={"Conventions": "CF-1.11", "title": "t", "history": "h"})
    ds.time.attrs |= {"calendar": "standard", "units_metadata": "leap_seconds: none"}
    del ds.time.attrs["actual_range"]
    for variable in ds.variables.values():
        variable.encoding["_FillValue"] = None
    return ds


def inputs(folder: Path) -> Iterator[tuple[str, xr.Dataset, bool]]:
    """Each input's name, its Dataset, and whether to run every operator under every rule."""
    ds = made_up()
    ds.to_netcdf(folder / "made-up.nc")
    yield "made-up", xr.load_dataset(folder / "made-up.nc"), True
    ds.tas.attrs["valid_range"] = np.array([-8000, 7000], "i2")
    del ds.tas.attrs["actual_range"]
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    ds.to_netcdf(folder / "packed.nc", encoding={"tas": packing})
    yield "packed", xr.load_dataset(folder / "packed.nc", decode_coords="all"), False
    yield "undecoded", xr.load_dataset(folder / "packed.nc", mask_and_scale=False), False
    for path in sorted(DATA.glob("*")):
        if path.suffix in (".nc", ".grib", ".grib2", ".zarr", ".fits"):
            ds = sidr.open(path)
            # The checker would download the table that this names.
            ds.attrs.pop("standard_name_vocabulary", None)
            ds = ds.drop_vars(companions(ds)[1:])
            # An input with no names, such as a FITS image, gives its new labels none either.
            main_variable(ds).attrs.setdefault("long_name", path.stem)
            yield path.name[:12], ds.head(MOST_CELLS).load(), False


def main_variable(ds: xr.Dataset) -> xr.DataArray:
    return max(ds.data_vars.values(), key=lambda array: ("units" in array.attrs, array.size))


def companions(ds: xr.Dataset) -> list:
    """The other fields. The checker's time grows with the cube of the number of variables."""
    array = main_variable(ds)
    plane = set(array.dims[-2:])
    fields = (name for name in ds if name != array.name and plane <= set(ds[name].dims))
    return [name for name in fields if set(ds[name].dims) <= set(array.dims)]


def rules_for(array: xr.DataArray) -> dict[str, dict]:
    plane = array.dims[-2:]
    rules: dict[str, dict] = {
        "tiles": dict.fromkeys(plane, 2),
        "whole": dict.fromkeys(plane, ...),
        "repeat": {plane[-1]: sidr.Repeat(2)},
    }
    if "time" in array.indexes:
        rules["bins"], rules["all-time"] = {"time": "MS"}, {"time": ...}
        rules["cycle"], rules["rolling"] = {"time": sidr.Cycle("month")}, {"time": sidr.Rolling(3)}
    return rules


def results(ds: xr.Dataset, thorough: bool) -> Iterator[tuple[str, Any]]:
    """Each result's name, which starts with that of the input to compare it with."""
    array = main_variable(ds)
    rules = rules_for(array)
    for number, (rule, shape) in enumerate(rules.items()):
        query = sidr.query(ds.drop_vars(companions(ds)), shape, boundary="pad")
        for part in range(3) if thorough else [number % 3]:
            chosen = list(STATISTICS.items())[part::3]
            yield f"dataset {rule} agg{part}", query.agg(**{f"x{k}": v for k, v in chosen})
        query = sidr.query(ds, shape, boundary="pad")
        if rule == "whole":
            yield f"dataset {rule} anomaly", query.anomaly()
        if thorough or rule == "tiles":
            yield f"dataset {rule} mean", query.mean()
    first = {array.dims[-1]: 2}
    query = sidr.query(array, first, boundary="pad")
    # On its own, fillna drops the encoding, and with it the link to the grid mapping.
    filled = array.copy(data=array.fillna(1).data)
    yield "array filter", sidr.query(filled).filter(above=-1e30)
    if thorough:
        yield "array weighted", query.sum(weights=xr.ones_like(array[array.dims[-1]]))
        yield "array condition", sidr.query(array > array.mean(), first).sum()
        yield "array chained", sidr.query(query.var(), {array.dims[0]: ...}).max()
        years, regions = sidr.query(ds, time="MS"), (array[0] > 280).astype("i1")
        yield "dataset ends", years.agg(xfirst="first", xidxmax="idxmax", xslope="slope")
        yield "array runs", sidr.query(array > 280, time="MS").runs("longest")
        yield "array cov", sidr.query(array, time=...).cov(array)
        yield "array regions", sidr.query(array, region=regions.drop_attrs()).mean()
        yield "array season", sidr.query(array, time=sidr.Cycle("season")).mean()


def write(name: str, ds: xr.Dataset, thorough: bool, folder: Path) -> dict[Path, Path]:
    """Write each result in both ways, and give the file of the input behind each output."""
    array = main_variable(ds)
    sources = {"dataset": folder / f"{name} dataset.nc", "array": folder / f"{name} array.nc"}
    ds.to_netcdf(sources["dataset"])
    array.to_netcdf(sources["array"])
    written = {}
    for label, result in results(ds, thorough):
        plain, job = (folder / f"{name} {label} {way}.nc" for way in ("to_netcdf", "submit"))
        result.compute(scheduler="synchronous").to_netcdf(plain)
        sidr.submit(result, to=job).result().close()
        written |= dict.fromkeys([plain, job], sources[label.split()[0]])
    return written


def errors(checker: str, paths: list[Path], report: Path) -> dict[Path, set[str]]:
    """Each file's errors, and its warnings about cell methods, which CF counts as errors."""
    options = ["--test", SUITE, "--format", "json_new", "--output", str(report)]
    report.unlink(missing_ok=True)
    done = subprocess.run([checker, *options, *paths], capture_output=True, text=True, check=False)
    if not report.exists():
        sys.exit(f"the checker wrote no report:\n{done.stderr}")
    found = {}
    for path, suites in json.loads(report.read_text()).items():
        checks = suites[SUITE]["high_priorities"]
        checks += [c for c in suites[SUITE]["medium_priorities"] if c["name"].startswith("§7.3")]
        found[Path(path)] = {_plain(message) for check in checks for message in check["msgs"]}
    return found


def _plain(message: str) -> str:
    """The message as it would be for the variable that ``agg`` drew on."""
    return re.sub(rf"_x({'|'.join(STATISTICS)}|first|idxmax|slope)\b", "", message)


def main(checker: str, *words: str) -> int:
    warnings.simplefilter("ignore")
    counts = []
    options = {
        "n_workers": 1,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with tempfile.TemporaryDirectory() as work, Client(processes=False, **options):
        folder = Path(work)
        for name, ds, thorough in inputs(folder):
            if words and not any(word in name for word in words):
                continue
            written = write(name, ds, thorough, folder)
            found = errors(checker, [*written, *set(written.values())], folder / "report.json")
            new = defaultdict(list)
            for path, source in written.items():
                for message in found[path] - found[source]:
                    new[message].append(path.stem)
            print(f"{name}: {len(new)} new errors in {len(written)} outputs", flush=True)
            for message, outputs in new.items():
                print(f"  {message}\n    in {len(outputs)}: {', '.join(outputs[:4])}", flush=True)
            counts.append(len(new))
    return 1 if any(counts) or not counts else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

#!/bin/sh
# Installs the last commit from a wheel and from its git URL, each with no extras, and runs the
# main job outside the checkout.
set -eu
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --no-compile "$2"
    "$1/bin/python" -c '
import numpy as np, xarray as xr
time = xr.date_range("2001-01-01", periods=59)
xr.Dataset({"tas": ("time", np.arange(59.0))}, {"time": time}).to_netcdf("in.nc")'
    "$1/bin/dask-sidr" run in.nc --over time=MS --op median -o "$1.zarr"
    "$1/bin/dask" sidr explain in.nc --over time=MS --op median
    "$1/bin/python" -c '
import importlib.resources, sys, xarray as xr
assert xr.open_zarr(sys.argv[1]).tas.values.tolist() == [15, 44.5]
for name in ("py.typed", "sidr.yaml"):
    assert (importlib.resources.files("dask_sidr") / name).is_file()' "$1.zarr"
}

check from-git "git+file://$repo"
from-git/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist "git+file://$repo"
check from-wheel dist/*.whl

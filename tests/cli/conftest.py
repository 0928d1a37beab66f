import shlex

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

from dask_sidr.cli import main


@pytest.fixture
def ds(tmp_path, monkeypatch):
    """Two years of daily data, saved as tas_2003.nc and tas_2004.nc in the working directory."""
    monkeypatch.chdir(tmp_path)
    time = xr.date_range("2003-01-01", "2004-12-31")
    values = np.random.default_rng(0).normal(size=(time.size, 4, 2))
    dims = ("time", "lat", "site")
    lat = np.array([60.5, 40.5, 20.5, 0.5])
    dataset = xr.Dataset(
        {
            "tas": (dims, values, {"grid_mapping": "crs"}),
            "pr": (dims, values**2),
            "area": ("lat", [1.0, 2, np.nan, 4]),
            "lat_bnds": (("lat", "bnds"), np.stack([lat + 10, lat - 10], axis=1)),
            "crs": ((), 0),
        },
        {"time": time, "lat": ("lat", lat, {"bounds": "lat_bnds"}), "site": ["007", "Québec"]},
    )
    for year in ("2003", "2004"):
        dataset.sel(time=year).to_netcdf(f"tas_{year}.nc")
    return dataset


@pytest.fixture
def sh():
    """Runs a command line in this process."""
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)

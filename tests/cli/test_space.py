"""--regrid, --weights, --at, and --by with polygons."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from dask_sidr import SidrError
from dask_sidr.cli.stations import read_stations
from tests.space.samples import between

STATIONS = "name,lat,lon\n007,46.5,-1.25\nZürich,47.25,8.5\n"


@pytest.fixture
def field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ds = between(np.arange(52.0, 43, -2), np.arange(-4.0, 13, 2)).rename(v="people")
    ds.lat.attrs["bounds"], ds.lon.attrs["bounds"] = "lat_bnds", "lon_bnds"
    ds.coords["time"] = xr.date_range("2001-01-01", "2001-02-28")
    ds["tas"] = ("time", "lat", "lon"), np.random.default_rng(1).normal(size=(59, 4, 8))
    ds.to_netcdf("in.nc")
    between(np.array([44.0, 48, 52]), np.array([356.0, 364, 372])).to_netcdf("grid.nc")
    (tmp_path / "stations.csv").write_text(STATIONS, encoding="utf-8")
    boxes = [shapely.box(-4, 44, 0, 52), shapely.box(4, 44, 6, 52), shapely.box(8, 44, 12, 52)]
    gpd.GeoDataFrame({"iso": ["W", "E", "E"]}, geometry=boxes, crs=4326).to_file("lands.geojson")
    return ds


def written(sh, options, output="out.nc"):
    done = sh(f"run in.nc --var tas {options} -o {output}")
    assert done.exit_code == 0, done.output
    return pd.read_csv(output) if output.endswith(".csv") else xr.load_dataset(output)


def test_regrid(sh, field):
    out, area = written(sh, "--regrid grid.nc"), np.cos(np.radians(field.lat))
    sums = [x.coarsen(lat=2, lon=4).sum() for x in xr.broadcast(field.tas * area, area)]
    np.testing.assert_allclose(out.tas, (sums[0] / sums[1]).sortby("lat"))
    assert out.lon_bnds.values.tolist() == [[356, 364], [364, 372]]


def test_stations_are_sampled_before_the_statistic(sh, field):
    out = written(sh, "--at stations.csv --over time=MS --op max")
    points = {"lat": xr.DataArray([46.5, 47.25]), "lon": xr.DataArray([-1.25, 8.5])}
    np.testing.assert_allclose(out.tas, field.tas.interp(points).resample(time="MS").max())
    assert out.station.values.tolist() == ["007", "Zürich"]


def test_weights_file(sh, field):
    links = {"S": [1.0, 0.5, 0.5], "row": [1, 2, 2], "col": [18, 22, 23]}
    xr.Dataset({name: ("n_s", values) for name, values in links.items()}).to_netcdf("map.nc")
    out = written(sh, "--weights map.nc --at stations.csv")
    np.testing.assert_allclose(out.tas.T, [field.tas[:, 2, 1], field.tas[:, 2, 5:7].mean("lon")])


def test_population_weighted_means_by_country(sh, field):
    options = "--by land=lands.geojson:iso --over time=MS --op mean:weights=people"
    table = written(sh, options, "out.csv").set_index("land")
    for land, columns in {"W": [0, 1], "E": [4, 6, 7]}.items():
        part = field.isel(lon=columns)
        daily = part.tas.weighted(part.people * np.cos(np.radians(part.lat))).mean(["lat", "lon"])
        np.testing.assert_allclose(table.tas[land], daily.resample(time="MS").mean())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--regrid grid.nc:cubic", "'bilinear'"),
        ("--regrid grid.nc --at stations.csv", "--then"),
        ("--at missing.csv", "missing.csv"),
        ("--at in.nc", "not UTF-8"),
        ("--by land=lands.geojson:ISO --op mean", "did you mean 'iso'"),
        ("--by land=lands.geojson --op mean", "it has 'iso'"),
        ("--by land=none.geojson:iso --op mean", "none.geojson"),
        ("--weights grid.nc", "neither S"),
        ("--by a=lands.geojson:iso --by b=lands.geojson:iso --op mean", "has another rule"),
    ],
)
def test_refusals(sh, field, options, words):
    done = sh(f"explain in.nc --var tas {options}")
    assert done.exit_code == 1 and words in done.output


def test_weights_for_a_file_of_groups_are_refused(sh, field):
    xr.DataTree.from_dict({"a": field, "b": field}).to_netcdf("tree.nc")
    assert "name it with --group" in sh("explain tree.nc --regrid grid.nc").stderr


@pytest.mark.parametrize(
    "data",
    [
        STATIONS.encode("utf-8-sig"),
        STATIONS.replace(",", "\t").encode(),
        STATIONS.replace(",", "   ").replace("\n", "\r").encode(),
        "Sites, 2020\r\n;;\r\nNAME;LAT;Long\r\n007;46,5;-1,25\r\n;;\r\nZürich;47,25;8,5".encode(),
        ",Longitude (°E),Latitude (°N),ID\n0,1.25 W,46.5°N,007\n# x\n1,8.5,47.25,Zürich".encode(),
    ],
)
def test_stations_as_people_save_them(tmp_path, data):
    (tmp_path / "s.csv").write_bytes(data)
    found = read_stations(tmp_path / "s.csv").to_dataframe().to_records().tolist()
    assert found == [("007", 46.5, -1.25), ("Zürich", 47.25, 8.5)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("a,46,5,7,2", "line 4 .* 5 fields"),
        ("a,,7", "line 4 .* latitude ''"),
        ("a,120,7", "latitude '120'"),
        ("a,12 E,7", "latitude '12 E'"),
        ("007,1,2", "2 stations called '007'"),
    ],
)
def test_a_doubtful_station_is_refused(tmp_path, row, words):
    (tmp_path / "s.csv").write_text(STATIONS + row, encoding="utf-8")
    with pytest.raises(SidrError, match=words):
        read_stations(tmp_path / "s.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_stations_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "s.csv").write_text(STATIONS, encoding=encoding)
    with pytest.raises(SidrError, match="save it as CSV in UTF-8"):
        read_stations(tmp_path / "s.csv")

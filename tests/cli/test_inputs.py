"""Regions on longitudes, durations and other coordinates, and inputs of several files or groups."""

import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sidr.cli.regions import labelled, parse_region, select
from dask_sidr.errors import SidrValueError

EAST, CENTRED = np.arange(0, 360, 10), np.arange(-180, 180, 10)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def globe(lon):
    """Each cell's value is its longitude east of Greenwich."""
    attrs = {"units": "degrees_east", "bounds": "edges", "valid_range": [0, 360]}
    edges = np.stack([lon - 5.0, lon + 5.0], axis=1)
    return xr.Dataset(
        {"v": ("x", lon % 360.0), "edges": (("x", "side"), edges)}, {"x": ("x", lon, attrs)}
    )


def sel(dataset, text):
    return select(dataset, parse_region([text], "--sel"))


def run(sh, line):
    done = sh(f"run {line} -o out.nc --overwrite")
    assert done.exit_code == 0, done.output
    with xr.open_datatree("out.nc") as tree:
        return tree.load()


@pytest.mark.parametrize(
    ("lon", "typed", "labels"),
    [
        (EAST, "-30..40", range(-30, 41, 10)),
        (EAST, "330..40", range(-30, 41, 10)),
        (EAST, "330..400", range(-30, 41, 10)),
        (EAST, "-30..-10", [330, 340, 350]),
        (EAST, "-180..180", range(-170, 181, 10)),
        (EAST, "0..360", EAST),
        (EAST, "340..", [340, 350]),
        (EAST.astype("u2"), "-10..10", [-10, 0, 10]),
        (np.arange(0, 361, 10), "-10..10", [-10, 0, 10]),
        (np.roll(EAST, 18), "170..190", [170, 180, 190]),
        (np.roll(EAST, 18), "-10..10", [-10, 0, 10]),
        ((EAST + 0.1).astype("f4"), "-9.9..10.1", [-9.9, 0.1, 10.1]),
        (CENTRED, "330..40", range(-30, 41, 10)),
        (CENTRED, "170..190", [170, 180, 190]),
        (CENTRED, "170..-170", [170, 180, 190]),
        (EAST[::-1], "-10..10", [10, 0, -10]),
        (EAST[::-1], "30..10", [30, 20, 10]),
        (EAST[::-1], "10..30", [30, 20, 10]),
        (CENTRED[::-1], "170..190", [190, 180, 170]),
        (CENTRED[::-1], "350..10", [10, 0, -10]),
    ],
)
def test_a_range_of_longitudes_has_both_sides_of_the_seam(lon, typed, labels):
    chosen, labels = sel(globe(lon), f"x={typed}"), np.array(labels)
    np.testing.assert_allclose(chosen.x, labels, atol=1e-4)
    np.testing.assert_allclose(chosen.v, labels % 360, atol=1e-4)
    np.testing.assert_allclose(chosen.edges.mean("side"), labels, atol=1e-4)
    assert labels.min() >= lon.min() or "valid_range" not in chosen.x.attrs


def test_one_longitude_and_ranges_that_match_nothing():
    assert sel(globe(EAST), "x=-30").v.shape == ()
    assert sel(globe(EAST), "x=-30").v == sel(globe(CENTRED), "x=330").v == 330
    for typed in ("40..10", "-30..-10", "5"):
        with pytest.raises(SidrValueError, match="matches nothing"):
            sel(globe(EAST[:7]), f"x={typed}")


def test_first_crosses_the_seam():
    region = parse_region(["x=-10..10"], "--first")
    assert labelled(region, [globe(EAST)], "--first") == [{"x": [350, 0, 10]}]


def test_tiles_across_the_seam(sh):
    globe(EAST).to_netcdf("globe.nc")
    out = run(sh, "globe.nc --sel x=-30..40 --over x=2 --op sum --first x=330..0")
    assert out["v"].values.tolist() == [670, 350, 30, 70]
    assert out["x"].values.tolist() == [-25, -5, 15, 35]


def test_stations_keep_their_order_and_may_share_a_longitude():
    coords = {"lon": ("s", [10, 350, 90, 10]), "height": ("s", [5, 1, np.nan, 3])}
    stations = xr.Dataset({"v": ("s", [0, 1, 2, 3])}, coords)
    assert sel(stations, "lon=-20..20").v.values.tolist() == [0, 1, 3]
    assert sel(stations, "height=2..").v.values.tolist() == [0, 3]


@pytest.mark.parametrize("decoded", [True, False])
def test_durations(decoded):
    hours = np.arange(0, 48, 6)
    step = (
        hours.astype("m8[h]").astype("m8[ns]") if decoded else ("step", hours, {"units": "hours"})
    )
    forecast = xr.Dataset({"v": ("step", hours)}, {"step": step})
    assert sel(forecast, "step=6h..1D").v.values.tolist() == [6, 12, 18, 24]
    assert sel(forecast, "step=0..12H").v.values.tolist() == [0, 6, 12]
    assert sel(forecast, "step=1d").v.values.tolist() == 24
    with pytest.raises(SidrValueError, match="with its unit"):
        sel(forecast, "step=6" if decoded else "step=soon")


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_times_with_a_zone(calendar):
    time = xr.date_range("2020-01-01", periods=24, freq="h", calendar=calendar)
    hourly = xr.Dataset({"v": ("time", np.arange(24))}, {"time": time})
    typed = "time=2020-01-01T06:00+02:00..2020-01-01 06:00Z"
    assert sel(hourly, typed).v.values.tolist() == [4, 5, 6]


def test_dates_that_are_not_the_index(sh):
    dates = xr.date_range("2020-01-01", periods=6, freq="12h")
    xr.Dataset({"v": ("Time", np.arange(6.0))}, {"XTIME": ("Time", dates)}).to_netcdf("wrf.nc")
    out = run(
        sh, "wrf.nc --sel XTIME=2020-01-02.. --over XTIME=D --op mean --first XTIME=2020-01-03"
    )
    assert out["v"].values.tolist() == [2.5, 4.5]


def test_files_that_are_stacked_or_overlap(sh):
    for name, start in (("a", 0), ("b", 1)):
        xr.Dataset({"v": ("t", [10.0**start] * 2)}, {"t": [start, start + 1]}).to_netcdf(
            f"t{name}.nc"
        )
        xr.Dataset({"v": ("x", [start, 4.0])}).to_netcdf(f"m{name}.nc")
    assert "--overlap" in sh("explain 't?.nc' --over t=all --op sum").output
    assert run(sh, "'t?.nc' --overlap last --over t=all --op sum")["v"] == 21
    assert "--concat-dim" in sh("explain 'm?.nc' --over x=all --op sum").output
    out = run(sh, "'m?.nc' --concat-dim member --over member=all --op mean")
    assert out["v"].values.tolist() == [0.5, 4]


def test_a_bare_zarr_array(sh):
    zarr.create_array("bare.zarr", data=np.arange(6.0))
    (variable,) = run(sh, "bare.zarr --sel dim_0=2.. --over dim_0=2 --op sum").data_vars.values()
    assert variable.values.tolist() == [5, 9]


@pytest.mark.parametrize("name", ["tree.nc", "tree.zarr"])
def test_a_file_of_groups_is_queried_node_by_node(sh, name):
    def node(size):
        return xr.Dataset({"v": ("x", np.arange(size))}, {"x": np.arange(size)})

    tree = xr.DataTree.from_dict({"a": node(4), "b/c": node(6)})
    tree.to_netcdf(name) if name.endswith("nc") else tree.to_zarr(name, zarr_format=2)
    out = run(sh, f"{name} --over x=2 --op sum --first x=4..5")
    assert (out["a/v"].values.tolist(), out["b/c/v"].values.tolist()) == ([1, 5], [1, 5, 9])
    out = run(sh, f"{name} --var b/c/v --sel x=4.. --over x=2 --op sum")
    assert (list(out.children), out["b/c/v"].values.tolist()) == (["b"], [9])

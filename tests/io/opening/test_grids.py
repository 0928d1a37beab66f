"""Files that are stacked, tiled or overlapping are one dataset, read in place."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.io.samples import assert_same, loaded, read_in_place, source_of, weather

FORMATS = ["NETCDF3_64BIT", "NETCDF4", "deflated"]


def save(folder, parts, kind="NETCDF3_64BIT", **options):
    paths = [folder / f"part{n}.nc" for n in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        if kind == "deflated":
            chunks = [min(2, n) for n in part.tas.shape] or None
            options["encoding"] = {"tas": {"zlib": True, "chunksizes": chunks}}
        part.to_netcdf(
            path, format=kind.replace("deflated", "NETCDF4"), engine="netcdf4", **options
        )
    return paths


def ensemble(seed=0, names=("realization", "time", "lat", "lon")):
    labels = [
        np.array([1, 2, 5], "i4"),
        pd.date_range("2001-01-30", periods=6, unit="ns"),
        np.linspace(60.1, 20.3, 5),
        np.arange(7) * 1.1,
    ]
    values = np.random.default_rng(seed).normal(size=[len(x) for x in labels]).astype("f4")
    return xr.Dataset({"tas": (names, values)}, dict(zip(names, labels, strict=True)))


def spans(rng, length, halo=0):
    cuts = [0, *sorted(rng.choice(range(1, length), rng.integers(3), replace=False)), length]
    return [slice(start, stop + halo) for start, stop in itertools.pairwise(cuts)]


def paths_of(source):
    return {part.layout.file.name for part in source.parts}


def assert_in_place(dataset, expected, rng):
    assert_same(dataset, expected)
    np.testing.assert_array_equal(read_in_place(dataset.tas), expected.tas)
    for _ in range(4):
        index = {
            d: slice(rng.integers(n), None, rng.choice([1, 2, -1]))
            for d, n in expected.sizes.items()
        }
        found = read_in_place(dataset.tas.isel(index).T)
        np.testing.assert_array_equal(found, expected.tas.isel(index).T)


@pytest.mark.parametrize("seed", range(12))
def test_any_cutting_into_files_is_undone(tmp_path, seed):
    rng = np.random.default_rng(seed)
    member, time, *plane = names = [("number", "valid_time", "y", "x"), ("run", "t", "j", "i")][
        seed % 2
    ]
    whole = ensemble(seed, names).transpose(member, *rng.permutation([time, *plane]).tolist())
    overlap, cut = [None, "first", None, "last"][seed % 4], rng.choice(plane)
    parts = [
        whole.isel({member: n, time: t, cut: c}) for n, t, c in boxes(rng, whole, cut, overlap)
    ]
    paths = rng.permutation(save(tmp_path, parts, FORMATS[seed % 3])).tolist()
    assert_in_place(sidr.open(paths, overlap=overlap), whole, rng)


def boxes(rng, whole, dim, overlap):
    steps = spans(rng, 6, bool(overlap))
    return itertools.product(range(3), steps, spans(rng, whole.sizes[dim], bool(overlap)))


def test_members_that_are_cut_at_different_times(tmp_path):
    whole = ensemble()
    cuts = [(0, slice(2)), (0, slice(2, 6)), (1, slice(6)), (2, slice(5)), (2, slice(5, 6))]
    paths = save(tmp_path, [whole.isel(realization=n, time=t) for n, t in cuts], "deflated")
    assert_in_place(sidr.open(paths), whole, np.random.default_rng(0))


@pytest.mark.parametrize("kind", FORMATS)
def test_quarters_of_a_map_through_time(tmp_path, kind):
    whole = weather(shape=(4, 6, 8))
    whole = whole.assign_coords(lon=whole.y * 0.1 + whole.x, band=whole.y * 2)
    halves = [slice(3), slice(3, None)]
    parts = [whole.isel(time=t, y=y, x=x) for x in halves for t in halves for y in halves]
    paths = save(tmp_path, parts, kind, unlimited_dims=["time"])
    dataset = sidr.open(paths)
    assert_in_place(dataset, whole, np.random.default_rng(0))
    corner = source_of(dataset.tas.data).crop((slice(0, 4), slice(4, 6), slice(0, 2)))
    assert {file.name for file in corner.files} == {str(paths[1]), str(paths[3])}
    np.testing.assert_allclose(
        sidr.query(dataset.tas, y=2, x=4).max(), whole.tas.coarsen(y=2, x=4).max()
    )
    for overlap in None, "first":
        with pytest.raises(sidr.SidrError, match=r"part0.*none has time=2000-01-04.*x=6"):
            sidr.open(paths[:-1], overlap=overlap)


def test_one_step_per_file(tmp_path):
    whole = weather(shape=(4, 3, 2)).assign(mean=lambda d: d.tas.mean(["y", "x"]))
    whole = whole.assign_coords(height=2.0, expver=("time", np.array([1, 1, 1, 5], "i4")))
    whole["span"] = ("time", "nv"), np.stack([whole.time.values] * 2, 1)
    whole["y_bounds"] = ("y", "nv"), np.ones((3, 2))
    whole["crs"] = (), np.int32(0), {"grid_mapping_name": "latitude_longitude"}
    whole.time.attrs["bounds"], whole.y.attrs["bounds"] = "span", "y_bounds"
    whole.time.encoding["units"] = "days since 2000-01-01"
    dataset = sidr.open(save(tmp_path, [whole.isel(time=n) for n in (2, 0, 3, 1)]))
    assert_same(dataset, whole)
    assert {file.name for file in source_of(dataset.tas[1:2].data).files} == {
        str(tmp_path / "part3.nc")
    }
    dataset.to_zarr(tmp_path / "copy.zarr", consolidated=False)


def grib_message(date, step, number):
    eccodes = pytest.importorskip("eccodes")
    message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    eccodes.codes_set_key_vals(message, {"dataDate": date, "step": step})
    eccodes.codes_set_values(message, np.arange(eccodes.codes_get_size(message, "values")) + number)
    data = eccodes.codes_get_message(message)
    eccodes.codes_release(message)
    return data


@pytest.mark.parametrize("dates", [[20200101], [20200101, 20200102]])
@pytest.mark.parametrize("preamble", [0, 6000])
def test_grib_steps_are_stacked_as_in_one_file(tmp_path, dates, preamble):
    keys = itertools.product(dates, [24, 0, 6])
    messages = [grib_message(date, step, 1.0 * n) for n, (date, step) in enumerate(keys)]
    for n, message in enumerate(messages):
        (tmp_path / f"{n}.grib").write_bytes(b"TTAA00 \r\n".ljust(preamble)[:preamble] + message)
    (tmp_path / "all").write_bytes(b"".join(messages))
    expected = xr.load_dataset(
        tmp_path / "all", engine="cfgrib", indexpath="", decode_timedelta=True
    )
    found = sidr.open(tmp_path / "*.grib")
    xr.testing.assert_equal(loaded(found), expected)
    np.testing.assert_array_equal(read_in_place(found.t), expected.t)


def test_concat_dim_follows_the_list_or_the_names(tmp_path):
    parts = [weather(shape=(2, 3, 2), seed=n).assign_coords(run=9.0 - n) for n in range(11)]
    paths, rng = save(tmp_path, parts), np.random.default_rng(0)
    for source, chosen in (
        (tmp_path / "*.nc", parts),
        (paths[::-3], parts[::-3]),
        (paths[0], parts[:1]),
    ):
        for dim in "member", "run":
            expected = xr.concat(chosen, dim, data_vars="all", coords="different", compat="equals")
            assert_in_place(sidr.open(source, concat_dim=dim), expected, rng)
    names = {sidr.open(p, concat_dim="m").tas.data.name for p in (paths, paths[::-1], paths[0])}
    assert len(names | {sidr.open(paths[0]).tas.data.name}) == 4


def test_concat_dim_with_members_of_several_files(tmp_path):
    whole = ensemble().drop_vars("realization")
    parts = [whole.isel(realization=n, time=t) for n in range(3) for t in (slice(2), slice(2, 6))]
    paths = save(tmp_path, parts)
    assert_same(sidr.open(paths, concat_dim="realization"), whole)
    with pytest.raises(sidr.SidrError, match="different grids"):
        sidr.open(paths[:2], concat_dim="realization")
    with pytest.raises(sidr.SidrError, match=r"none has realization=2"):
        sidr.open(paths[:5], concat_dim="realization")
    with pytest.raises(sidr.SidrError, match="concat_dim='tas' is a variable"):
        sidr.open(paths, concat_dim="tas")
    assert_same(sidr.open(paths[1::-1], concat_dim="time"), xr.concat(parts[1::-1], "time"))


@pytest.mark.parametrize("calendar", [None, "360_day"])
@pytest.mark.parametrize("steps", [[(1, 4), (4, 3)], [(1, 9), (3, 2), (4, 8)], [(1, 3), (1, 3)]])
def test_overlap_says_which_file_supplies_a_step(tmp_path, steps, calendar):
    parts = [
        weather(f"2000-01-0{day}", (length, 2, 3), n, calendar).assign(
            note=("time", [f"{n}"] * length)
        )
        for n, (day, length) in enumerate(steps)
    ]
    paths, names = save(tmp_path, parts, "deflated"), set()
    with pytest.raises(sidr.SidrError, match=r"part0.*part1.*overlap='first' or 'last'"):
        sidr.open(paths)
    for keep in "first", "last":
        expected = xr.concat(parts, "time").drop_duplicates("time", keep=keep).sortby("time")
        dataset = sidr.open(paths, overlap=keep)
        assert_in_place(dataset, expected, np.random.default_rng(0))
        names.add(dataset.tas.data.name)
    assert len(names) == 2


def test_staggered_grids_are_not_interleaved(tmp_path):
    data = weather(shape=(2, 2, 3))
    with pytest.raises(sidr.SidrError, match="overlap: 'x' runs"):
        sidr.open(save(tmp_path, [data, data.assign_coords(x=data.x + 1)]))


@pytest.mark.parametrize("rounded", [lambda y: y + 1e-14, lambda y: y.astype("f4")])
def test_coordinates_that_differ_by_rounding(tmp_path, rounded):
    whole = ensemble().isel(realization=0, drop=True).assign_coords(lat=np.linspace(-0.2, 0.2, 5))
    early, late = whole.isel(time=slice(2)), whole.isel(time=slice(2, None))
    late = late.assign_coords(lat=rounded(late.lat))
    tiles = [part.isel(lat=rows) for part in (early, late) for rows in (slice(2), slice(2, 5))]
    for parts in [early, late], tiles:
        assert_same(sidr.open(save(tmp_path, parts)), whole)
    other = whole.rename(tas="pr").assign_coords(lat=rounded(whole.lat))
    assert_same(sidr.open(save(tmp_path, [whole, other])), whole.assign(pr=whole.tas))


def test_close_steps_far_from_zero_are_not_rounding(tmp_path):
    whole = xr.Dataset({"tas": ("t", np.arange(4.0))}, {"t": 1.6e9 + np.arange(4) / 2})
    for length in 1, 2:
        parts = [whole.isel(t=slice(n, n + length)) for n in range(0, 4, length)]
        assert_same(sidr.open(save(tmp_path, parts)), whole)


LABELS = {
    "station_name": (["aa", "bb"], ["bb", "aa"], {}),
    "site": ([b"aa", b"bb"], [b"aa", b"cc"], {}),
    "wmo_id": ([10.0**8, 10.0**8 + 1], [10.0**8, 10.0**8 + 2], {}),
    "key": ([1, 2], [1, 3], {"cf_role": "timeseries_id"}),
    "north": ([50.5, 51.5], [50.5, 52.5], {"units": "degrees_north"}),
    "elevation": ([3.5, 800], [800, 3.5], {}),
}


def stations(day, name, values, attrs):
    variables = {"tas": (("time", "station"), [[day, -day]]), name: ("station", values, attrs)}
    return xr.Dataset(variables, {"time": [day]})


@pytest.mark.parametrize("kind", FORMATS[:2])
@pytest.mark.parametrize("name", LABELS)
def test_rows_in_another_order_are_refused(tmp_path, name, kind):
    first, second, attrs = LABELS[name]
    parts = [stations(1.0, name, first, attrs), stations(2.0, name, second, attrs)]
    stacked = [[part.isel(time=0) for part in parts]] if name != "elevation" else []
    for files in parts, *stacked:
        with pytest.raises(sidr.SidrError, match=f"part0.*part1.*{name}"):
            sidr.open(save(tmp_path, files, kind))
    agreeing = sidr.open(save(tmp_path, [parts[0], stations(2.0, name, first, attrs)], kind))
    np.testing.assert_array_equal(agreeing.tas, [[1, -1], [2, -2]])
    assert agreeing[name].dims == ("station",)


def test_a_column_that_is_no_label_follows_its_file(tmp_path):
    parts = [stations(day, "count", [day, 7], {}) for day in (1.0, 2.0)]
    np.testing.assert_array_equal(sidr.open(save(tmp_path, parts))["count"], [[1, 7], [2, 7]])


def test_tracks_are_data_though_they_are_latitudes(tmp_path):
    time = pd.date_range("2000", periods=2, unit="ns")
    parts = [xr.Dataset({"lat": ("time", [n, 9.0])}, {"time": time}) for n in range(2)]
    assert_same(sidr.open(save(tmp_path, parts), concat_dim="m"), xr.concat(parts, "m"))

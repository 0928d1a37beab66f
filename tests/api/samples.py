"""Small inputs for the tests: hand-made ones, and Hypothesis strategies for the rest."""

import atexit
import tempfile
import uuid
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from hypothesis import strategies as st

import dask_sidr as sidr
from tests import oracle

CALENDARS = ("standard", "noleap", "360_day", "all_leap", "julian", "proleptic_gregorian")


def line(values, dtype=None):
    return xr.DataArray(np.array(values, dtype), dims="x")


def series(values, start="2000-01-01", freq="D", calendar="standard"):
    cftime = calendar != "standard"
    times = xr.date_range(
        start, periods=len(values), freq=freq, calendar=calendar, use_cftime=cftime
    )
    return xr.DataArray(np.asarray(values), {"time": times}, name="v")


def climate(calendar="standard", days=90):
    """A Dataset with the furniture of a CMIP file."""
    edges = series(np.zeros(days + 1), calendar=calendar).time.values
    noise = np.random.default_rng(0).normal(280, 5, (days, 4, 6)).astype("f4")
    lat = np.array([60.0, 40, 20, 0])
    tas = {"units": "K", "cell_methods": "area: mean", "grid_mapping": "crs", "long_name": "Air"}
    ds = xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), noise, tas),
            "time_bnds": (("time", "bnds"), np.stack([edges[:-1], edges[1:]], 1)),
            "lat_bnds": (("lat", "bnds"), np.stack([lat + 10, lat - 10], 1)),
            "crs": ((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "time": ("time", edges[:-1] + (edges[1] - edges[0]) / 2, {"bounds": "time_bnds"}),
            "lat": ("lat", lat, {"bounds": "lat_bnds", "units": "degrees_north"}),
            "lon": ("lon", np.arange(0, 360, 60), {"units": "degrees_east"}),
            "height": ((), 2.0, {"units": "m"}),
        },
        {"title": "sample"},
    )
    ds.time.encoding = {"units": "hours since 2000-01-01", "calendar": calendar, "dtype": "i4"}
    return ds


def refuse_to_compute(*args, **options):
    """A Dask scheduler for code that must read nothing."""
    raise AssertionError("a graph was computed")


@dataclass
class Case:
    """A query of ``source``, whose values and labels are those of ``array`` in memory."""

    array: xr.DataArray
    source: xr.DataArray
    rules: dict
    boundary: str
    options: dict

    @property
    def question(self):
        return self.array, self.rules, self.boundary

    def query(self):
        return sidr.query(self.source, self.rules, boundary=self.boundary, **self.options)


TIME_NAMES = ("time", "valid_time", "Time", "step", "month", "bins")
SPACE_NAMES = (("y", "x"), ("latitude", "lon"), ("dim_0", "grid cell"), ("group", "index"))
ATTRS = (
    {},
    {"units": "K", "standard_name": "air_temperature", "cell_methods": "area: mean"},
    # Attributes that would change the values if anything decoded them a second time.
    {"scale_factor": 0.5, "add_offset": 3.0, "_FillValue": 1, "valid_range": np.array([0, 1])},
    {"units": 1, "grid_mapping": "absent", "bounds": "absent", "flags": ["a", "b"]},
)
_FOLDER = tempfile.TemporaryDirectory(prefix="sidr-cases-")
atexit.register(_FOLDER.cleanup)

tile_rules = st.builds(
    sidr.Tiles, st.integers(1, 7), st.none() | st.integers(1, 7), st.integers(-4, 4)
)


def _rules(n, index):
    wrapped = st.builds(sidr.Rolling, st.integers(1, min(n, 6)), st.booleans(), st.just(True))
    anywhere = [
        st.integers(1, 5),
        tile_rules,
        st.builds(sidr.Rolling, st.integers(1, 7), st.booleans()),
        wrapped,
        st.just(...),
        st.builds(sidr.Repeat, st.integers(1, 2)),
    ]
    parts = st.sampled_from(["dayofyear", "month", "season", "hour"])
    cycles = st.builds(sidr.Cycle, parts, st.sampled_from([1, 3, 5]))
    frequencies = st.sampled_from(["MS", "ME", "QS-DEC", "YS", "45D"])
    if isinstance(index, pd.TimedeltaIndex):
        return st.sampled_from(["4D", "100h", "45D"]) | st.one_of(anywhere)
    return st.one_of(anywhere if index is None else [cycles, frequencies, st.one_of(anywhere)])


@st.composite
def _times(draw, n, rng):
    """An index of any kind that has calendar bins, in any order."""
    kind = draw(st.sampled_from([*CALENDARS[:3], "durations", "Europe/Berlin", "Pacific/Auckland"]))
    step = draw(st.sampled_from(["6h", "5D", "510h"]))
    if kind in CALENDARS:
        times = series(np.zeros(2 * n), "1999-11-27", step, kind).indexes["time"]
    elif kind == "durations":
        times = pd.timedelta_range(0, periods=2 * n, freq=step)
    else:
        times = pd.date_range("2000-03-17", periods=2 * n, freq=step, tz=kind)
    times = times[np.sort(rng.choice(2 * n, n, replace=False))]
    order = draw(st.sampled_from(["sorted"] * 4 + ["reversed", "shuffled", "missing"]))
    if order == "missing" and not isinstance(times, xr.CFTimeIndex) and n > 1:
        times = times.where(np.arange(n) != rng.integers(n))
    return {"reversed": times[::-1], "shuffled": times[rng.permutation(n)]}.get(order, times)


def _chunks(n):
    cuts = st.sets(st.integers(0, n), max_size=4)
    return cuts.map(lambda cut: tuple(np.diff(sorted({0, n, *cut})).tolist()))


@st.composite
def _held(draw, array):
    """The unlabelled array as a user might have it: in memory, in Dask, or opened from a file."""
    chunks = {dim: draw(_chunks(n)) for dim, n in array.sizes.items()}
    way = draw(st.sampled_from(["dask"] * 4 + ["memory", "sidr", "xarray", "xarray and dask"]))
    if way in ("dask", "memory") or array.dtype.kind == "m":
        return array if way == "memory" else array.chunk(chunks)
    path, stored = f"{_FOLDER.name}/{uuid.uuid4().hex}.nc", [max(each) for each in chunks.values()]
    native = array.astype(array.dtype.newbyteorder("="))
    native.to_netcdf(path, encoding={"v": {"chunksizes": stored}})
    if way == "sidr":
        return sidr.open(path).v
    return xr.open_dataset(path, chunks=None if way == "xarray" else {}).v


@st.composite
def _expression(draw, array, rng):
    """One step that a user might take before a query, as a function of the array."""
    dim = draw(st.sampled_from(array.dims))
    n = array.sizes[dim]
    start, stride = draw(st.integers(0, n - 1)), draw(st.sampled_from([1, 1, 2, -1, -3]))
    picks, mask = rng.integers(n, size=n), (rng.random(n) < 0.7) | (np.arange(n) == start)
    order = draw(st.permutations(array.dims))
    steps = {
        "slice": lambda a: a.isel({dim: slice(start, None, stride)}),
        "list": lambda a: a.isel({dim: picks}),
        "mask": lambda a: a.isel({dim: mask}),
        "transpose": lambda a: a.transpose(*order),
        "concat": lambda a: xr.concat([a.isel({dim: slice(start, None)}), a.isel({dim: [0]})], dim),
    }
    if array.dtype.kind in "if":
        steps["arithmetic"] = lambda a: 2 * a - a.isel({dim: start}, drop=True)
        steps["constant"] = lambda a: a - 3
    if array.dtype.kind in "fm":
        steps["where"] = lambda a: a.where(a > a.dtype.type(-2, *_unit(a.dtype)))
    return steps[draw(st.sampled_from(sorted(steps)))]


def _unit(dtype):
    return np.datetime_data(dtype)[:1] if dtype.kind == "m" else ()


def _values(rng, shape, dtype, missing):
    values = rng.integers(0 if dtype.kind in "ub" else -40, 2 if dtype.kind == "b" else 40, shape)
    if dtype.kind in "fm":
        values = np.where(rng.random(shape) < missing, np.nan, values / 8)
    return (values * 8000 if dtype.kind == "m" else values).astype(dtype)


@st.composite
def _inputs(draw, dtype, time, rng):
    """An array in memory, and the same array as the query gets it."""
    dims = draw(st.permutations([time, *draw(st.sampled_from(SPACE_NAMES))]))
    dims = dims[: draw(st.integers(1, 3))]
    shape = [draw(st.integers(1, 24 if dim == time else 7)) for dim in dims]
    values = _values(rng, shape, dtype, draw(st.sampled_from([0, 0.2, 0.9])))
    array = xr.DataArray(values, dims=dims, name="v")
    pair = [array, draw(_held(array))]
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        pair = list(map(draw(_expression(pair[0], rng)), pair))
    coords = {
        dim: 50 - 2.5 * np.arange(n) for dim, n in pair[0].sizes.items() if rng.random() < 0.5
    }
    if time in dims and draw(st.integers(0, 7)) < 7:
        coords[time] = draw(_times(pair[0].sizes[time], rng)).rename(time)
    attrs = draw(st.sampled_from(ATTRS))
    array, source = (each.assign_coords(coords).assign_attrs(attrs) for each in pair)
    if time in coords and draw(st.integers(0, 3)) == 3:
        source = source.swap_dims({time: "record"})
    return array, source


@st.composite
def cases(draw, dtypes=("f8", "f4", "i2", "i8", "u1", "?", ">f4")):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    time = draw(st.sampled_from(TIME_NAMES))
    array, source = draw(_inputs(np.dtype(draw(st.sampled_from(dtypes))), time, rng))
    dated = (
        {time: array.indexes[time]} if time in array.coords and array[time].dtype != "f8" else {}
    )
    queried = draw(st.lists(st.sampled_from(array.dims), min_size=1, unique=True))
    rules = {dim: draw(_rules(array.sizes[dim], dated.get(dim))) for dim in queried}
    if time not in rules and "record" in source.dims:
        source = source.swap_dims(record=time)
    boundary = draw(st.sampled_from(["pad", "trim", "exact"]))
    if any(oracle.groups(array, dim, rule, boundary) is None for dim, rule in rules.items()):
        boundary = "pad"
    options = {
        "memory": draw(st.sampled_from(["256MiB", "1MiB", "128KiB"])),
        "keyblocks": draw(st.none() | st.integers(1, 12)),
    }
    return Case(array, source, rules, boundary, options)

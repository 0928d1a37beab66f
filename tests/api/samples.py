"""Small inputs for the tests: hand-made ones, and Hypothesis strategies for the rest."""

from dataclasses import dataclass

import numpy as np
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
    """An array in memory, a query of it, and the chunks that the query sees it in."""

    array: xr.DataArray
    rules: dict
    boundary: str
    chunks: dict | None
    options: dict

    @property
    def question(self):
        return self.array, self.rules, self.boundary

    def query(self):
        source = self.array if self.chunks is None else self.array.chunk(self.chunks)
        return sidr.query(source, self.rules, boundary=self.boundary, **self.options)


tile_rules = st.builds(
    sidr.Tiles, st.integers(1, 7), st.none() | st.integers(1, 7), st.integers(-4, 4)
)


def _rules(n, dated):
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
    return st.one_of([cycles, frequencies, st.one_of(anywhere)] if dated else anywhere)


@st.composite
def _times(draw, n, rng):
    calendar = draw(st.sampled_from(CALENDARS[:3]))
    step = draw(st.sampled_from(["6h", "5D", "510h"]))
    times = series(np.zeros(2 * n), "1999-11-27", step, calendar).time.values
    times = times[np.sort(rng.choice(2 * n, n, replace=False))]
    order = draw(st.sampled_from(["sorted"] * 4 + ["reversed", "shuffled", "missing"]))
    if order == "missing" and calendar == "standard" and n > 1:
        times[rng.integers(n)] = np.datetime64("NaT", "ns")
    return {"reversed": times[::-1], "shuffled": rng.permutation(times)}.get(order, times)


def _chunks(n):
    cuts = st.sets(st.integers(0, n), max_size=4)
    return cuts.map(lambda cut: tuple(np.diff(sorted({0, n, *cut})).tolist()))


@st.composite
def cases(draw, dtypes=("f8", "f4", "i2", "i8", "u1", "?", ">f4")):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    dims = draw(st.permutations(["time", "y", "x"]))[: draw(st.integers(1, 3))]
    sizes = {dim: draw(st.integers(1, 24 if dim == "time" else 7)) for dim in dims}
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    values = rng.integers(
        0 if dtype.kind in "ub" else -40, 2 if dtype.kind == "b" else 40, [*sizes.values()]
    )
    if dtype.kind == "f":
        values = np.where(
            rng.random(values.shape) < draw(st.sampled_from([0, 0.2, 0.9])), np.nan, values / 8
        )
    coords = {"time": draw(_times(sizes["time"], rng))} if "time" in dims else {}
    array = xr.DataArray(values.astype(dtype), coords, dims, name="v")
    queried = draw(st.lists(st.sampled_from(dims), min_size=1, unique=True))
    rules = {dim: draw(_rules(sizes[dim], dim == "time")) for dim in queried}
    boundary = draw(st.sampled_from(["pad", "trim", "exact"]))
    if any(oracle.groups(array, dim, rule, boundary) is None for dim, rule in rules.items()):
        boundary = "pad"
    chunks = draw(st.fixed_dictionaries({dim: _chunks(n) for dim, n in sizes.items()}) | st.none())
    options = {
        "memory": draw(st.sampled_from(["256MiB", "1MiB", "128KiB"])),
        "keyblocks": draw(st.none() | st.integers(1, 12)),
    }
    return Case(array, rules, boundary, chunks, options)

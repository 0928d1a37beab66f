"""Runs every atmos and land indicator of xclim with and without ``sidr.accelerate(force=True)``.

Usage: python ci/xclim_registry.py [--seed N] [--cache FOLDER] [--graphs] [NAME ...]

It names each indicator whose accelerated graph leaves a step of the record's size to Dask, and each
whose result differs. It fails on any difference, and if too few indicators leave no such step.
With a seed, each indicator gets a calendar and a frequency at random, and only differences fail.
"""

import argparse
import inspect
import math
import pickle
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import dask
import numpy as np
import xarray as xr
from dask.utils import key_split
from xclim.core import VARIABLES
from xclim.core.calendar import percentile_doy
from xclim.core.indicator import Indicator
from xclim.indicators import atmos, land

import dask_sidr as sidr

LEAST_WHOLLY_TAKEN = 155
CALENDARS = ("standard", "noleap", "360_day", "all_leap")
FREQUENCIES = ("YS", "YE", "YS-JUL", "QS-DEC", "2QS-OCT", "6MS")
GRID = {
    "lat": ("lat", [40.0, 48.0], {"units": "degrees_north", "standard_name": "latitude"}),
    "lon": [0.0, 1.0, 2.0],
}
# A step has the record's size if it has more than this many values for each cell of the grid.
MOST_STEPS = 80
# Each variable's mean, yearly swing and noise. Values below zero become zero.
CLIMATE = {
    "tas": (281, 15, 4),
    "tasmin": (277, 17, 4),
    "tasmax": (288, 18, 4),
    "hurs": (60, 5, 8),
    **dict.fromkeys(["pr", "prc", "evspsbl", "evspsblpot", "smd"], (1e-5, 2e-5, 1e-4)),
    "prsn": (0, -4e-5, 4e-5),
    "snd": (0.02, -0.3, 0.05),
    "snw": (5, -60, 10),
    **dict.fromkeys(["sfcWind", "sfcWindmax", "ua"], (6, 1, 4)),
    **dict.fromkeys(["rivo", "discharge", "gwl"], (50, 20, 6)),
}
ALIASES = {"wb": "pr", "drought_factor": "hurs"}
# A fit to three years magnifies the rounding of float32, even between xclim's own chunkings.
FITS = ("spi", "spei", "sgi", "ssi")
WHOLE_SERIES = ("cffwis", "dc", "dmc", "df", "kbdi")
# Arguments that have no default, or one that xclim itself refuses.
ARGUMENTS = {
    "cold_spell_days": {"thresh": "-5 degC"},
    "cool_night_index": {"freq": "YS"},
    "last_spring_frost": {"thresh": "0 degC"},
    "max_n_day_precipitation_amount": {"window": 5},
    "runoff_ratio": {"area": "100 km2"},
}


def stored(folder: Path, step: str, calendar: str) -> xr.Dataset:
    """Return three years of made-up weather with a few gaps, opened from a Zarr store."""
    time = xr.date_range("2003", "2006", freq=step, inclusive="left", calendar=calendar)
    rng, data = np.random.default_rng(0), xr.Dataset(coords={"time": time, **GRID})
    summer = -np.cos(np.asarray(time.dayofyear) / 365 * 2 * np.pi)[:, None, None]
    for name, (mean, swing, noise) in CLIMATE.items():
        weather = rng.normal(size=(time.size + 2, 2, 3))
        weather = (weather[2:] + weather[1:-1] + weather[:-2]) / math.sqrt(3)
        values = (mean + swing * summer + noise * weather).clip(0).astype("f4")
        values[:, 0, 0] = values[500:503, 1, 1] = np.nan
        known = VARIABLES[name]
        attrs = {key: known[key] for key in ("standard_name", "cell_methods") if key in known}
        data[name] = ("time", *GRID), values, attrs | {"units": known["canonical_units"]}
    data.chunk(time=time.size // 3 + 35).to_zarr(folder / calendar / step, zarr_format=2)
    return xr.open_zarr(folder / calendar / step)


def inputs(indicator: Indicator, record: Callable, seed: int | None) -> dict[str, object]:
    """Return the arguments that an indicator needs. Percentiles are loaded."""
    given: dict[str, object] = dict(ARGUMENTS.get(indicator.identifier, {}))
    calendar, draw = "standard", random.Random(f"{seed} {indicator.identifier}").choice
    if seed is not None:
        calendar = draw(CALENDARS)
        if "freq" in inspect.signature(indicator).parameters:
            given["freq"] = draw(FREQUENCIES)
    data = record("h" if indicator.src_freq == "h" else "D", calendar)
    if indicator.identifier in FITS:
        data = data.astype(float)
    if indicator.identifier in WHOLE_SERIES:
        data = data.chunk(time=-1)
    for name, parameter in indicator.parameters.items():
        if parameter.kind.name != "VARIABLE" and name != "prsn":
            continue
        if name.endswith("_per"):
            usual = percentile_doy(data[name.removesuffix("_per")].compute(), per=75)
            given[name] = usual.sel(percentiles=75)
        elif name == "pr_annual":
            given[name] = xr.DataArray(800.0, attrs={"units": "mm/year"})
        else:
            given[name] = data[ALIASES.get(name, name)]
    return given


def result(indicator: Indicator, given: dict[str, object]) -> xr.Dataset:
    """Return an indicator's lazy outputs."""
    found = indicator(**given)
    if isinstance(found, xr.Dataset):
        return found
    return xr.merge(found if isinstance(found, tuple) else [found])


def left_to_dask(outputs: xr.Dataset) -> list[str]:
    """Return the names of the steps of the record's size that Dask's own tasks would run."""
    graph = outputs.__dask_graph__()
    if graph is None:
        return ["computed at once"]
    least = MOST_STEPS * outputs.sizes.get("lat", 2) * outputs.sizes.get("lon", 3)
    large = (
        key_split(name)
        for name, layer in graph.layers.items()
        if not name.startswith("sidr-")
        and math.prod((layer.collection_annotations or {}).get("shape", ())) > least
    )
    return list(dict.fromkeys(large))


def difference(found: xr.Dataset, expected: xr.Dataset) -> str | None:
    """Return how two loaded results differ in values, labels, dtypes or attributes, if they do."""
    try:
        np.testing.assert_equal(list(found), list(expected))
        xr.testing.assert_identical(*(xr.Dataset(coords=x.coords) for x in (found, expected)))
        np.testing.assert_equal(found.attrs | {"history": ""}, expected.attrs | {"history": ""})
        for name, theirs in expected.data_vars.items():
            ours, scale = found[name], float(abs(theirs.astype(float)).fillna(0).max())
            xr.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5 * scale)
            np.testing.assert_equal(ours.dtype, theirs.dtype)
            np.testing.assert_equal(ours.attrs | {"history": ""}, theirs.attrs | {"history": ""})
    except AssertionError as error:
        return " ".join(str(error).split())[:400]
    return None


def check(name: str, indicator: Indicator, given: dict, cache: Path | None) -> tuple[bool, bool]:
    """Print what is amiss with an indicator. Return whether it is wholly taken, and if it differs.

    Values are compared only if there is a ``cache``, the folder for xclim's own results.
    """
    try:
        with sidr.accelerate(force=True):
            found = result(indicator, given)
        left, failure = left_to_dask(found), None
        found = found.compute() if cache else found
    except Exception as error:
        left, failure = [f"{type(error).__name__}: {error}"[:200]], error
    if left:
        print(f"{name} leaves {', '.join(left)}", flush=True)
    if cache is None:
        return not left, False
    if not (path := cache / f"{name}.pickle").exists():
        try:
            expected: object = result(indicator, given).compute()
        except Exception as error:
            expected = repr(error)
        path.write_bytes(pickle.dumps(expected))
    expected = pickle.loads(path.read_bytes())
    if isinstance(expected, xr.Dataset) and not failure:
        differs = difference(found, expected)
    else:
        differs = None if str(expected) == repr(failure) else f"{failure!r} for {expected}"[:400]
    if differs:
        print(f"{name} DIFFERS: {differs}", flush=True)
    return not left, bool(differs)


def main() -> int:
    """Check the indicators, print the totals, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the indicators to check; all by default")
    parser.add_argument("--seed", type=int, help="vary the calendars and the frequencies")
    parser.add_argument("--cache", type=Path, help="a folder that keeps xclim's own results")
    parser.add_argument("--graphs", action="store_true", help="compare no values")
    options = parser.parse_args()
    indicators = {
        name: each
        for module in (atmos, land)
        for name, each in vars(module).items()
        if isinstance(each, Indicator) and name[0] != "_" and name in (options.names or [name])
    }
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="sync"):
        record, seed = lru_cache(partial(stored, Path(folder))), options.seed
        cache = None if options.graphs else options.cache or Path(folder)
        outcomes = [
            check(
                name if seed is None else f"{name}-{seed}", each, inputs(each, record, seed), cache
            )
            for name, each in indicators.items()
        ]
    taken, differing = map(sum, zip(*outcomes, strict=True))
    compared = f", and {differing} differ" if cache else ""
    print(f"Of {len(outcomes)} indicators, {taken} leave no large step to Dask{compared}.")
    is_counted = not options.names and seed is None
    return int(differing > 0 or (is_counted and taken < LEAST_WHOLLY_TAKEN))


if __name__ == "__main__":
    sys.exit(main())

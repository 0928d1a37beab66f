"""Finds the time bounds of a query's input: in the object, or in the file that xarray opened."""

import functools
import numbers
import os
from collections.abc import Hashable, Mapping
from contextlib import suppress

import xarray as xr

from dask_sidr.api.open import open as open_source
from dask_sidr.errors import SidrError
from dask_sidr.inspection import Labelled
from dask_sidr.rules.definitions import Repeat, Tiles
from dask_sidr.rules.intervals import MIDDLES, lacks_bounds, noted, with_note


def with_intervals(obj: Labelled, rules: Mapping[Hashable, object]) -> Labelled:
    """Return the object with the middles of its steps noted, for the rules that go by dates.

    Rolling windows count among those, since their result keeps the stamps and not the bounds.
    """
    for dim, rule in rules.items():
        if rule is ... or isinstance(rule, numbers.Real | Tiles | Repeat):
            continue
        obj = noted(obj, dim)
        if lacks_bounds(obj, dim) and os.path.isfile(path := obj[dim].encoding.get("source", "")):
            time = _stored_times(path, os.stat(path).st_mtime_ns).get(dim)
            if time is not None and MIDDLES in time.encoding:
                obj = with_note(obj, dim, time.encoding[MIDDLES])
    return obj


@functools.lru_cache(maxsize=32)
def _stored_times(path: str, version: int) -> dict[Hashable, xr.Variable]:
    """Return the indexed coordinates of one version of a file, or none if it cannot be read."""
    with suppress(SidrError):
        stored = open_source(path)
        return {name: stored.variables[name] for name in stored.xindexes}
    return {}

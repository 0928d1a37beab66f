"""Finds the time bounds of a query's input: in the object, or in the file that xarray opened."""

import functools
import numbers
import os
from collections.abc import Hashable
from contextlib import suppress

from dask_sidr.api.open import open as open_source
from dask_sidr.errors import SidrError
from dask_sidr.inspection import Labelled, bounds_links
from dask_sidr.io.write.bounds import PERIODS
from dask_sidr.rules.definitions import Repeat, Rolling, Tiles
from dask_sidr.rules.intervals import MIDDLES, Middles, middles_note, needs_bounds


def note_intervals(obj: Labelled, dim: Hashable, rule: object) -> None:
    """Note the middle of each time step's CF bounds in the encoding of ``dim``, in place.

    Calendar bins and cycles assign a step by that middle, since its label may be the interval's
    end. Rolling windows need the note too, since their result keeps the labels and not the bounds.
    Nothing is done if ``rule`` is tiles, repeats or ``...``. If the object has lost its bounds,
    they are read from the file that it came from.
    """
    if rule is ... or isinstance(rule, numbers.Real | Tiles | Repeat) or dim not in obj.coords:
        return
    time = obj.coords.variables[dim]
    time.encoding |= middles_note(obj, dim)
    if isinstance(rule, Rolling):
        # A window keeps its label, and covers more than that label's period.
        time.encoding.pop(PERIODS, None)
    if needs_bounds(obj, dim) and os.path.isfile(path := time.encoding.get("source", "")):
        stored = _stored_middles(path, os.stat(path).st_mtime_ns)
        for link in stored.keys() & bounds_links(time):
            time.encoding[MIDDLES] = stored[link]


@functools.lru_cache(maxsize=32)
def _stored_middles(path: str, version: int) -> dict[str, Middles | None]:
    """Read the middles of the time bounds in a file, by the name of the bounds variable.

    None means that the time labels can be used as they are. ``version`` only keys the cache. A file
    that `sidr.open` cannot read gives an empty dict, so its labels are taken as they are too.
    """
    with suppress(SidrError):
        coords = open_source(path).coords.variables.values()
        times = [each for each in coords if MIDDLES in each.encoding]
        return {link: each.encoding[MIDDLES] for each in times for link in bounds_links(each)}
    return {}

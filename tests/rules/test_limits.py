"""A rule of an absurd size is refused before anything of that size is made."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr

DAYS = xr.DataArray(np.ones(11_000), {"time": xr.date_range("1991", periods=11_000)})
RULES = {
    "window": lambda: sidr.Cycle("dayofyear", window=1_000_001),
    "window beyond the cycle": lambda: sidr.Cycle("month", window=50_001),
    "tiles": lambda: sidr.Tiles(10**12, stride=1, offset=-(10**12)),
    "repeat": lambda: sidr.Repeat(10**12),
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_refusal_takes_little_memory(rule):
    tracemalloc.start()
    try:
        with pytest.raises(sidr.SidrError, match=r"pass (a|the) (smaller|shorter|few)"):
            sidr.query(DAYS, time=rule(), boundary="pad")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20

"""The two sides of each row in the docs' table for xarray give the same values."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import climate

PAGE = (Path(__file__).parents[2] / "docs" / "translation.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `(x\..*)` \| `(.*)` \|$", PAGE, re.MULTILINE)


def test_the_table_is_found():
    assert len(ROWS) > 10


@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[ours for _, ours in ROWS])
def test_row(theirs, ours):
    x = climate().tas.astype("f8") - 280
    names = {"x": x, "w": np.cos(np.radians(x.lat)), "np": np, "xr": xr}
    names |= {
        name: getattr(sidr, name) for name in ("Cycle", "Repeat", "Rolling", "Tiles", "query")
    }
    with oracle.plain_xarray():
        expected = eval(theirs, names).compute()
    result = eval(ours, names).compute()
    result = result.tas if isinstance(result, xr.Dataset) else result
    np.testing.assert_allclose(result, expected.transpose(*result.dims), atol=1e-10)

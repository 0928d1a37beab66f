"""``--expr`` gives what the same arithmetic gives in xarray, and runs nothing else."""

import numpy as np
import pytest
import xarray as xr

from tests.cli.test_syntax import computed


def test_derived_variables(ds):
    found = computed(
        "--expr 'c = tas - 273.15' --expr 'd=where((c < -273) & ~(pr > 9), hypot(c, 2**2), nan)' "
        "--var d --over time=MS --op max"
    )
    c = ds.tas - 273.15
    expected = xr.where((c < -273) & ~(ds.pr > 9), np.hypot(c, 4), np.nan).resample(time="MS").max()
    np.testing.assert_allclose(found.d, expected.transpose(*found.d.dims), rtol=1e-6)
    assert found.d.notnull().any() and "units" not in found.d.attrs


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tsa + 1", "unknown variable 'tsa'"),
        ("tas.mean()", "not allowed"),
        ("print(tas)", "not allowed"),
        ("0 < tas < 1", "not allowed"),
        ("sqrt(tas, pr)", "takes 1"),
        ("tas +", "cannot be worked out"),
        ("tas * 9**9**9", "cannot be worked out"),
        ("1 + 2", "no variable"),
    ],
)
def test_refusals(ds, sh, text, words):
    done = sh(f"explain tas_*.nc --expr 'x={text}' --over time=MS --op max")
    (message,) = done.stderr.splitlines()
    assert done.exit_code != 0 and words in message

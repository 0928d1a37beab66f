"""``run`` without an operator copies, and ``--chunks`` sets the output's chunks."""

import pytest
import xarray as xr


@pytest.mark.parametrize(("output", "key"), [("o.zarr", "chunks"), ("o.nc", "chunksizes")])
def test_files_are_copied_into_series(ds, sh, output, key):
    assert sh(f"run tas_*.nc --chunks time=-1,lat=3 -o {output}").exit_code == 0
    with xr.open_dataset(output) as found:
        xr.testing.assert_equal(found, ds)
        assert found.tas.encoding[key] == (731, 3, 2)


def test_a_selection_is_copied_and_brought_up_to_date(ds, sh):
    line = "run {} --var pr --sel site=Québec -o o.zarr"
    assert sh(line.format("tas_2003.nc")).exit_code == 0
    assert sh(line.format("tas_*.nc --update")).exit_code == 0
    xr.testing.assert_equal(xr.open_dataset("o.zarr").pr, ds.pr.sel(site="Québec"))


def test_a_result_gets_the_chunks(ds, sh):
    sh("run tas_*.nc --var tas --over time=MS --op max --chunks time=5 --chunks lat=1 -o o.zarr")
    found = xr.open_dataset("o.zarr").tas
    assert found.encoding["chunks"][:2] == (5, 1)
    xr.testing.assert_equal(found, ds.tas.resample(time="MS").max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--over time=MS", "needs an --op"),
        ("--chunks time", "--chunks takes DIM=LENGTH"),
        ("--chunks lon=2", "unknown dimension 'lon'"),
        ("--var tas --op filter:above=1 --chunks lat=1", "--chunks needs a result on a grid"),
    ],
)
def test_refusals(ds, sh, options, message):
    result = sh(f"run tas_2003.nc {options} -o o.zarr")
    assert result.exit_code == 1 and message in result.output

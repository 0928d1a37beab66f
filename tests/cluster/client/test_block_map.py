import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.cluster.scheduler.block_map import BlockMap


@pytest.fixture(scope="module", params=["standard", "360_day"])
def block_map(request):
    time = xr.date_range("2000-01", periods=36, freq="MS", calendar=request.param)
    coords = {"time": time, "lat": np.float32([60.1, 40.1, 20.1])}
    array = xr.DataArray(np.zeros((36, 3, 4)), coords, ("time", "lat", "x"), name="v")
    return BlockMap(array.chunk(time=12, lat=1, x=2).to_dataset())


def along(block_map, region, axis):
    found = (block_map.address(number).position[axis] for number in block_map.find(region, "first"))
    return list(dict.fromkeys(found))


@pytest.mark.parametrize(
    ("region", "axis", "expected"),
    [
        ({"time": "2001"}, 0, [1]),
        ({"time": "2002-03-01"}, 0, [2]),
        ({"time": slice("2000-12", "2001-01")}, 0, [0, 1]),
        ({"time": slice("2001", None)}, 0, [1, 2]),
        ([{"time": "2002"}, {"time": "2000"}], 0, [2, 0]),
        ({"lat": slice(20, 61)}, 1, [0, 1, 2]),
        ({"lat": slice(61, 30)}, 1, [0, 1]),
        ({"lat": 40.1}, 1, [1]),
        ({"lat": [20.1, 60.1]}, 1, [0, 2]),
        ({"x": 3}, 2, [1]),
        ({"x": slice(0, 2)}, 2, [0]),
    ],
)
def test_regions_are_read_as_sel_reads_them(block_map, region, axis, expected):
    assert along(block_map, region, axis) == expected


@pytest.mark.parametrize(
    ("region", "kind", "words"),
    [
        ({"time": "1999"}, ValueError, "time='1999'.*runs from 2000-01-01"),
        ({"time": slice("2010", "2020")}, ValueError, "matches nothing"),
        ({"time": "soon"}, ValueError, "matches nothing"),
        ({"time": slice(1.5, 2)}, ValueError, "matches nothing"),
        ({"lat": "north"}, ValueError, "matches nothing"),
        ({"lat": slice(41, 59)}, ValueError, "matches nothing"),
        ({"x": 4}, ValueError, "runs from 0 to 3"),
        ({"depth": 0}, ValueError, "'depth'.*'time', 'lat', 'x'"),
        ([{"x": 0}, {"x": 9}], ValueError, "x=9"),
        ("2001", TypeError, "maps dimensions"),
    ],
)
def test_bad_regions_are_refused(block_map, region, kind, words):
    with pytest.raises(kind, match=words) as caught:
        block_map.find(region, "first")
    assert isinstance(caught.value, sidr.SidrError)


def test_variables_advance_in_step_and_a_region_takes_all_of_one_that_lacks_its_dimension():
    dataset = xr.Dataset(
        {"a": ("t", np.zeros(4)), "b": ("t", np.zeros(4)), "fixed": ("y", [0]), "eager": ((), 0)},
        {"t": pd.date_range("2000", periods=4)},
    )
    block_map = BlockMap(dataset.chunk(t=2))
    assert [block_map.address(n).variable for n in range(len(block_map))] == [
        "a",
        "b",
        "a",
        "b",
        "fixed",
    ]
    assert block_map.find({"t": "2000-01-02"}, "first") == [0, 1, 4]

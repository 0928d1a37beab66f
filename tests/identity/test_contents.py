"""The search for the files that a graph's objects refer to."""

import threading
from functools import partial

import numpy as np
import xarray as xr
import zarr

from dask_sidr.identity.contents import Contents


def test_files_are_found_inside_other_objects_and_past_one_that_cannot_be_pickled(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4))
    view = np.asarray(np.load(tmp_path / "a.npy", mmap_mode="r"))[1:]
    xr.Dataset({"v": ("x", [1, 2])}).to_netcdf(tmp_path / "b.nc")
    group = zarr.open_group(tmp_path / "c.zarr")
    array = group.create_array("v", shape=(2,), dtype="f4")
    with xr.open_dataset(tmp_path / "b.nc") as opened:
        objects = [threading.Lock(), lambda: view, partial(len, opened.v), {"a": [array, group]}]
        found = {file.path for file in Contents(objects).files}
    assert found == {str(tmp_path / name) for name in ("a.npy", "b.nc", "c.zarr/v")}


def test_the_paths_of_data_files_are_mentioned(tmp_path):
    for name in "a.nc", "b.nc", "notes.txt":
        (tmp_path / name).touch()
    paths = [tmp_path / "a.nc", *(str(tmp_path / name) for name in ("b.nc", "c.nc", "notes.txt"))]
    assert Contents([paths]).mentioned == {str(tmp_path / "a.nc"), str(tmp_path / "b.nc")}

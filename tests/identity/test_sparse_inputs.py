"""An input that lacks most of its chunks is known by those that it has."""

import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from dask_sidr.identity.lineage import Lineage
from dask_sidr.io.formats.zarr_chunks import LocalZarrLayout
from tests.cluster.trial import PATIENCE


def create(path, shape=(400, 1000), zarr_format=3, fill=0):
    names = {"dimension_names": ["t", "x"]} if zarr_format == 3 else {}
    array = zarr.open_group(path, zarr_format=zarr_format).create_array(
        "v", shape=shape, chunks=(1, 1), dtype="f4", fill_value=fill, overwrite=True, **names
    )
    array.attrs["_ARRAY_DIMENSIONS"] = ["t", "x"]
    return array


def lineage(path, **selection):
    return Lineage({"v": sidr.query(sidr.open(path).v.isel(selection), t=100).max().data})


def slices(path):
    return lineage(path).digests("v", [[1] * 4, [1000]])[0].digests


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_chunk_that_comes_changes_or_goes_changes_its_slice_alone(
    tmp_path, monkeypatch, zarr_format
):
    array, asked, look_up = create(tmp_path, zarr_format=zarr_format), [], LocalZarrLayout._versions
    monkeypatch.setattr(
        LocalZarrLayout, "_versions", lambda self, n: asked.extend(n) or look_up(self, n)
    )
    array[399, 999] = 1
    first = before = slices(tmp_path)
    for value in 1.0, np.pi, 0.0:  # Zarr deletes a chunk that is all fill value.
        array[150, 7] = value
        after = slices(tmp_path)
        assert [a != b for a, b in zip(before, after, strict=True)] == [False, True, False, False]
        before = after
    assert after == first
    assert set(asked) == {150_007, 399_999}


def test_the_selection_and_the_fill_value_count_where_no_chunk_exists(tmp_path):
    create(tmp_path)
    digests = {lineage(tmp_path, x=slice(at, at + 500)).digest() for at in (0, 0, 1)}
    create(tmp_path, fill=1)
    assert len(digests | {lineage(tmp_path, x=slice(0, 500)).digest()}) == 3


def test_format_2_still_hashes_every_absent_chunk(tmp_path, monkeypatch):
    create(tmp_path, (100, 11))
    ours, older = lineage(tmp_path).digest(), lineage(tmp_path).as_format2().digest()
    monkeypatch.setattr("dask_sidr.io.read.versions._MOST_ABSENT", 10**9)
    assert ours != older == lineage(tmp_path).digest()


def test_a_store_is_refused_and_then_updated_when_a_chunk_appears(client, tmp_path):
    array, to = create(tmp_path / "in.zarr", (2, 1001)), tmp_path / "out.zarr"

    def run(**options):
        lazy = sidr.query(sidr.open(tmp_path / "in.zarr").v, x=1001, keyblocks=2).max()
        sidr.submit(lazy, client, to=to, **options).result(PATIENCE).close()
        return xr.load_dataset(to).v.values.ravel().tolist()

    assert run() == run() == [0, 0]
    array[1, 500] = 7
    with pytest.raises(FileExistsError, match="update=True"):
        run()
    assert run(update=True) == [0, 7]

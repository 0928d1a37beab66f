"""Selections are read in place, and nothing else is mistaken for stored data."""

import os
import pickle

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dask_sidr as sidr
from dask_sidr.identity.inputs import input_paths
from dask_sidr.io.formats import zarr_chunks
from dask_sidr.io.recognise import lazy
from tests.io.samples import loaded, read_in_place, source_of, weather, write

SHAPE = (22, 37, 53)


@pytest.fixture(scope="module", params=["classic", "v3-zstd"])
def series(request, tmp_path_factory):
    """Two files in many Dask chunks, and their values."""
    folder, data = tmp_path_factory.mktemp("series"), weather(shape=SHAPE)
    for name, steps in ("a", slice(9)), ("b", slice(9, None)):
        write(data.isel(time=steps), folder / name, request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_DASK_CHUNK_BYTES", 5000)
        return sidr.open(folder / "*"), data


def indexes(shape):
    return st.tuples(*(st.slices(n) | st.integers(-n, n - 1) if n else st.slices(0) for n in shape))


@given(data=st.data())
def test_slices_of_transposes_of_slices(series, data):
    found, expected = (dataset.tas for dataset in series)
    for _ in range(2):
        index = data.draw(indexes(expected.shape))
        order = data.draw(st.permutations(expected[index].dims))
        found, expected = found[index].transpose(*order), expected[index].transpose(*order)
    if found.size:
        source = source_of(found.data)
        assert tuple(map(sum, source.chunks)) == source.shape == expected.shape
        assert source.decoded_ratio >= 1
        np.testing.assert_array_equal(read_in_place(found), expected)


def test_everyday_selections_stay_direct(series):
    dataset, data = series
    for select in (
        lambda d: d.copy(deep=True).tas,
        lambda d: d[["tas"]].rename(x="lon").assign_attrs(a=1).tas,
        lambda d: d.tas.sel(time=slice("2000-01-03", "2000-01-15"), y=slice(50, 30)),
        lambda d: d.tas.sel(x=7.2, method="nearest"),
        lambda d: pickle.loads(pickle.dumps(d.tas[3:].T)),
    ):
        np.testing.assert_array_equal(read_in_place(select(dataset)), select(data))


def test_changed_values_are_not_taken_for_the_file(series):
    tas = series[0].tas
    assigned = tas.copy()
    assigned[0] = 0
    for changed in (
        assigned,
        assigned[1:],
        tas + 1,
        (tas + 1).T,
        tas.astype("f8"),
        tas.copy(data=(-tas).data),
        tas.isel(time=[0, 5, 2]),
        tas.roll(x=1),
        tas.expand_dims("member"),
        tas[:1].persist(scheduler="sync"),
    ):
        assert source_of(changed.data) is None


def test_opened_and_derived_variables_compute_together(series):
    found, expected = (d.assign(warm=d.tas + 1, cold=d.tas.T) for d in series)
    xr.testing.assert_identical(loaded(found), expected)


def test_chunks_are_the_stored_ones_and_crops_name_their_files(tmp_path):
    paths = [write(weather(f"200{n}"), tmp_path / f"{n}.zarr", "v3-zstd") for n in range(3)]
    tas = sidr.open(paths).tas
    assert tas.chunks == ((33,), (37,), (53,))
    source = source_of(tas[2:14, 29:].data)
    assert source.chunks == ((2, 4, 3, 3), (1, 7), (40, 13))
    assert source.decoded_ratio == pytest.approx(15 / 12 * 37 / 8)
    assert {file.name for file in source.crop((slice(9, 12), slice(0, 8), slice(0, 5))).files} == {
        str(paths[1])
    }
    assert input_paths((tas * 2).mean().to_dataset(), False) == set(map(str, paths))


def test_a_huge_store_is_opened_without_listing_its_tasks(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    options = {"dtype": "f4", "dimension_names": "tyx", "fill_value": 7}
    group.create_array("v", shape=(10**6, 10**4, 10**4), chunks=(100, 1000, 1000), **options)
    array = sidr.open(tmp_path / "a.zarr").v.data
    assert len(array.dask) == 10**6
    assert len(pickle.dumps(source_of(array))) < 5000


@pytest.mark.parametrize("layout", ["classic", "zlib", "v2-blosc", "v3-sharded"])
def test_tokens_follow_the_files(tmp_path, layout):
    def tokens():
        tas = sidr.open(tmp_path / "a").tas
        return source_of(tas.data).token, source_of(tas[1:].data).token, dask.tokenize.tokenize(tas)

    write(weather(), tmp_path / "a", layout)
    before = tokens()
    assert tokens() == before
    write(weather(seed=1), tmp_path / "a", layout)
    assert len({*before, *tokens()}) == 6


@pytest.mark.parametrize("sampled", [2, 1000])
def test_token_follows_each_zarr_chunk(tmp_path, monkeypatch, sampled):
    monkeypatch.setattr(zarr_chunks, "SAMPLED_FILES", sampled)
    path = write(weather(), tmp_path / "a.zarr", "v2-raw")
    tokens = [source_of(sidr.open(path).tas.data).token]
    for chunk in sorted(path.glob("tas/[0-9]*"))[::3]:
        os.utime(chunk, ns=(1, 1))
        tokens.append(source_of(sidr.open(path).tas.data).token)
    assert len(set(tokens)) == len(tokens) == 5

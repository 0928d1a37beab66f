"""A removal from an output is exact, and is confirmed."""

import fsspec
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.errors import SidrError
from dask_sidr.io.write.output_path import locate
from tests.io.remote.conftest import Handler

DENIED = (
    b"<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code><Message>Access Denied</Message>"
    b"</Error></DeleteResult>"
)


def sums(value):
    return sidr.query(xr.DataArray([value, value], dims="x", name="v"), x=2).sum()


@pytest.mark.parametrize("name", ["run[1].zarr", "run*.zarr", "run?.zarr"])
@pytest.mark.parametrize("protocol", ["s3", "memory"])
def test_a_name_is_no_pattern(options, tmp_path, protocol, name):
    options = options if protocol == "s3" else {}
    system, folder = fsspec.filesystem(protocol, **options), f"results/{tmp_path.name}"
    for path in "run1.zarr/a/0", f"{name}/a/0", f"{name}/a/1", f"{name}/ab":
        system.pipe_file(f"{folder}/{path}", b"1")
    output = locate(f"{protocol}://{folder}/{name}", options)
    output.remove("a")
    assert output.sizes() == {"ab": 1}
    output.remove("")
    assert output.is_vacant()
    assert output.beside("").sizes() == {"run1.zarr/a/0": 1}


def test_an_overwrite_leaves_a_neighbour_that_its_name_would_match(options):
    for name, value in ("run1", 1.0), ("run[1]", 2.0), ("run[1]", 3.0):
        url = f"s3://results/{name}.zarr"
        job = sidr.submit(sums(value), to=url, storage_options=options, overwrite=True)
        assert job.result().values == [2 * value]
    assert xr.open_zarr("s3://results/run1.zarr", storage_options=options).v.values == [2]


def test_a_removal_that_s3_denies_with_status_200_is_an_error(through, monkeypatch):
    def denying(self, body, forwarded=Handler.forwarded):
        return (200, {}, DENIED) if "?delete" in self.path else forwarded(self, body)

    url = "s3://results/denied.zarr"
    sidr.submit(sums(1.0), to=url, storage_options=through).result()
    monkeypatch.setattr(Handler, "forwarded", denying)
    with pytest.raises(PermissionError, match="did not remove 'v/"):
        locate(url, through).remove("v")
    with pytest.raises(SidrError, match="did not remove"):
        sidr.submit(sums(2.0), to=url, storage_options=through, overwrite=True).result()

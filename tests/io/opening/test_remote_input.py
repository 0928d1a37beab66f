"""Input from an S3-protocol server on loopback."""

import os
import traceback

import fsspec
import pytest

import dask_sidr as sidr
from dask_sidr.identity.inputs import input_paths
from dask_sidr.io.files import File
from tests.io.samples import assert_same, loaded, source_of, weather, write


def small(seed=0):
    return weather(shape=(9, 30, 40), seed=seed).drop_vars(["x", "y"])


@pytest.fixture
def upload(tmp_path, options):
    def upload(data, name, layout):
        path = write(data, tmp_path / name, layout)
        for file in [path] if path.is_file() else filter(os.path.isfile, path.rglob("*")):
            key = f"inputs/{file.relative_to(tmp_path)}"
            fsspec.filesystem("s3", **options).pipe(key, file.read_bytes())
        return f"s3://inputs/{name}"

    return upload


@pytest.mark.parametrize("layout", ["classic", "zlib", "v3-sharded"])
def test_values_tokens_and_secrecy(options, upload, layout):
    url = upload(small(), layout, layout)
    dataset = sidr.open(url, storage_options=options)
    assert_same(dataset, small())
    assert input_paths(dataset, False) == {url}
    source = source_of(dataset.tas.data)
    shown = (
        dataset,
        dataset.encoding,
        dataset.tas.encoding,
        source.parts,
        dict(dataset.tas.data.dask),
    )
    assert options["secret"] not in repr(shown)
    before = source.token
    upload(small(seed=1), layout, layout)
    assert source_of(sidr.open(url, storage_options=options).tas.data).token != before


def test_glob_and_a_file_replaced_after_opening(options, upload):
    data = small()
    upload(data.isel(time=slice(4, None)), "part-a.nc", "classic")
    upload(data.isel(time=slice(4)), "part-b.nc", "classic")
    dataset = sidr.open("s3://inputs/part-*.nc", storage_options=options)
    assert_same(dataset, data)
    upload(-data.isel(time=slice(4)), "part-b.nc", "classic")
    with pytest.raises(sidr.SidrError, match=r"part-b\.nc.*changed"):
        loaded(dataset)


@pytest.mark.parametrize("url", ["s3://inputs/no.zarr", "s3://inputs/no.nc", "s3://absent/*.nc"])
def test_absent(options, url):
    with pytest.raises(FileNotFoundError) as refusal:
        sidr.open(url, storage_options=options)
    assert isinstance(refusal.value, sidr.SidrError)
    assert url in str(refusal.value)


def test_errors_hide_credentials(options):
    url = f"https://me:{options['secret']}@127.0.0.1/a.nc?signature={options['secret']}"
    file = File(url, {"client_kwargs": {"aws_secret_access_key": options["secret"]}})
    with pytest.raises(sidr.SidrError, match=r"https://127\.0\.0\.1/a\.nc") as refusal:  # noqa: SIM117
        with file.blamed("the header"):
            raise RuntimeError(f"{url} refused {options['secret']}")
    assert options["secret"] not in "".join(traceback.format_exception(refusal.value))

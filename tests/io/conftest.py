"""A real S3-protocol server on loopback."""

import os

import fsspec
import pytest


@pytest.fixture(scope="module")
def options():
    """The storage options that reach the buckets "inputs" and "results"."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        for bucket in "inputs", "results":
            fsspec.filesystem("s3", **options).mkdirs(bucket, exist_ok=True)
        yield options
        server.stop()

import pytest

from tests.io.write import driver


@pytest.fixture(params=["format 2", pytest.param("format 3", marks=pytest.mark.slow), "shards"])
def layout(request, monkeypatch):
    """Makes the driver write its stores in each layout of Zarr."""
    monkeypatch.setattr(driver, "LAYOUT", request.param)
    return request.param

import dask
import pytest


@pytest.fixture(autouse=True)
def _one_thread():
    """Small graphs run fastest, and fail most legibly, on the calling thread."""
    with dask.config.set(scheduler="synchronous"):
        yield

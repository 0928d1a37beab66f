"""Accelerated calls are computed in the test's own thread."""

import dask
import pytest


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield

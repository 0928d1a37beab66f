"""Fixtures and settings for the whole suite."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "Agg")

# The same examples on every run. `--hypothesis-profile=thorough` searches further, at random.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The libraries' objects live to the end, and compiling makes millions of short-lived ones.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real datasets."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SIDR_TEST_DATA", beside))
    if not folder.is_dir():
        pytest.skip(f"the real datasets are not at {folder}; set SIDR_TEST_DATA to their folder")
    return folder

"""The snapshots in graphs/ are those of today's planner."""

import dask
import pytest
from PIL import Image

from graphs.queries import REFERENCES
from graphs.snapshots import PLANS, expected_files, plan_of, text_of

STALE = "stale: run `python -m graphs` and review the diff"


@pytest.mark.parametrize("name", REFERENCES)
def test_snapshot_is_current(name):
    reference = REFERENCES[name]
    text = text_of(reference, plan_of(reference))
    assert (PLANS / f"{name}.txt").read_text() == text, STALE
    if reference.small:
        with Image.open(PLANS / f"{name}.png") as picture:
            assert picture.info["Description"] == text, STALE


def test_no_snapshot_outlives_its_query():
    kept = {path.name for pattern in ("*.txt", "*.png") for path in PLANS.glob(pattern)}
    assert kept == expected_files(REFERENCES), STALE


def test_snapshots_ignore_the_users_settings():
    reference = REFERENCES["record-median"]
    usual = str(plan_of(reference))
    with dask.config.set({"sidr.held-memory": "200MiB"}):
        assert str(plan_of(reference)) == usual

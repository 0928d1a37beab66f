"""The snapshots in graphs/ are those of today's planner."""

import dask
import pytest
from PIL import Image

from graphs import archives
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


@pytest.mark.parametrize(
    "archive",
    [
        "era5-daily",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ["era5-hourly", "cmip", "levels"]),
    ],
)
def test_plans_of_archives_are_current_and_lean(archive):
    kept = archives.TABLE.read_text().splitlines()
    for _, query, cluster, array, plan, _ in archives.plans([archive]):
        assert archives.row_of(archive, query, cluster, array, plan) in kept, STALE
        workers, threads, _ = archives.CLUSTERS[cluster].values()
        assert plan.n_tasks <= (2_000_000 if archive == "levels" else 200_000)
        assert plan.bytes_read <= (2.1 if "anomaly" in query else 1.05) * array.nbytes
        assert plan.peak_held_bytes <= workers * 8 * 2**30
        n_chunks = len(array) // archives.ARCHIVES[archive][-1]
        assert plan.n_splits >= min(2 * workers * threads, n_chunks)


def test_no_snapshot_outlives_its_query():
    kept = {path.name for pattern in ("*.txt", "*.png") for path in PLANS.glob(pattern)}
    assert kept == expected_files(REFERENCES), STALE


def test_snapshots_ignore_the_users_settings():
    reference = REFERENCES["record-median"]
    usual = str(plan_of(reference))
    with dask.config.set({"sidr.held-memory": "200MiB"}):
        assert str(plan_of(reference)) == usual

"""The experiments run, their baseline is right, and each section of the docs has an experiment."""

import re
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest

from benchmarks import runner
from benchmarks.clusters import local_client
from benchmarks.papers import __main__ as papers
from benchmarks.papers import barrier, timeline
from benchmarks.report import DOCS, PAGE
from benchmarks.speed import __main__ as speed
from benchmarks.trials import __main__ as trials

VALUES = np.random.default_rng(0).normal(size=(12, 8, 6))


def merged(reduces):
    return barrier.merge(dask.compute(*reduces, scheduler="sync"))


@pytest.mark.parametrize("key", [barrier.tile_numbers, barrier.tile_corners])
@pytest.mark.parametrize("bulky_bytes", [0, barrier.BULKY_BYTES])
def test_baseline_medians(key, bulky_bytes, monkeypatch):
    monkeypatch.setattr(barrier, "BULKY_BYTES", bulky_bytes)
    array = da.from_array(VALUES, (5, -1, -1))
    positions, values = merged(barrier.reduce_tiles(array, (4, 2, 2), np.median, 4, key))
    expected = np.median(VALUES.reshape(3, 4, 4, 2, 3, 2), axis=(1, 3, 5))
    np.testing.assert_array_equal(positions, np.arange(expected.size))
    np.testing.assert_array_equal(values, expected.ravel())


def test_baseline_filter():
    array = da.from_array(VALUES, (5, -1, -1))
    positions, values = merged(barrier.filter_above(array, (4, 2, 2), 1, 4))
    np.testing.assert_array_equal(positions, np.flatnonzero(VALUES > 1))
    np.testing.assert_array_equal(values, VALUES[VALUES > 1])


def test_one_reduce_of_the_baseline_waits_for_every_split():
    read = []
    array = da.from_array(VALUES, (4, -1, -1)).map_blocks(
        lambda chunk: read.append(chunk) or chunk, meta=VALUES[:0]
    )
    barrier.reduce_tiles(array, (4, 8, 6), np.mean, 3)[0].compute(scheduler="sync")
    assert len(read) == 3


@pytest.mark.parametrize("processes", [False, True])
def test_work_is_timed_on_the_clients_clock(processes):
    def misjudge_clock(dask_worker):
        dask_worker.periodic_callbacks["heartbeat"].stop()
        dask_worker.scheduler_delay = 100

    parts = [dask.delayed(time.time)()]
    with local_client(1, processes=processes) as client:
        client.run(misjudge_clock)
        seen = timeline.record(client, lambda client: timeline.stock_stream(client, parts))
    assert seen.work_done(0) == 0
    assert seen.work_at_first == 1


def test_each_section_has_an_experiment():
    suites = {"papers": papers, "speed": speed, "trials": trials}
    sections = re.findall(r"<!-- (\w+):(.*) -->", PAGE.read_text(encoding="utf-8"))
    assert sections
    for suite, name in sections:
        assert name in suites[suite].EXPERIMENTS


def test_the_pictures_are_those_that_the_docs_show():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    shown = set(re.findall(r"\(plots/(.*)\)", text))
    assert shown == {picture.name for picture in (DOCS / "plots").iterdir()}


def test_an_experiment_without_a_section_is_only_printed(tmp_path, monkeypatch, capsys):
    page = tmp_path / "speed.md"
    monkeypatch.setattr(runner, "PAGE", page)
    page.write_text("prose")
    assert runner.main("suite", {"a": lambda _: "new a"}, []) == 0
    assert "new a" in capsys.readouterr().out
    assert page.read_text() == "prose"


@pytest.mark.slow
def test_an_experiment_rewrites_its_own_section_even_if_another_fails(tmp_path, monkeypatch):
    page = tmp_path / "speed.md"
    monkeypatch.setattr(runner, "PAGE", page)
    page.write_text("".join(f"<!-- suite:{x} -->old {x}<!-- /suite:{x} -->" for x in "abc"))
    experiments = {"a": lambda _: 1 / 0, "b": lambda _: "new b", "c": lambda _: "new c"}
    assert runner.main("suite", experiments, ["--quick", "c"]) == 0
    assert runner.main("suite", experiments, ["a", "b"]) == 1
    assert re.findall("(?:old|new) .", page.read_text()) == ["old a", "new b", "old c"]


@pytest.mark.parametrize(
    ("suite", "names"), [("papers", ["first-result", "connections"]), ("trials", ["scaling"])]
)
@pytest.mark.slow
def test_quick_run(suite, names):
    command = [sys.executable, "-m", f"benchmarks.{suite}", "--quick", *names]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^## (\S+)", done.stdout, re.MULTILINE) == names

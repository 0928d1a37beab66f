"""The report of ``accelerate`` names every call that matters, at the user's own line."""

import importlib
import pickle
import sys

import dask
import numpy as np
import xarray as xr

import dask_sidr as sidr
from dask_sidr.acceleration import session

CELLS = xr.DataArray(np.arange(6.0), dims="x")


def test_every_line_is_shown_and_every_call_counted(monkeypatch):
    monkeypatch.setattr(session, "_MOST_LISTED", 5)
    script = "\n".join(["cells.median()"] * 14 + ["[cells.median() for _ in range(3)]"])
    # numbagg takes a quarter of a minute to compile its median.
    with xr.set_options(use_numbagg=False), sidr.accelerate() as report:
        exec(compile(script, "script.py", "exec"), {"cells": CELLS})
    heading, *lines = str(report).splitlines()
    assert heading == "dask-sidr took 0 calls and declined 17."
    assert [line.split(":")[1] for line in lines] == [str(n) for n in range(1, 16)]
    assert lines[-1].endswith("(3 times)")


def test_an_installed_library_is_passed_over_and_a_users_module_is_not(tmp_path, monkeypatch):
    (tmp_path / "site" / "installed_indices-1.0.dist-info").mkdir(parents=True)
    text = "def middle(cells):\n    cells.x.median()\n    return cells.chunk().coarsen(x=2).mean()"
    modules = []
    for folder, name in (tmp_path / "site", "installed_indices"), (tmp_path, "own_indices"):
        (folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        modules.append(importlib.import_module(name))
    with sidr.accelerate() as report:
        for module in modules:
            module.middle(CELLS)
            del sys.modules[module.__name__]
    files = [each.call.split()[-1].partition(":")[0] for each in report.declined]
    assert files == ["test_report.py", "own_indices.py", "own_indices.py"]


def test_a_method_can_be_sent_to_tasks_whose_calls_are_not_reported():
    with xr.set_options(use_numbagg=False), sidr.accelerate() as report:
        method = pickle.loads(pickle.dumps(xr.DataArray.median))
        assert dask.delayed(method)(CELLS).compute(scheduler="threads") == 2.5
    assert not report.declined

"""Runs xarray's own tests of reductions under ``sidr.accelerate(force=True)``.

Usage: python ci/xarray_suite.py [PYTEST ARGUMENT ...]

Few of those tests use Dask. So each call on NumPy data is also made on a chunked copy, with and
without acceleration, and the two results are compared. It fails on any difference, on any fault
of ours, and if more than 1% of the tests that had a call taken fail.
"""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.acceleration import session
from dask_sidr.compat import hooks

TESTS = (
    *(f"test_{name}.py" for name in ("groupby", "rolling", "coarsen", "weighted")),
    *(f"test_dataarray.py::TestReduce{rank}" for rank in ("1D", "2D")),
    *(f"test_duck_array_ops.py::test_{name}" for name in ("reduce", "argmin_max", "min_count")),
)
# The tests repeat each form of call hundreds of times, on other numbers.
COPIES_OF_EACH_TEST = 12


class Watch:
    """A pytest plugin that keeps count."""

    def __init__(self):
        self.reasons, self.copies = Counter(), Counter()
        self.taken = self.compared = 0
        self.touched, self.failed, self.wrong = set(), set(), []
        self._attempt, session._attempt = session._attempt, self.attempt
        # Plain calls on NumPy data would not come to an attempt.
        session.is_lazy = lambda obj=None: isinstance(obj, xr.DataArray | xr.Dataset)

    def pytest_runtest_logstart(self, nodeid):
        self.test = nodeid

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failed.add(report.nodeid)

    def attempt(self, call):
        result, reason = self._attempt(call)
        if reason is None:
            self.taken += 1
            self.touched.add(self.test)
        elif "not backed by Dask" in reason:
            with warnings.catch_warnings(action="ignore"), dask.config.set(scheduler="sync"):
                self._compare_on_chunks(call)
        else:
            self._note(reason)
        return result, reason

    def _note(self, reason):
        self.reasons[reason.partition(" (")[0]] += 1
        if reason.startswith(("dask-sidr failed", "its library has changed")):
            self.wrong.append(f"{self.test}: {reason}")

    def _compare_on_chunks(self, call):
        form = self.test.partition("[")[0], str(call)
        self.copies[form] += 1
        if self.copies[form] > COPIES_OF_EACH_TEST:
            return
        try:
            receiver = hooks.with_operand(call.args[0], lambda obj: obj.chunk())
            call = replace(call, args=(receiver, *call.args[1:]))
            result, reason = self._attempt(call)
            expected = call.original(*call.args, **call.kwargs).compute()
        except Exception:  # xarray cannot do this with Dask.
            return
        if reason:
            return self._note(reason)
        self.compared += 1
        try:
            result = result.compute()
            # Only a result's type says whether xarray has worked in single precision.
            xr.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
            xr.testing.assert_identical(xr.zeros_like(result), xr.zeros_like(expected))
            assert np.all(_dtypes(result) == _dtypes(expected))
        except Exception as error:
            self.wrong.append(f"{self.test}: {call}: {error!r:.400}")


def _dtypes(obj):
    return obj.dtype if isinstance(obj, xr.DataArray) else dict(obj.dtypes)


def main(arguments):
    folder, watch = Path(xr.__file__).parent / "tests", Watch()
    paths = [str(folder / name) for name in TESTS]
    options = ["-q", "-c", "/dev/null", "--rootdir", str(folder), "-p", "no:cacheprovider"]
    with sidr.accelerate(force=True):
        pytest.main([*paths, *options, "--disable-warnings", "--tb=line", *arguments], [watch])
    ours = sorted(watch.failed & watch.touched)
    print(f"{watch.taken} calls taken in {len(watch.touched)} tests, of which {len(ours)} fail")
    print(*ours, f"{len(watch.failed) - len(ours)} tests fail with no call taken", sep="\n")
    print(f"{watch.compared} further calls compared on chunks; {len(watch.wrong)} faults")
    print(*watch.wrong, "Declined:", sep="\n")
    print(*(f"{count:6} {reason}" for reason, count in watch.reasons.most_common()), sep="\n")
    return int(bool(watch.wrong) or not watch.taken or len(ours) > len(watch.touched) / 100)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Each kernel at the sizes that select it, against NumPy."""

import subprocess
import sys
from functools import partial

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dask_sidr.graph.arrays import reduce_array
from dask_sidr.kernels import network, ranks, workspace
from dask_sidr.kernels.hypot import hypot, hypot_is_numpys
from dask_sidr.kernels.ranks import METHODS
from dask_sidr.kernels.stencil import laid_out
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Listed, Regular, ring
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.groups import singles
from tests.graph.cases import by_group


def computed(values, axes, statistic):
    [result] = reduce_array(values, axes, [statistic], Budget(2**28, 2**30))
    return result.compute(scheduler="sync")


def awkward(rng, n):
    """Columns of noise, gaps, ties, order and infinities."""
    noise = rng.normal(size=(n, 12))
    noise[rng.random((n, 12)) < np.linspace(0, 1, 12)] = np.nan
    tails = np.where(rng.random(n) < 0.05, rng.choice([-np.inf, np.inf], n), rng.normal(size=n))
    ties = [np.zeros(n), rng.integers(0, 2, n), np.maximum(rng.normal(size=n), 0)]
    return np.column_stack([noise, tails, *ties, np.arange(n), -np.arange(n), np.arange(n) % 7])


@pytest.mark.parametrize("method", [method for method in METHODS if method != "median"])
@pytest.mark.parametrize("q", [(0, 0.25, 0.5, 0.9, 1), tuple(np.linspace(0, 1, 9))])
def test_quantiles_equal_numpys_to_the_last_bit(method, q):
    rng = np.random.default_rng(1)
    for n, dtype in [(1, "f4"), (2, "f8"), (10, "f4"), (33, "f8"), (769, "f4"), (6000, "f8")]:
        values = awkward(rng, n).astype(dtype)
        members = [[range(n)], [[k] for k in range(values.shape[1])]]
        expected = by_group(
            lambda v: np.nanquantile(v, q, method=method), values, members, [len(q)]
        )
        statistic, everything = Statistic("quantile", q=q, method=method), Regular(n, 1, n, n)
        assert_array_equal(computed(values, [everything, None], statistic), expected)
        across = computed(values.T.copy(), [None, everything], statistic)
        assert_array_equal(across.swapaxes(0, 1), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [7, 8, 9, 16, 17, 24, 31, 40, 64, 65, 150, 365, 761, 768])
def test_the_network_sorts_whole_and_part_blocks(n, dtype):
    rng, q = np.random.default_rng(n), (0.1, 0.3, 0.5, 0.7, 0.95)
    values = np.hstack([awkward(rng, n + n // 2), rng.normal(size=(n + n // 2, 50))]).astype(dtype)
    members = [[range(n), range(n, len(values))], [[k] for k in range(values.shape[1])]]
    expected = by_group(lambda v: np.nanquantile(v, q), values, members, [len(q)])
    found = computed(values, [Regular(len(values), 2, n, n), None], Statistic("quantile", q=q))
    assert_array_equal(found, expected)


@pytest.mark.parametrize("method", [method for method in METHODS if method != "median"])
@pytest.mark.parametrize("q", [(0.0,), (0.03, 0.1), (0.9,), (0.95, 1)])
def test_the_network_may_order_one_end_only(method, q):
    rng = np.random.default_rng(3)
    for n, dtype in [(9, "f8"), (31, "f4"), (80, "f8"), (150, "f4"), (161, "f4")]:
        values = np.hstack([awkward(rng, n + n // 2), rng.normal(size=(n + n // 2, 14))])
        values = values.astype(dtype)
        members = [[range(n), range(n, len(values))], [[k] for k in range(values.shape[1])]]
        expected = by_group(partial(np.nanquantile, q=q, method=method), values, members, [len(q)])
        statistic = Statistic("quantile", q=q, method=method)
        found = computed(values, [Regular(len(values), 2, n, n), None], statistic)
        assert_array_equal(found, expected)


@pytest.mark.parametrize("method", range(len(METHODS)))
def test_a_tail_holds_the_ranks_of_every_smaller_group(method):
    for q in (0, 0.001, 0.05, 1 / 3, 0.5, 0.75, 0.9, 0.999, 1):
        top = bottom = 0
        for n in range(1, 400):
            low, high, _ = ranks.position(n, q, method)
            top, bottom = max(top, n - low), max(bottom, high + 1)
            sign, length = ranks.tail(n, ranks.Wanted(np.array([q], float), method, 1, True))
            assert length == (bottom if sign > 0 else top) == min(top, bottom)


@pytest.mark.parametrize("run", [1, 10, 16, 17, 40])
def test_large_tiles_are_gathered_from_runs_of_any_length(run):
    values = np.random.default_rng(run).normal(size=(1600, 3 * run)).astype("f4")
    axes = [Regular(1600, 2, 800, 800), Regular(3 * run, 3, run, run)]
    expected = np.median(values.reshape(2, 800, 3, run), axis=(1, 3))
    assert_array_equal(computed(values, axes, Statistic("median")), expected)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("name", ["median", "sum", "max", "var"])
@pytest.mark.parametrize("time_last", [False, True])
def test_wide_sliding_windows(name, wrap, time_last):
    values, n, size = awkward(np.random.default_rng(2), 200), 200, 90
    windows = [range(j - 30, j - 30 + size) for j in range(n)]
    members = [
        [[i % n for i in window if wrap or 0 <= i < n] for window in windows],
        [list(range(k, min(k + 2, 19))) for k in range(0, 19, 2)],
    ]
    axes = [ring(n, size, -30) if wrap else Regular(n, n, size, 1, -30), Regular(19, 10, 2, 2)]
    if time_last:
        values, members, axes = values.T, members[::-1], axes[::-1]
    expected = by_group(getattr(np, f"nan{name}"), values, members)
    assert_allclose(computed(values, axes, Statistic(name)), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("size", "stride"), [(2, 1), (5, 3), (31, 1), (31, 4), (100, 2)])
def test_windows_that_are_kept_in_order(size, stride, dtype):
    rng, n, q, start = np.random.default_rng(size), 120, (0, 0.5, 0.9, 1), -(size // 3)
    values = np.hstack([awkward(rng, n), rng.normal(size=(n, 14))]).astype(dtype)
    windows = [range(max(lo, 0), min(lo + size, n)) for lo in range(start, start + n, stride)]
    members = [windows, [[k] for k in range(values.shape[1])]]
    axes = [Regular(n, len(windows), size, stride, start), None]
    for skipna, oracle in [(True, np.nanquantile), (False, np.quantile)]:
        expected = by_group(partial(oracle, q=q), values, members, [len(q)])
        found = computed(values, axes, Statistic("quantile", q=q, skipna=skipna))
        assert_array_equal(found, expected)


def test_windows_that_are_kept_in_order_start_afresh_after_a_gap():
    values = np.hstack([awkward(np.random.default_rng(4), 120)] * 2)
    starts = np.r_[0:20, 60:80, 88:110]
    windows = Listed(120, np.arange(len(starts) + 1), starts, starts + 9, sliding=True)
    groups = [windows.groups(0, len(starts)), singles(38)]
    assert network.slides(laid_out(values, groups)[1])
    members = [[range(lo, lo + 9) for lo in starts], [[k] for k in range(38)]]
    found = computed(values, [windows, None], Statistic("median"))
    assert_array_equal(found, by_group(np.nanmedian, values, members))


def test_memory_is_recycled_only_when_no_view_is_left():
    with workspace.recycling(2**20):
        view = workspace.full((300, 100), 1.0, "f8")[5:]
        second = workspace.full((300, 100), 2.0, "f8")
        address = second.ctypes.data
        del second
        assert workspace.empty((300, 100), "f8").ctypes.data == address
        assert (view == 1).all()


def test_idle_memory_passes_to_the_next_task_and_memory_in_use_does_not():
    with workspace.recycling(2**20):
        result = workspace.full((300, 100), 1.0, "f8")
        address = workspace.empty((300, 100), "f8").ctypes.data
    with workspace.recycling(2**20):
        arrays = [workspace.full((300, 100), 2.0, "f8") for _ in range(3)]
    assert address in [array.ctypes.data for array in arrays]
    assert (result == 1).all()


LOOPS = """
import numpy as np
from dask_sidr.io.read import loops
out = np.empty(2, "u2")
loops.unshuffle_2(np.array([1, 2, 0, 1], "u1"), out)
print(*out, sum(loops.unshuffle_2.stats.cache_hits.values()))
"""


def test_a_loop_runs_from_the_cache_in_a_process_that_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    printed = [subprocess.check_output([sys.executable, "-c", LOOPS]).split() for _ in range(2)]
    assert printed == [[b"1", b"258", b"0"], [b"1", b"258", b"1"]]


PROGRAM = """
import sys
import numpy as np
from dask_sidr.kernels import bins
from dask_sidr.planner.axes import Regular
counts, values = np.zeros((1, 2), int), np.array([0, 1, 2, 2], sys.argv[1])
bins.count(counts, values, [Regular(4, 1, 4, 4).groups(0, 1)], np.array([0.0, 1.0, 2.0]))
print(*counts[0])
"""


@pytest.mark.slow
def test_processes_can_fill_a_cold_cache_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    for dtypes in (["f4", "f8", "f4"], ["f8"]):
        commands = [[sys.executable, "-c", PROGRAM, dtype] for dtype in dtypes]
        running = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        assert {process.communicate()[0].strip() for process in running} == {b"1 3"}
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 2


@pytest.mark.skipif(not hypot_is_numpys(), reason="this C library rounds twice")
def test_hypot_has_numpys_bits():
    rng, f4 = np.random.default_rng(0), np.finfo("f4")
    special = np.array([0, -0.0, np.nan, np.inf, -np.inf, f4.max, f4.tiny, 1e-45, 3, 4], "f4")
    cases = [
        rng.normal(size=(2, 50_001)).astype("f4"),
        rng.integers(2**32, size=(2, 50_001), dtype="u4").view("f4"),
        # This root is 2**24 + 1, which is halfway between two float32.
        np.array([[2**24 - 1], [2**13]], "f4"),
        *np.reshape(np.meshgrid(special, special), (2, -1)).T[..., None],
    ]
    for x, y in cases:
        with np.errstate(all="ignore"):
            hypot(x, y, found := np.empty(x.shape, "f4"))
            assert_array_equal(found, np.hypot(x, y))


def test_a_query_of_hypot_has_numpys_bits_in_any_layout():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 40, 40)).astype("f4")
    for a, b in (x, y), (x.swapaxes(1, 2), y), (x[:, ::2], y[:, ::-2]), (x, y[:1]):
        speed = np.hypot(da.from_array(a, 20), da.from_array(b, 20))
        found = computed(speed, [Regular(30, 15, 2, 2), None, None], Statistic("max"))
        assert_array_equal(found, np.maximum(np.hypot(a, b)[::2], np.hypot(a, b)[1::2]))

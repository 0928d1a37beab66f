"""Measured memory against the plan, and the same answer under each strategy."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback

import dask_sidr as sidr
from dask_sidr import buffers
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.tasks.fragments import FragmentSet

MEMORY = "4MiB"
SOURCES = ["zarr", *(pytest.param(name, marks=pytest.mark.slow) for name in ("numpy", "dask"))]
REGIONS = xr.DataArray(np.random.default_rng(0).integers(0, 9, (24, 40)), dims=("y", "x"))
QUERIES = {
    "monthly mean": lambda q: q(time="MS").mean(),
    "monthly quantile": lambda q: q(time="MS").quantile([0.1, 0.9]),
    "tile spread": lambda q: q(time=7, y=4, boundary="pad").std(),
    "record median": lambda q: q(time=...).median(),
    "record extremes": lambda q: q(time=...).quantile([0.98, 0.99]),
    "lowest of everything": lambda q: q(time=..., y=..., x=...).quantile(0.01),
    "median of everything": lambda q: q(time=..., y=..., x=...).median(),
    "climatology": lambda q: q(time=sidr.Cycle("dayofyear")).mean(),
    "windowed cycle": lambda q: q(time=sidr.Cycle("dayofyear", 5)).quantile(0.9),
    "rolling mean": lambda q: q(time=sidr.Rolling(31), x=sidr.Rolling(5, wrap=True)).mean(),
    "wide rolling median": lambda q: q(time=sidr.Rolling(81)).median(),
    "sort": lambda q: q(time="MS").sort(),
    "histogram": lambda q: q(time="YS").histogram(np.linspace(-3, 3, 20)),
    "agg": lambda q: q(time="MS").agg(a="mean", b="ptp", c="median"),
    "apply": lambda q: q(time=5, boundary="trim").apply(np.max, vectorized=True),
    "anomaly": lambda q: q(time=sidr.Cycle("month")).anomaly(),
    "weights": lambda q: q(y=...).mean(weights=xr.DataArray(np.arange(24.0), dims="y")),
    "regions": lambda q: q(region=REGIONS, time="YS").mean(weights=REGIONS),
    "order": lambda q: q(time="YS").agg(a=("runs", "total"), b="idxmax", c="slope", d="any"),
    "mode": lambda q: q(y=2, x=2).mode(),
    "up-sampling": lambda q: q(x=sidr.Repeat(2)).max(),
    "up-sampled mean": lambda q: q(x=sidr.Repeat(2)).mean(),
    "up-sampled doubles": lambda q: q(of=lambda v: v.astype("f8"), x=sidr.Repeat(2)).mean(),
    "expression": lambda q: q(
        of=lambda v: np.hypot(v, v[::-1].data).where(v[0] > 0), time="MS"
    ).max(),
    "selection": lambda q: q(of=lambda v: v.roll(x=3)[np.arange(1461) % 9 < 4], time="YS").median(),
    "standardised": lambda q: q(time=sidr.Cycle("month")).anomaly({"time": "2002"}, True),
    "filter": lambda q: q().filter(above=-1),
    "wettest spell": lambda q: q(q(time=sidr.Rolling(5)).sum(), time="YS").max(),
    "spread of anomalies": lambda q: q(q(time="YS").anomaly(), time=sidr.Cycle("month")).std(),
    "histogram of medians": lambda q: q(q(x=sidr.Rolling(3)).median(), time=...).histogram([0, 1]),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    values = np.random.default_rng(0).standard_normal((1461, 24, 40), "f4")
    time = pd.date_range("2001", periods=1461)
    array = xr.DataArray(values, {"time": time}, ("time", "y", "x"), name="v")
    store = tmp_path_factory.mktemp("memory") / "v.zarr"
    array.chunk(time=50).to_zarr(store, consolidated=False)
    lazy = array.copy(data=da.from_array(values, (50, -1, -1)))
    return {"numpy": array, "zarr": sidr.open(store).v, "dask": lazy}


class Peaks(Callback):
    """The most that any of our tasks allocates, with the fragments that it is handed."""

    most = 0

    def _pretask(self, key, graph, state):
        buffers.shared.idle.clear()
        buffers._left.clear()
        given = (state["cache"][needed] for needed in state["dependencies"][key])
        self.given = sum(
            dask.sizeof.sizeof(item) for item in given if isinstance(item, FragmentSet)
        )
        tracemalloc.reset_peak()
        self.before = tracemalloc.get_traced_memory()[0]

    def _posttask(self, key, result, graph, state, worker):
        if key[0].startswith("sidr"):
            used = tracemalloc.get_traced_memory()[1] - self.before + self.given
            self.most = max(self.most, used)


def measured_peak(result):
    tracemalloc.start()
    try:
        with Peaks() as peaks:
            return result.compute(scheduler="sync"), peaks.most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("query", QUERIES)
def test_tasks_keep_within_the_plan_and_memory_changes_no_result(inputs, query, source):
    def build(array, memory):
        return QUERIES[query](
            lambda v=array, of=lambda v: v, **rules: sidr.query(of(v), memory=memory, **rules)
        )

    expected = build(inputs["numpy"], "1GiB").compute()
    result = build(inputs[source], MEMORY)
    result.compute(scheduler="sync")  # Compiling is no part of a task's memory.
    computed, peak = measured_peak(result)
    assert 0 < peak <= sidr.explain(result).peak_task_bytes <= 4 * 2**20
    xr.testing.assert_allclose(computed, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "source, held, strategy",
    [
        ("numpy", "1GiB", "window"),
        ("dask", "2MiB", "shuffle"),
        ("zarr", "1GiB", "shuffle"),
        ("zarr", "3MiB", "passes"),
        ("zarr", "1MiB", "passes"),
    ],
)
def test_each_strategy_gives_the_exact_median(inputs, source, held, strategy):
    with dask.config.set({"sidr.held-memory": held, "sidr.scratch": False}):
        result = sidr.query(inputs[source], time=..., memory="2MiB").median()
        plan = sidr.explain(result)
    assert plan.strategy == strategy
    assert source == "dask" or plan.peak_held_bytes <= dask.utils.parse_bytes(held)
    np.testing.assert_array_equal(result, np.median(inputs["numpy"].values, axis=0))


def test_a_lost_fragment_fails_the_tally(inputs):
    result = sidr.query(inputs["dask"], time="MS", keyblocks=4).mean().data
    graph = dict(result.dask)
    first = min(key for key in graph if key[0].startswith("sidr-map"))
    graph[first] = FragmentSet({})
    with pytest.raises(SidrRuntimeError, match=r"received [\d,]+ cells where its groups have"):
        dask.get(graph, result.__dask_keys__())


class Held(Callback):
    """The most intermediate data that is alive between two tasks."""

    most = 0

    def _pretask(self, key, graph, state):
        alive = (item for item in state["cache"].values() if isinstance(item, FragmentSet))
        # A map's output and the parts cut from it hold the same fragments.
        distinct = {id(f): f for item in alive for some in item.fragments.values() for f in some}
        self.most = max(self.most, dask.sizeof.sizeof(FragmentSet({(): [*distinct.values()]})))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("query", QUERIES)
def test_intermediate_data_keeps_within_the_plan(inputs, query, source):
    result = QUERIES[query](
        lambda v=inputs[source], of=lambda v: v, **rules: sidr.query(of(v), memory=MEMORY, **rules)
    )
    with Held() as held:
        result.compute(scheduler="sync")
    # The plan counts arrays and not the objects around them, and takes keyblocks strictly in turn.
    assert 0 < held.most <= 1.02 * sidr.explain(result).peak_held_bytes + 256

"""``explain`` and the views of a plan."""

import subprocess
import sys

import dask
import dask.array as da
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.api.samples import climate, refuse_to_compute

TOTALS = [
    "n_splits",
    "n_keyblocks",
    "n_edges",
    "n_tasks",
    "bytes_read",
    "bytes_moved",
    "peak_held_bytes",
]


@pytest.fixture
def monthly():
    return sidr.query(climate().tas.chunk(time=20), time="MS", keyblocks=3).median()


def test_the_papers_first_query_at_full_size():
    wind = da.zeros((7200, 360, 720, 50), dtype="f4", chunks=(3, -1, -1, -1))
    data = xr.DataArray(wind, dims=("time", "lat", "lon", "lev"))
    with dask.config.set(scheduler=refuse_to_compute):
        query = sidr.query(data, time=2, lat=36, lon=36, lev=10, keyblocks=528)
        result = query.median()
        plan = sidr.explain(result)
    assert plan.n_keyblocks == result.data.npartitions == pytest.approx(528, rel=0.15)
    assert plan.n_edges <= plan.n_splits + 2 * plan.n_keyblocks
    assert plan.bytes_read == wind.nbytes


def test_variables_add_up_and_the_costliest_sets_the_peak():
    tas = climate().tas
    ds = xr.Dataset({"small": tas[:, 0, 0].drop_vars(["lat", "lon"]), "large": tas})
    result = sidr.query(ds, time="MS").median()
    whole, small, large = map(sidr.explain, (result, result.small, result.large))
    for name in TOTALS:
        assert getattr(whole, name) == getattr(small, name) + getattr(large, name)
    assert whole.peak_task_bytes == large.peak_task_bytes > small.peak_task_bytes
    assert all(word in str(whole) for word in ("of small", "of large", "Total of 2 stages"))


def test_agg_and_filter_read_once():
    tas = climate().tas
    several = sidr.query(tas, time="MS").agg(a="mean", b="median")
    for result in several, sidr.query(tas).filter(above=0):
        assert sidr.explain(result).bytes_read == tas.nbytes


def test_a_chain_shows_each_stage_in_order(monthly):
    text = str(sidr.explain(sidr.query(monthly - 273.15, lat=2).max()))
    assert text.index("Plan for median") < text.index("Plan for max")


def test_text_and_notebook_views(monthly):
    plan = sidr.explain(monthly.rename("<b>tas</b>"))
    assert "90 x 4 x 6 -> 3 x 4 x 6" in str(plan)
    assert f"{plan.strategy}: " in str(plan)
    assert "&lt;b&gt;tas" in plan._repr_html_()
    assert "<b>" not in plan._repr_html_()


def test_plot_has_a_panel_for_each_axis(monthly, tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = sidr.explain(monthly).plot()
    figure.savefig(tmp_path / "plan.png")
    pyplot.close(figure)
    assert [panel.get_title("left") for panel in figure.axes] == [
        "axis 0: 90 cells to 3",
        "axis 1: 4 cells to 4",
        "axis 2: 6 cells to 6",
    ]


def test_plot_names_the_missing_extra(monthly, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(sidr.SidrError, match=r"dask-sidr\[plot\]"):
        sidr.explain(monthly).plot()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, dask_sidr; print({'numba', 'distributed', 'zarr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

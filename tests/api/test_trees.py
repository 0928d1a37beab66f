"""A DataTree is queried node by node."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from tests.api.samples import climate, refuse_to_compute, series

DAYS = series(np.zeros(4), "2020-01-30").time.values


def tree():
    nodes = {
        "/": xr.Dataset(coords={"t": DAYS}, attrs={"title": "root"}),
        "a": xr.Dataset({"v": (("t", "x"), np.arange(16.0).reshape(4, 4))}, {"x": np.arange(4)}),
        "a/deep": xr.Dataset({"w": ("x", [1, 2, 3, 4])}),
        "b": xr.Dataset({"v": ("x", np.arange(6.0))}, attrs={"level": 1}),
        "other": xr.Dataset({"u": ("y", [5, 6, 7])}, {"x": 3.0}),
        "empty": xr.Dataset(),
    }
    return xr.DataTree.from_dict(nodes, name="forest")


def test_nodes_of_different_lengths():
    with dask.config.set(scheduler=refuse_to_compute):
        result = tree().chunk().sidr.query(x=2).mean()
    assert (result.name, result.attrs, result["b"].attrs) == (
        "forest",
        {"title": "root"},
        {"level": 1},
    )
    assert result.isomorphic(tree())
    assert_array_equal(result["b/v"], [0.5, 2.5, 4.5])
    assert_array_equal(result["a/deep/w"], [1.5, 3.5])
    assert_array_equal(result["a/deep"].x, [0.5, 2.5])
    xr.testing.assert_identical(result["other"].to_dataset(), tree()["other"].to_dataset())


@pytest.mark.parametrize(
    "operate",
    [
        lambda query: query.count(),
        lambda query: query.mean(weights=xr.DataArray([1, 2, 3, 4], {"t": DAYS})),
        lambda query: query.quantile([0.1, 0.9]),
        lambda query: query.quantile(0.5),
        lambda query: query.histogram([0, 5, 20]),
        lambda query: query.sort(),
        lambda query: query.agg(low="min", spread="std"),
        lambda query: query.apply(np.sum),
        lambda query: query.anomaly(),
    ],
)
@pytest.mark.parametrize("rule", ["MS", sidr.Cycle("month"), 2, ...], ids=str)
def test_each_operator_on_an_inherited_coordinate(operate, rule):
    result = operate(sidr.query(tree(), t=rule))
    expected = operate(sidr.query(tree()["a"].to_dataset(), t=rule))
    xr.testing.assert_identical(result["a"].to_dataset(), expected)
    assert_array_equal(result["a/deep/w"], [1, 2, 3, 4])


def test_a_subtree_keeps_what_it_inherits():
    result = sidr.query(tree()["a"], t="MS").max()
    assert_array_equal(result["v"][:, 0], [4, 12])
    assert result.t.dt.month.values.tolist() == [1, 2]
    assert "t" in sidr.query(tree()["a"], x=2).max().coords


@pytest.mark.parametrize("owner", ["/", "a"])
@pytest.mark.parametrize("rule", ["MS", 2])
def test_a_coordinate_stands_for_its_dimension(owner, rule):
    nodes = {"/": xr.Dataset(coords={"n": range(4)}), "a": xr.Dataset({"v": ("n", [0, 1, 2, 3])})}
    nodes[owner] = nodes[owner].assign_coords(date=("n", DAYS))
    result = sidr.query(xr.DataTree.from_dict(nodes), date=rule).mean()
    assert result["a/v"].dims == ("date",)
    assert_array_equal(result["a/v"], [0.5, 2.5])


def test_a_node_of_names_does_not_stop_the_others():
    nodes = {"/": xr.Dataset({"names": ("x", ["a", "b"])}), "a": xr.Dataset({"v": ("x", [1, 3])})}
    with pytest.warns(UserWarning, match="dropped.*'names'"):
        assert sidr.query(xr.DataTree.from_dict(nodes), x=2).mean()["a/v"] == 2


def test_explain_adds_up_the_nodes():
    nodes = {"long": climate(days=60), "short": climate(days=30)}
    plan = sidr.explain(sidr.query(xr.DataTree.from_dict(nodes), time="MS").mean())
    assert plan.bytes_read == 90 * 4 * 6 * 4
    assert "mean of short/tas" in str(plan)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("in the node '/b': tile size 4", lambda: sidr.query(tree(), x=4)),
        ("no dimension 'z'.*'t', 'x', 'y'", lambda: sidr.query(tree(), z=2)),
        ("not a DataTree", lambda: sidr.query(tree()).filter(above=0)),
        ("no query behind a DataTree", lambda: sidr.explain(tree())),
        ("do not fit in one tree", lambda: sidr.query(tree(), t=2, x=2).sort()),
    ],
)
def test_refusals(message, mistake):
    with pytest.raises(sidr.SidrError, match=message):
        mistake()


def test_a_query_shows_the_rules_of_each_node():
    assert repr(sidr.query(tree(), x=2)).splitlines()[1:3] == [
        "  a: x=2: 4 -> 2",
        "  b: x=2: 6 -> 3",
    ]


def test_a_further_query_is_paired_node_by_node():
    pairs = sidr.query(tree(), x=2)
    assert_array_equal(pairs.apply(np.dot, pairs)["b/v"], [1, 13, 41])
    with pytest.raises(sidr.SidrError, match="no queried node at 'b'"):
        pairs.apply(np.dot, sidr.query(tree().drop_nodes("b"), x=2))

"""Dependencies and plans against brute force."""

import itertools
from collections import Counter

import dask.array as da
import numpy as np
import pytest

from dask_sidr.errors import SidrValueError
from dask_sidr.graph.arrays import reduce_array
from dask_sidr.graph.stage import Stage
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Listed, Regular
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.cuts import Cutter
from tests.graph.cases import random_chunks, random_rule, stages_of


def tiles(n, size):
    return Regular(n, n // size, size, size)


def planned(data, axes, name="mean", memory=2**28, keyblocks=None):
    [result] = reduce_array(data, axes, [Statistic(name)], Budget(memory, 4 * memory, keyblocks))
    return result, stages_of(result)[-1].plan


@pytest.mark.parametrize("seed", range(20))
def test_links_of_one_axis(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        n = int(rng.integers(1, 25))
        axis, members = random_rule(rng, n)
        axis = axis or Regular(n, n)
        edges, length = np.unique(np.r_[0, rng.integers(0, n, 5), n]), int(rng.integers(1, 6))
        rows = {}
        for j, cells in enumerate(members):
            splits = np.searchsorted(edges, cells, "right") - 1
            for split in set(splits):
                groups, covered = rows.setdefault((split, j // length), ([0, 0], [set(), set()]))
                is_cut = len(set(splits)) > 1
                groups[is_cut] += 1
                covered[is_cut] |= set(np.array(cells)[splits == split])
        links = axis.links(edges, length)
        assert list(zip(links.split, links.block, strict=True)) == sorted(rows)
        for i, key in enumerate(sorted(rows)):
            groups, covered = rows[key]
            assert [links.whole[i], links.cut[i]] == groups
            assert links.whole_cells[i] >= len(covered[0]) and links.cut_cells[i] >= len(covered[1])
        sizes = list(map(len, members))
        assert (axis.smallest, axis.largest) == (min(sizes), max(sizes))


def test_costs_of_an_axis_without_a_rule():
    rng = np.random.default_rng(0)
    for _ in range(300):
        n, length, chunk = rng.integers(1, [30, 12, 9]).tolist()
        chunks = np.r_[0:n:chunk, n] if rng.random() < 0.5 else np.r_[0, rng.integers(0, n, 4), n]
        edges = np.sort(np.r_[0, rng.integers(0, n, rng.integers(6)), n])
        cut = Cutter(Regular(n, n), chunks, False).cut_at(edges, length)
        splits = [range(lo, hi) for lo, hi in itertools.pairwise(edges) if hi > lo]
        links = Counter((i, cell // length) for i, split in enumerate(splits) for cell in split)
        assert (cut.total.links, cut.link_cells) == (len(links), max(links.values()))
        assert cut.per_split.links == max(Counter(split for split, _ in links).values())
        assert cut.per_block.links == max(Counter(block for _, block in links).values())
        assert cut.per_split.cells.whole == max(map(len, splits))
        met = [{max(chunks[chunks <= cell]) for cell in split} for split in splits]
        assert cut.chunk_reads == sum(map(len, met))


def test_links_of_ranges_that_overlap_within_a_group():
    axis = Listed(12, [0, 4, 6], [0, 1, 2, 8, 6, 3], [5, 3, 6, 10, 9, 7])
    links = axis.links(np.array([0, 4, 12]), 1)
    assert links.cut_cells.tolist() == [4, 1, 4, 5]


@pytest.mark.parametrize("seed", range(60))
def test_each_keyblock_depends_on_just_the_splits_that_it_needs(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 20, 2).tolist()
    data = da.ones(shape, chunks=[random_chunks(rng, n) for n in shape])
    axes, members = zip(*(random_rule(rng, n) for n in shape), strict=True)
    result, layout = planned(data, axes, keyblocks=int(rng.integers(1, 12)))
    chunk_edges = [np.cumsum((0, *lengths)) for lengths in data.chunks]

    def holding(edges, cells):
        along = (set(np.searchsorted(e, c, "right") - 1) for e, c in zip(edges, cells, strict=True))
        return set(itertools.product(*along))

    n_edges = 0
    for block in np.ndindex(result.numblocks):
        cells = [
            [cell for group in groups[b * n : b * n + n] for cell in group]
            for groups, b, n in zip(members, block, layout.keyblock_shape, strict=True)
        ]
        keys = set(result.dask.cull([(result.name, *block)]))
        maps = {key[1:] for key in keys if key[0].startswith("sidr-map")}
        if layout.is_one_to_one:  # The keyblock's own task maps its split.
            maps = set(stages_of(result)[-1].splits_of(block))
        assert maps == holding([links.split_edges for links in layout.links], cells)
        assert {key[1:] for key in keys if key[0] == data.name} >= holding(chunk_edges, cells)
        n_edges += len(maps)
    assert n_edges == layout.n_edges
    everything = [[cell for group in groups for cell in group] for groups in members]
    keys = set(result.dask.cull(result.__dask_keys__()))
    assert {key[1:] for key in keys if key[0] == data.name} == holding(chunk_edges, everything)
    assert sum(key[0].startswith("sidr") for key in keys) == len(result.dask.layers[result.name])
    assert all(
        len(set(lengths[:-1])) <= 1 and lengths[-1] <= lengths[0] for lengths in result.chunks
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("keyblocks", [22, 528])
def test_the_papers_query_1_at_full_size(dtype, keyblocks):
    shape = (7200, 360, 720, 50)
    wind = da.zeros(shape, dtype=dtype, chunks=(3, -1, -1, -1))
    axes = [tiles(n, size) for n, size in zip(shape, (2, 36, 36, 10), strict=True)]
    result, layout = planned(wind, axes, "median", keyblocks=keyblocks)
    assert layout.n_keyblocks == pytest.approx(keyblocks, rel=0.15)
    assert layout.n_edges <= layout.n_splits + 2 * layout.n_keyblocks
    assert not any(layer.is_materialized() for layer in result.dask.layers.values())


def test_a_wide_fan_in_is_combined_in_a_tree():
    data = da.arange(3000.0, chunks=1)[:, None] * da.ones(600)
    result, layout = planned(data[:600], [tiles(600, 600), None], memory=2**18, keyblocks=1)
    assert layout.n_combines > 0
    tasks = result.dask.layers[result.name].items()
    assert max(len(task.dependencies) for key, task in tasks if "map" not in key[0]) <= 32
    np.testing.assert_array_equal(result.compute(scheduler="sync"), np.full((1, 600), 299.5))


def test_a_longer_record_gets_hardly_larger_keyblocks_and_merges_large_states_in_pairs():
    def plan(years, rule, operator):
        data = da.zeros((365 * years, 120, 240), dtype="f4", chunks=(100, -1, -1))
        return planned(data, [rule(len(data)), None, None], operator)[1]

    def days_of_the_year(n):
        cells = np.arange(n).reshape(-1, 365).T.ravel()
        return Listed(n, np.arange(0, n + 1, n // 365), cells, cells + 1)

    months = plan(1500, lambda n: tiles(n, 30), "median")
    assert months.keyblock_shape[0] * 120 * 240 * 4 <= 2**24
    assert plan(1500, days_of_the_year, "mean").arity == 2


def test_an_absurd_plan_is_refused():
    data = da.zeros((10**6, 16_000, 16_000), dtype="f4", chunks=(100, 500, 500))
    with pytest.raises(SidrValueError, match="the limit is 200,000,000"):
        planned(data, [tiles(10**6, 10**6), None, None], "median")


def test_culling_takes_steps_in_proportion_to_the_tasks(monkeypatch):
    hashes = []

    class Counted(str):
        def __hash__(self):
            hashes[-1] += 1
            return super().__hash__()

    name = Stage.name_of
    monkeypatch.setattr(Stage, "name_of", lambda stage, kind: Counted(name(stage, kind)))
    for n in 50, 500:
        hashes.append(0)
        result, _ = planned(da.ones(6 * n, chunks=2), [tiles(6 * n, 3)], keyblocks=2 * n)
        dict(result.dask.cull(result.__dask_keys__()))
    assert hashes[0] < hashes[1] < 12 * hashes[0]

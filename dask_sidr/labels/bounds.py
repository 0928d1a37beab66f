"""Builds the CF bounds of groups from the bounds of their cells.

The *seam* is where longitudes jump by 360 degrees, as from 180 to -180.
"""

from functools import partial

import numpy as np

from dask_sidr.inspection import bounds_owners, is_longitude, load_here, named_variables
from dask_sidr.labels.coordinates import seam_turns
from dask_sidr.labels.metadata import like
from dask_sidr.labels.node import NodeQuery, Variables
from dask_sidr.labels.variables import transformed
from dask_sidr.rules.rule import Grouping, touching


def new_bounds(node: NodeQuery, labels: Variables) -> Variables:
    """Return the CF bounds variables of a query's result, by name.

    ``node`` is the query, and ``labels`` holds the result's coordinates. Along a queried dimension,
    bounds run from each group's first lower bound to its last upper one. They are left out if the
    groups are not intervals, or if the bounds are not pairs.
    """
    held, found = named_variables(node.obj), {}
    for name, owner in bounds_owners(node.obj).items():
        if not (along := touching(held[name], node.groupings)):
            found[name] = held[name]
            continue
        grouping, rows = along[0], held[name].transpose(along[0].dim, ...)
        if not grouping.bounds or rows.shape[1:] != (2,) or owner not in labels | node.inputs:
            continue
        func = partial(_outer_edges, grouping)
        circular = owner in labels and labels[owner].ndim and is_longitude(owner, labels[owner])
        if circular and np.nan_to_num(seam_turns(old := load_here(held[owner]))).any():
            func = partial(_edges_across_seam, grouping, old, load_here(labels[owner]))
        lengths = {grouping.dim: grouping.axis.n_out, rows.dims[1]: 2}
        edges = like(rows, rows.dims, transformed(rows, func, lengths, rows.dtype))
        found[name] = edges.transpose(*held[name].dims)
    return found


def _ends(grouping: Grouping, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a mask of the non-empty groups, and the positions of each one's two outermost cells.

    ``bounds`` has a pair of CF bounds for each input cell. The first of the two cells gives the
    group's bound in column 0, and the second that in column 1.
    """
    groups = grouping.axis.groups(0, grouping.axis.n_out)
    filled = np.asarray(groups.sizes) > 0
    first = groups.starts[groups.ptr[:-1][filled]]
    last = groups.stops[groups.ptr[1:][filled] - 1] - 1
    # Positions may run against the order within each pair, as after latitude has been flipped.
    by_position = grouping.bounds == "by position"
    if by_position and _rises(bounds[:-1, 0], bounds[1:, 0]) != _rises(*bounds.T):
        first, last = last, first
    return filled, first, last


def _outer_edges(grouping: Grouping, bounds: np.ndarray) -> np.ndarray:
    """Return a pair of CF bounds for each group, which encloses the ``bounds`` of its cells.

    An empty group gets missing values or, with cftime dates, its own label twice.
    """
    filled, first, last = _ends(grouping, bounds)
    edges = np.empty((len(filled), 2), bounds.dtype)
    edges[filled] = np.stack([bounds[first, 0], bounds[last, 1]], axis=-1)
    if grouping.labels and not filled.all():
        # cftime has no missing value that can be written, so an empty bin gets a zero length.
        labels = grouping.labels[grouping.dim].values[~filled, None]
        blank = "NaT" if bounds.dtype.kind in "mM" else np.nan
        edges[~filled] = labels if bounds.dtype.kind == "O" else np.array(blank, bounds.dtype)
    return edges


def _edges_across_seam(
    grouping: Grouping, old: np.ndarray, new: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return a pair of CF bounds for each group, along longitudes that jump by 360 degrees.

    ``old`` and ``bounds`` are the cells' longitudes and bounds, and ``new`` the groups' longitudes.
    A group that crosses the jump gets bounds around its own longitude, even past 180 or 360
    degrees.
    """
    turns = seam_turns(old)
    unwrapped = bounds + 360 * np.round(turns[:, None] + (old[:, None] - bounds) / 360)
    _, first, last = _ends(grouping, unwrapped)
    plain = np.stack([bounds[first, 0], bounds[last, 1]], axis=-1)
    edges = np.stack([unwrapped[first, 0], unwrapped[last, 1]], axis=-1)
    edges += 360 * np.round((new - edges.mean(axis=1)) / 360)[:, None]
    return np.where((turns[first] != turns[last])[:, None], edges, plain).astype(bounds.dtype)


def _rises(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether ``after >= before`` holds for at least half of the elements.

    A majority decides, since ascending longitudes may fall once, as from 180 to -180.
    """
    return 2 * int(np.count_nonzero(after >= before)) >= len(before)

"""Builds the lazy table of events, which is a list of hits with more columns."""

from collections.abc import Hashable
from dataclasses import replace
from typing import cast

import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.core import flatten

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.running import in_one_pass
from dask_sidr.graph.arrays import ArrayQuery, Input
from dask_sidr.inspection import first_date
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.hits import HitLabels, Hits, Records
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.quantities import Attrs, described
from dask_sidr.labels.variables import bare, to_spans
from dask_sidr.operators.events import MEASURES, Events
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.jumps import jumps_along, parted_at
from dask_sidr.rules.rule import result_dims

# These name other variables or describe the input's cells, so they do not hold for events.
_UNTRUE = (
    "cell_methods",
    "cell_measures",
    "ancillary_variables",
    "grid_mapping",
    "bounds",
    "standard_name",
)


def events_of(node: NodeQuery, statistic: Statistic, times: xr.DataArray) -> Hits:
    """Return a lazy table with a row for each run of consecutive true cells in a query's DataArray.

    ``statistic`` says which runs count, and has any array to summarise over each. ``times`` has the
    labels of the queried dimension, from which starts and ends are taken.
    """
    ((name, old),) = node.inputs.items()
    along, of, budget = node.groupings[times.dims[0]], statistic.operand, node.budget
    if of is not None and (extra := [dim for dim in of.dims if dim not in old.dims]):
        raise SidrValueError(
            f"of has the dimension {extra[0]!r}, which the condition lacks; select from it, or "
            "broadcast the condition against it"
        )
    axis, jumps = old.dims.index(along.dim), jumps_along(node.obj, along.dim)
    rules = [parted_at(along.axis, jumps) if a == axis else None for a in range(old.ndim)]
    source = Input.of(bare(old, budget))
    inputs = [source._replace(tree=in_one_pass(source.tree, rules))]
    if of is not None:
        lined_up = xr.Variable(of.dims, bare(of.variable, budget)).set_dims(old.dims)
        inputs.append(Input.of(lined_up.data, old.size))
    is_dropped = along.dimension == "dropped"
    query = ArrayQuery(inputs, rules, budget, (axis,) if is_dropped else ())
    shape = (*old.shape[:axis], along.axis.n_out, *old.shape[axis + 1 :])
    reducer = Events(replace(statistic, jumps=tuple(jumps)), query.setting, shape, of is not None)
    origin = first_date(times.variable)
    ticks = times.values if origin is None else to_spans(times.values, origin)
    options = {
        "name": "events",
        "min_length": statistic.min_length,
        "max_gap": statistic.max_gap,
        "labels": (repr(origin), ticks.dtype.str, np.frombuffer(ticks.tobytes(), np.uint8)),
    }
    (blocks,) = query.apply([(reducer, options)])
    if len(along.labels) > 1:
        # The chunks of a two-part cycle lie along one dimension, which neither part can label.
        both = "_".join(map(str, along.labels))
        along = replace(along, labels={both: xr.Variable(both, np.arange(along.axis.n_out))})
    groupings = {along.dim: along}
    blank = xr.Variable(result_dims(old.dims, groupings), np.broadcast_to(False, blocks.shape))
    grid = cast(xr.DataArray, Frame(replace(node, groupings=groupings)).filled({name: blank}))
    return Hits(blocks, EventLabels(grid, along.out_dim, times.variable, of))


class EventLabels(HitLabels):
    """Turns the computed records of events (runs of true cells) into a Dataset along ``event``.

    It holds only coordinates and attributes, and none of the data.
    """

    dim = "event"

    def __init__(
        self, grid: xr.DataArray, grouped: Hashable, times: xr.Variable, of: xr.DataArray | None
    ) -> None:
        """Keep the coordinates and attributes with which a table of events will be labelled.

        ``grid`` has the input's coordinates, except that the searched dimension has become
        ``grouped``, with one position for each group. ``times`` has that dimension's own labels,
        and ``of`` is any array to summarise over each event. Raise if a column's name is taken.
        """
        super().__init__(grid)
        self._grouped, self._times = grouped, times
        units = {key: times.attrs[key] for key in times.attrs.keys() & {"units", "calendar"}}
        self._attrs: dict[str, Attrs] = {
            "start": {"long_name": "first step of the event", **units},
            "end": {"long_name": "last step of the event", **units},
            "length": {"long_name": "number of steps in the event", "units": "1"},
        }
        if of is not None:
            subject = of.attrs.get("long_name") or of.attrs.get("standard_name") or "the values"
            for name in MEASURES:
                attrs = described(of.variable, OPERATORS[name], np.dtype("f8"))
                attrs["long_name"] = f"{OPERATORS[name].phrase} of {subject} in the event"
                self._attrs[name] = {key: attrs[key] for key in attrs if key not in _UNTRUE}
        if taken := {self.dim, *self._attrs} & ({*grid.dims, *grid.coords} - {grouped}):
            raise SidrValueError(
                f"events needs the name {min(taken)!r} for its table, but the input has a "
                "coordinate of that name; rename it first"
            )

    def __dask_tokenize__(self) -> str:
        """Return a hash of all the labels and attributes that the events will get."""
        return tokenize(super().__dask_tokenize__(), self._times, self._attrs)

    def sort_keys(self, records: Records) -> list[np.ndarray]:
        """Return arrays by which to sort these records of events, the main key first.

        They are the positions along each dimension that was not searched, and then the events'
        starts.
        """
        cells = self._cells(records["index"])
        return [*(at for dim, at in cells.items() if dim != self._grouped), records["start"]]

    def sample(self, dtype: np.dtype) -> xr.Dataset:
        """Return a table of made-up events in which every coordinate label and time occurs.

        A writer picks the output's encodings from it. ``dtype`` is that of the computed records.
        """
        records = self._sample_records(dtype, self._times.size)
        records["start"], records["length"] = np.arange(len(records)) % self._times.size, 1
        return self([records])

    def __call__(self, parts: list[np.ndarray]) -> xr.Dataset:
        """Return a Dataset along ``event`` from computed record arrays of runs of true cells.

        Each event gets its start, end, length, any statistics and its coordinates. They are sorted
        by position along the other dimensions, and then by start.
        """
        names = ["index", *(name for name in self._attrs if name != "end")]
        found = {
            name: np.concatenate([np.empty(0, np.int64), *(part[name] for part in flatten(parts))])
            for name in names
        }
        order, cells = np.lexsort(self.sort_keys(found)[::-1]), self._cells(found["index"])
        cells.pop(self._grouped, None)
        found["end"] = self._times.values[found["start"] + found["length"] - 1]
        found["start"] = self._times.values[found["start"]]
        columns = {name: (self.dim, found[name][order], a) for name, a in self._attrs.items()}
        return xr.Dataset(columns, self._coords_at({d: at[order] for d, at in cells.items()}, True))

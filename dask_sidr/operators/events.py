"""The operator that lists each run of true cells, with statistics of a second array over it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.kernels import events, workspace
from dask_sidr.kernels.events import COUNT, FIELDS, GROUP, MAX, REACH, START, STOP, SUM, TRUE
from dask_sidr.operators.cellwise import HitBuffer
from dask_sidr.operators.ordered import present, truths_of
from dask_sidr.operators.reducer import Mergeable, Setting, State, editing
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index

MEASURES = ("mean", "max", "sum")
"""The statistics of the second array that each event has."""
_SEGMENT_BYTES = 8 * FIELDS
# Plans allow for an event every so many cells, and for a few segments of each.
_CELLS_PER_EVENT, _SEGMENTS_PER_EVENT = 100, 4


class Events(Mergeable):
    """Lists each group's runs of true cells as records, whose ``index`` is its flat position.

    Its partial results are *segments*, which are consecutive cells that are all true or all false:
    each group's unfinished one, followed by any number of arrays of finished ones.
    """

    name, buffer, takes_values = "events", HitBuffer, False
    state_bytes = 3 * _SEGMENT_BYTES
    fold_scratch = Scratch(per_cell=_SEGMENT_BYTES + 12, per_output=2 * _SEGMENT_BYTES)

    def __init__(
        self, statistic: Statistic, setting: Setting, shape: tuple[int, ...], has_operand: bool
    ) -> None:
        """Prepare to list the runs of true cells in an array of groups that has this ``shape``.

        With ``has_operand``, each run also gets the mean, maximum and sum of a second array.
        """
        self.axis, self.shape, self.largest = setting.queried.index(True), shape, setting.largest
        self.rule = min(statistic.min_length, 2**62), min(statistic.max_gap, 2**62)
        self.jumps = np.array(statistic.jumps, np.int64)
        places = [(name, "i8") for name in ("index", "length", "start")]
        self.dtype = np.dtype(places + [(name, "f8") for name in MEASURES if has_operand])

    @property
    def needs(self) -> Needs:
        """The planner's estimate of this operator's memory, which lists runs of true cells.

        Its ``output_bytes`` is the size of the list for one series, going by the likely number of
        runs in a series of that length.
        """
        likely = self.largest / max(_CELLS_PER_EVENT, sum(self.rule))
        return replace(super().needs, output_bytes=likely * _SEGMENTS_PER_EVENT * _SEGMENT_BYTES)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return an unused record of the current run of cells for each group of ``shape``."""
        return [workspace.full((*shape, FIELDS), 0, np.float64)]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Cut each group's next cells into runs of true or of false, and record them in ``state``.

        ``operand`` is empty, or has a second array that is summarised over each run.
        """
        index, starts, geometry = present(values.shape, groups, self.axis)
        outputs = (axis.outputs[at] for axis, at in zip(groups, index, strict=True))
        numbers = np.ravel_multi_index(np.ix_(*outputs), self.shape).ravel()
        of = workspace.full(values.shape, operand[0], "f8").ravel() if operand else np.empty(0)
        truths, jumped = truths_of(values), np.isin(starts, self.jumps)
        ended, count = np.empty((values.size, FIELDS)), np.zeros(1, np.int64)
        with editing(state[:1], index) as (part,):
            rows = part.reshape(-1, FIELDS)
            events.segments(truths, of, geometry, jumped, numbers, self.rule, rows, ended, count)
        state.append(ended[: count[0]].copy())

    def _segments(self, state: State) -> list[np.ndarray]:
        """Return arrays of the runs of true or false cells in ``state`` that may be in an event.

        They are all the finished runs, and those unfinished ones that are true or may be a bridged
        gap.
        """
        last = state[0].reshape(-1, FIELDS)
        matters = (last[:, TRUE] != 0) | (last[:, STOP] - last[:, REACH] <= self.rule[1])
        return [*state[1:], last[matters & (last[:, STOP] > 0)]]

    def join(self, state: State, other: State) -> None:
        """Append the runs of true or false cells recorded in ``other`` to those in ``state``."""
        state.extend(self._segments(other))

    def merge(self, state: State, index: Sequence[Index], other: State) -> None:
        """Append the runs of cells recorded in ``other`` to those in ``state``.

        Each record names its group, so ``index`` is not needed.
        """
        self.join(state, other)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return a record of each event: a long enough run of true cells, with short gaps bridged.

        The parts of runs that different tasks put in ``state`` are joined first. A record has the
        group, start and length, and any second array's mean, maximum and sum.
        """
        parts = self._segments(state)

        def column(field: int) -> np.ndarray:
            """Return one field of all the recorded runs of cells, as one array.

            A copy of whole records would double the memory.
            """
            return np.concatenate([part[:, field] for part in parts])

        order = np.lexsort((column(START), column(GROUP)))
        starts, stops, owners = (column(field)[order] for field in (START, STOP, GROUP))
        true = (column(TRUE) != 0)[order]
        is_cut = np.isin(starts, self.jumps) | (starts != np.roll(stops, 1))
        is_cut |= np.diff(owners, prepend=-1) != 0
        begins = is_cut | (true != np.roll(true, 1))
        firsts, lasts = np.flatnonzero(true & begins), np.flatnonzero(true & np.roll(begins, -1))
        is_long = stops[lasts] - starts[firsts] >= self.rule[0]
        firsts, lasts = firsts[is_long], lasts[is_long]
        opens = np.diff(np.cumsum(is_cut)[firsts], prepend=0) != 0
        opens[1:] |= starts[firsts[1:]] - stops[lasts[:-1]] > self.rule[1]
        firsts, lasts = firsts[opens], lasts[np.roll(opens, -1)]
        found = np.empty(len(firsts), self.dtype)
        found["index"], found["start"] = owners[firsts], starts[firsts]
        found["length"] = stops[lasts] - starts[firsts]
        del starts, stops, owners
        if len(found) and "sum" in (self.dtype.names or ()):
            bounds = np.stack([firsts, lasts + 1], axis=1).ravel()
            with np.errstate(invalid="ignore"):
                count, found["sum"], most = (
                    how.reduceat(np.append(column(field)[order], 0), bounds)[::2]
                    for how, field in ((np.add, COUNT), (np.add, SUM), (np.maximum, MAX))
                )
                found["mean"] = found["sum"] / count
            found["max"] = np.where(count > 0, most, np.nan)
        return found

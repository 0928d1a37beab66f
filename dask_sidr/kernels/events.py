"""The loop that cuts series into *segments*: consecutive cells that are all true or all false.

It keeps only the segments that may be part of an event. Those are the runs that are long enough or
may go on in another task, and what follows such a run closely enough to lie in a gap.
"""

import numpy as np

from dask_sidr.kernels.compiled import loop, step
from dask_sidr.kernels.ordered import Geometry

Array = np.ndarray
# A segment is a row of floats. GROUP is the flat position of its group. COUNT, SUM and MAX are of
# the valid cells of a second array. REACH is where the last run that was kept ended, or else where
# the task began. STOP is 0 in a row that is not in use.
GROUP, START, STOP, TRUE, COUNT, SUM, MAX, REACH = range(8)
FIELDS = 8
_LANES = 256


@step
def _close(now: Array, rule: tuple[int, int], is_cut: bool, out: Array, n: int) -> int:
    """Append a finished run of true or false cells to ``out[:n]`` if it may be part of an event.

    Return the new number of rows. ``now`` is the run's record, ``rule`` is the shortest true run
    that counts and the longest gap that is bridged, and ``is_cut`` says that the cell after the run
    was not seen.
    """
    is_open = is_cut or now[START] == now[REACH]
    is_run = now[TRUE] != 0 and (is_open or now[STOP] - now[START] >= rule[0])
    if now[STOP] == 0 or not (is_run or now[STOP] - now[REACH] <= rule[1]):
        return n
    if is_run:
        now[REACH] = now[STOP]
    for field in range(FIELDS):
        out[n, field] = now[field]
    return n + 1


@loop
def segments(
    truths: Array,
    of: Array,
    geometry: Geometry,
    jumped: Array,
    numbers: Array,
    rule: tuple[int, int],
    state: Array,
    out: Array,
    count: Array,
) -> None:
    """Cut each group's next cells in ``truths`` into runs that are all true or all false.

    ``state`` has each group's unfinished run. Finished ones that may be part of an event go to the
    rows of ``out``, and ``count[0]`` gets their number. ``rule`` is the shortest true run that
    counts and the longest gap that is bridged.

    ``of`` is a second array whose count, sum and maximum are kept for each run, or is empty.
    ``geometry`` has the groups' index ranges, ``jumped`` says for each range whether time jumps
    before it, and ``numbers`` has the flat position of each group.
    """
    ptr, starts, stops, n_outer, length, lanes, origin = geometry
    n = 0
    for outer in range(n_outer):
        for g in range(len(ptr) - 1):
            to = (outer * (len(ptr) - 1) + g) * lanes
            for lo in range(0, lanes, _LANES):
                for r in range(ptr[g], ptr[g + 1]):
                    for i in range(starts[r], stops[r]):
                        at, here = (outer * length + i) * lanes, origin + i
                        follows_jump = here == 0 or (jumped[r] and i == starts[r])
                        for k in range(lo, min(lo + _LANES, lanes)):
                            now, true = state[to + k], truths[at + k] != 0
                            is_cut = follows_jump or now[STOP] != here
                            if is_cut or true != now[TRUE]:
                                n = _close(now, rule, is_cut, out, n)
                                now[GROUP], now[START], now[TRUE] = numbers[to + k], here, true
                                now[COUNT], now[SUM], now[MAX] = 0, 0, -np.inf
                                now[REACH] = here if is_cut else now[REACH]
                            now[STOP] = here + 1
                            x = of[at + k] if len(of) else np.nan
                            if not np.isnan(x):
                                now[COUNT] += 1
                                now[SUM] += x
                                now[MAX] = max(now[MAX], x)
    count[0] = n

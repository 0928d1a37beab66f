"""Upper bounds on a plan's memory, which tests hold against measurement.

map    = its output + reading a piece + open groups + working on a slab + index arrays
reduce = its keyblock + fragments received + merging + working on a slab + index arrays
held   = the outputs of the maps that the keyblock in progress needs, or that wait for a later one

A plan that goes through scratch files holds nothing. Its map has a whole split in memory, and its
reduce all the values of a keyblock.
"""

import math
from collections.abc import Iterable, Sequence
from math import prod

from dask_sidr.planner.budget import THREADS
from dask_sidr.planner.cuts import Amount, Cut, Cutter, Load
from dask_sidr.planner.traffic import Traffic, cut_share

# Besides the slab in use, a task keeps up to this many freed ones to use again.
_SPARE_SLABS = 2
# Twenty int64 arrays describe a set of groups; four more list the cells of raw values.
_INDEX_BYTES_PER_GROUP, _INDEX_BYTES_PER_CELL, _INDEX_BYTES_PER_ROW = 160, 32, 8
# A group of a map has many ranges, which are clipped to each piece and each slab.
_INDEX_BYTES_PER_RANGE = 112
# The windows that cross a piece's edge reach a span to either side, and so do their neighbours.
_SPANS_AROUND_EDGE = 4
# A split that feeds more keyblocks than these three holds finished groups for the later ones too.
_NEIGHBOURING_BLOCKS = 3
_MAX_ARITY = 32


def map_bytes(traffic: Traffic) -> float:
    """Return an upper bound on the memory of one map task of a candidate plan."""
    loads = [cut.per_split for cut in traffic.cuts]
    indexes = _index_bytes(traffic, loads, sum(load.groups.all for load in loads), True)
    if traffic.problem.staged:
        split = prod(cut.split_length for cut in traffic.cuts) * traffic.problem.storage.itemsize
        return split + _range_bytes(traffic) + reading_bytes(traffic) + indexes
    own = traffic.map_output_bytes + reading_bytes(traffic) + _open_bytes(traffic)
    return own + working_bytes(traffic) + indexes


def _range_bytes(traffic: Traffic) -> float:
    """Return the most bytes that one map task writes to its scratch file for one output chunk."""
    return prod(cut.link_cells for cut in traffic.cuts) * traffic.problem.storage.itemsize


def batch_bytes(traffic: Traffic) -> float:
    """Return the bytes of the Dask chunks that one map task of a candidate plan needs at once.

    It is 0 if they are at most twice those that the smallest possible map task needs.
    """
    storage, cuts = traffic.problem.storage, traffic.cuts
    if storage.direct:
        least = [1 if storage.sliceable else each.chunk_length for each in traffic.problem.cutters]
        needed = sum(x.bytes_for(cut.split_length for cut in cuts) for x in storage.looked_up)
        return needed if needed > 2 * sum(x.bytes_for(least) for x in storage.looked_up) else 0
    if prod(cut.split_chunks for cut in cuts) <= 2:
        return 0
    return prod(cut.split_length for cut in cuts) * max(storage.itemsize, storage.operand_bytes)


def reading_bytes(traffic: Traffic) -> float:
    """Return the memory for the input that a map task reads at a time, with the decoder's buffers.

    A part of one Dask chunk is only a NumPy view, and takes none.
    """
    storage = traffic.problem.storage
    axes = zip(traffic.piece, traffic.problem.cutters, traffic.cuts, strict=True)
    if not (storage.direct or storage.decode_bytes) and all(
        length <= cutter.chunk_length and (cut.split_chunks == 1 or cutter.uniform)
        for length, cutter, cut in axes
    ):
        return 0
    return prod(traffic.piece) * (storage.itemsize + storage.operand_bytes) + storage.decode_bytes


def working_bytes(traffic: Traffic) -> float:
    """Return the memory for the cache-sized parts that an operator works on, with its temporaries.

    For an operator that takes unreduced values, such a part holds at least one whole group.
    """
    problem = traffic.problem
    needs, slab = problem.needs, problem.budget.slab_bytes
    constant = _SPARE_SLABS * slab + needs.fixed_bytes
    if not problem.raw:
        return slab + constant + needs.fold_scratch.per_output
    cells = prod(cutter.axis.largest for cutter in problem.cutters)
    one_group = cells * problem.storage.itemsize + needs.scratch.bytes_for(cells, cells, 1)
    return max(slab, one_group) + constant + needs.raw_fixed_bytes


def _index_bytes(traffic: Traffic, loads: Sequence[Load], groups: float, listed: bool) -> float:
    """Return the memory of the index arrays that describe a task's groups.

    ``loads`` has the task's cells along each axis, and ``groups`` its groups summed over the axes.
    With ``listed``, the task also has each range of each group. The arrays matter where one axis
    holds nearly all the cells.
    """
    problem = traffic.problem
    cells = sum(load.cells.all for load in loads) if problem.raw else 0
    sizes = [cutter.axis.largest for cutter in problem.cutters]
    while sizes and sizes[-1] == 1:
        sizes.pop()
    rows = prod(sizes[:-1] if problem.raw else map(min, sizes[:-1], traffic.piece))
    pairs = zip(problem.cutters, loads, strict=True)
    ranges = sum(cutter.axis.range_density * load.cells.all for cutter, load in pairs) * listed
    per_group = groups * _INDEX_BYTES_PER_GROUP + ranges * _INDEX_BYTES_PER_RANGE
    pairs = zip(problem.cutters, loads, strict=True)
    weights = sum(cutter.axis.weight_bytes * load.cells.all for cutter, load in pairs) * listed
    return per_group + weights + cells * _INDEX_BYTES_PER_CELL + rows * _INDEX_BYTES_PER_ROW


def _open_bytes(traffic: Traffic) -> float:
    """Return the memory of groups that lie wholly in a split, and are begun but not finished.

    Pieces are read in row-major order, and a group is open while it crosses the edge between those
    read and those to come. With ``#`` for the piece in hand, the open groups lie along the line:

        . . . . . .     Along axis a, they are those across one edge. Along the axes before a they
        . . .#|_____    are near the piece, and along those after it they are anywhere in the
        ______|         split. Beside the piece, both of its edges along a are open.
    """
    problem, cuts = traffic.problem, traffic.cuts
    axes = zip(problem.cutters, cuts, traffic.piece, strict=True)
    across_edge, near_piece, in_split = zip(*(_reach(*at, problem.raw) for at in axes), strict=True)
    stepped = [n < cut.split_length for n, cut in zip(traffic.piece, cuts, strict=True)]
    amount = 0.0
    for a, across in enumerate(across_edge):
        second_edge = any(stepped[a + 1 :]) * prod(near_piece[a + 1 :])
        amount += prod(near_piece[:a]) * across * (prod(in_split[a + 1 :]) + second_edge)
    amount = min(amount, prod(in_split))
    if problem.raw:
        return amount * problem.storage.itemsize
    state_bytes = problem.needs.state_bytes or 0
    finishing = prod(near_piece) * (state_bytes + problem.needs.fold_scratch.per_output)
    return amount * state_bytes + finishing


def _reach(cutter: Cutter, cut: Cut, piece_length: int, raw: bool) -> tuple[float, float, float]:
    """Count along one axis the groups that a map task finishes itself, to bound their memory.

    The task reads ``piece_length`` cells at a time. Return how many groups cross the edge of one
    read, how many are in or next to one read, and how many there are in all. With ``raw`` their
    cells are counted instead.
    """
    axis, load = cutter.axis, cut.per_split
    per_cell = 1 if raw else axis.density
    in_split = load.cells.whole if raw else load.groups.whole
    if piece_length >= cut.split_length or axis.span <= 1:
        across = 0.0
    elif axis.scattered:
        across = in_split
    elif axis.sliding:
        across = _SPANS_AROUND_EDGE * math.ceil(axis.span * per_cell)
        in_split *= 2 if raw else 1  # A cell can be kept for the windows on both sides of an edge.
    else:
        across = math.ceil(axis.span * per_cell)
    near = math.ceil(piece_length * per_cell) + 2 * across
    return min(across, in_split), min(near, in_split), in_split


def reduce_bytes(traffic: Traffic) -> tuple[float, int]:
    """Return the most memory that one reduce task uses, and the most inputs that it may merge."""
    problem, cuts, fan_in = traffic.problem, traffic.cuts, traffic.fan_in
    needs, loads = problem.needs, [cut.per_block for cut in cuts]
    own = needs.finished_bytes((cut.block_length, 1) for cut in cuts)
    own += _index_bytes(traffic, loads, sum(cut.block_length for cut in cuts), problem.raw)
    own += working_bytes(traffic)
    if problem.staged:
        values = prod(load.cells.all for load in loads) * problem.storage.itemsize
        return own + values + _range_bytes(traffic), max(int(fan_in), 2)
    if fan_in > 1 or not all(cutter.axis.smallest for cutter in problem.cutters):
        own += traffic.finished_bytes(loads)  # A lone map's output becomes the keyblock uncopied.
    fragments, arity = traffic.fragment_bytes(loads), max(int(fan_in), 2)
    # Unless it is taken apart, a map's output arrives with the shares of other keyblocks in it.
    foreign = 0 if traffic.separate or traffic.fan_out <= 1 else traffic.map_output_bytes
    received = fragments + fan_in * foreign
    if problem.raw or not fragments:
        return own + received, arity

    in_block = [
        Amount(*(min(amount, cut.block_length) for amount in load.groups))
        for load, cut in zip(loads, cuts, strict=True)
    ]
    merged = min(cut_share(in_block) * (needs.state_bytes or 0), fragments)
    temporaries = merged * max(1, needs.fold_scratch.per_output / (needs.state_bytes or 1))
    own += merged + temporaries
    room, one_input = problem.budget.memory_bytes - own, max(merged, foreign)
    if received > room or fan_in > _MAX_ARITY:
        arity = int(min(max(room // one_input, 2), _MAX_ARITY))
    if fan_in > THREADS:
        # A map's states are alive until a merge has all its inputs. Large ones are merged soon,
        # so that a longer record, with more splits, holds hardly more.
        waiting = problem.budget.memory_bytes // max(traffic.map_fragment_bytes, 1)
        arity = int(min(arity, max(waiting, 2)))
    return own + (received if arity >= fan_in else arity * one_input), arity


def held_bytes(traffic: Traffic, arity: int) -> float:
    """Return the most bytes of map output alive at once, if chunks are finished in row-major order.

    ``arity`` is the most inputs that one task merges.
    """
    cuts, maps = traffic.cuts, traffic.fan_in
    if arity < maps and traffic.fan_out == 1:
        maps = min(maps, arity * math.ceil(math.log(maps, arity)))  # one task's inputs per level
    held = maps * traffic.map_output_bytes
    a = next((a for a, cut in enumerate(cuts) if cut.per_split.links > 1), None)
    if a is None:
        return held
    # A split that feeds two keyblocks along axis a waits while all later axes are swept.
    waiting = prod(cut.per_block.links for cut in cuts[:a])
    waiting *= min(cuts[a].per_block.links, cuts[a].n_splits)
    later = cuts[a + 1 :]
    swept = prod(cut.n_splits for cut in later) - prod(cut.per_block.links for cut in later)
    local = cuts[a].per_split.links <= _NEIGHBOURING_BLOCKS
    return held + waiting * swept * (
        traffic.map_fragment_bytes if local else traffic.map_output_bytes
    )


def excess(task_bytes: Iterable[float], limit: int, held_ratio: float) -> float:
    """Return how far a plan is over its limits of memory, as a sum of logarithms; 0 if it fits.

    Each of ``task_bytes`` must be within ``limit``. ``held_ratio`` is the size of the intermediate
    data over its own limit.
    """
    ratios = [*(size / limit for size in task_bytes), held_ratio]
    return sum(math.log(ratio) for ratio in ratios if ratio > 1)

"""The baseline: MapReduce with Hadoop's global barrier and modulo partitioning, as a Dask graph.

Every reduce waits for every map, and a group goes to reducer ``key % reducers``. The input is a
Dask array that is chunked along its first axis only. Each reduce gives a pair of arrays: flat
positions, and the values there.
"""

import math
from collections import defaultdict

import dask
import numpy as np

BARRIER = "barrier baseline"
# A map's output is fetched in parts if it is larger. Otherwise the extra tasks would cost more.
BULKY_BYTES = 2**20


def tile_numbers(tiles, shape, tile):
    """Keys 0, 1, 2 and so on, which suit modulo partitioning best."""
    return tiles


def tile_corners(tiles, shape, tile):
    """The position of each tile's first cell. Such keys share factors, as the paper found."""
    index = np.unravel_index(tiles, _grid(shape, tile))
    return np.ravel_multi_index([i * size for i, size in zip(index, tile, strict=True)], shape)


def reduce_tiles(array, tile, statistic, reducers, key=tile_numbers):
    """One delayed reduce for each reducer. ``statistic`` is a NumPy function with ``axis``."""
    maps = _maps(array, _map_tiles, tile, reducers, key)
    if math.prod(array.chunksize) * array.itemsize > BULKY_BYTES:
        reduce = dask.delayed(_reduce_tiles)
        return [reduce([output[r] for output in maps], statistic) for r in range(reducers)]
    return [dask.delayed(_fetch)(maps, r, _reduce_tiles, statistic) for r in range(reducers)]


def filter_above(array, tile, limit, reducers):
    maps = _maps(array, _map_hits, tile, reducers, limit)
    return [dask.delayed(_fetch)(maps, r, merge) for r in range(reducers)]


def merge(pairs):
    """Pairs of positions and values, as one pair in order of position."""
    positions, values = (np.concatenate(column) for column in zip(*pairs, strict=True))
    order = np.argsort(positions)
    return positions[order], values[order]


def _grid(shape, tile):
    return [length // size for length, size in zip(shape, tile, strict=True)]


def _maps(array, function, *arguments):
    starts = np.cumsum([0, *array.chunks[0][:-1]]).tolist()
    splits = zip(array.to_delayed().ravel(), starts, strict=True)
    return [dask.delayed(function)(*split, array.shape, *arguments) for split in splits]


def _fetch(outputs, reducer, reduce, *arguments):
    return reduce([output[reducer] for output in outputs], *arguments)


def _map_tiles(split, start, shape, tile, reducers, key):
    """For each reducer and each row of tiles: the row, the reducer's tiles, and their cells."""
    output = [[] for _ in range(reducers)]
    for row in range(start // tile[0], math.ceil((start + len(split)) / tile[0])):
        cells = _by_tile(split[max(row * tile[0] - start, 0) : (row + 1) * tile[0] - start], tile)
        tiles = row * len(cells) + np.arange(len(cells))
        owners = key(tiles, shape, tile) % reducers
        for reducer in np.unique(owners):
            output[reducer].append((row, tiles[owners == reducer], cells[owners == reducer]))
    return output


def _by_tile(steps, tile):
    grid = _grid(steps.shape[1:], tile[1:])
    folded = steps.reshape(len(steps), *np.column_stack([grid, tile[1:]]).ravel())
    order = [*range(1, folded.ndim, 2), *range(0, folded.ndim, 2)]
    return folded.transpose(order).reshape(math.prod(grid), -1)


def _reduce_tiles(fetched, statistic):
    tiles, cells = {}, defaultdict(list)
    for row, numbers, values in (piece for pieces in fetched for piece in pieces):
        tiles[row] = numbers
        cells[row].append(values)
    pairs = [(tiles[row], statistic(np.hstack(cells[row]), axis=1)) for row in tiles]
    return merge(pairs) if pairs else (np.empty(0, int), np.empty(0, "f4"))


def _map_hits(split, start, shape, tile, reducers, limit):
    found = np.flatnonzero(split > limit)
    positions, values = found + start * math.prod(shape[1:]), split.ravel()[found]
    index = [i // size for i, size in zip(np.unravel_index(positions, shape), tile, strict=True)]
    owners = np.ravel_multi_index(index, _grid(shape, tile)) % reducers
    return [(positions[owners == r], values[owners == r]) for r in range(reducers)]

import itertools

import numpy as np

from dask_sidr.positions import chunks_holding, end_to_end, equal, normalised


def test_chunks_holding_agrees_with_a_lookup_of_each_position():
    rng = np.random.default_rng(0)
    for _ in range(300):
        # Dask allows chunks of no length, and those hold nothing.
        lengths = np.append(rng.integers(0, 4, 6), 1)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        edges = np.cumsum([0, *lengths])
        low, high = sorted(rng.integers(0, len(owners), 2).tolist())
        stretch = range(low, high + 1)
        for positions in stretch, stretch[::2], stretch[::-1], rng.choice(stretch, 3):
            found = chunks_holding(positions, edges).tolist()
            assert found == sorted({owners[p] for p in positions})


def test_positions_laid_end_to_end_are_normalised():
    parts = [range(0), range(1), range(1, 3), range(2, 7, 2), range(3, 4), range(3, 0, -1)]
    for some in itertools.product([*parts, np.array([4, 5, 7])], repeat=3):
        assert equal(end_to_end(some), normalised(np.array([p for part in some for p in part])))
    assert end_to_end([range(0, 2**60, 2), range(2**60, 2**61, 2)]) == range(0, 2**61, 2)

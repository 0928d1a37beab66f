import numpy as np

from dask_sidr.positions import chunks_holding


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

import numpy as np
import pytest

from dask_sidr.tasks import uncached


@pytest.mark.parametrize("size", [0, 1, 4096, 2 << 20, (5 << 20) + 7])
def test_every_range_of_a_file_is_what_was_written(tmp_path, size):
    rng, path = np.random.default_rng(size), tmp_path / "file"
    data = np.frombuffer(rng.bytes(size), np.uint8)
    uncached.write(str(path), np.split(data, np.sort(rng.integers(0, size + 1, 5))))
    assert path.read_bytes() == data.tobytes()
    for start, stop in [(0, size), *np.sort(rng.integers(0, size + 1, (8, 2))).tolist()]:
        out = np.zeros(stop - start, np.uint8)
        assert uncached.read_into(out, str(path), start) == out.size
        np.testing.assert_array_equal(out, data[start:stop])
    assert (
        uncached.read_into(np.zeros(size + 9, np.uint8), str(path), size // 2) == size - size // 2
    )

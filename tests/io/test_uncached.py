import numpy as np
import pytest

from dask_sidr import buffers
from dask_sidr.io import uncached


@pytest.mark.parametrize("cuts", [0, 5])
@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("size", [0, 1, 4096, 2 << 20, (5 << 20) + 7])
def test_every_range_of_a_file_is_what_was_written(tmp_path, size, offset, cuts):
    rng, path = np.random.default_rng(size), tmp_path / "file"
    data = buffers.shared.lend(offset + size)[offset:]  # Without an offset, it starts at a page.
    data[...] = np.frombuffer(rng.bytes(size), np.uint8)
    uncached.write(str(path), np.split(data, np.sort(rng.integers(0, size + 1, cuts))))
    assert path.read_bytes() == data.tobytes()
    for start, stop in [(0, size), *np.sort(rng.integers(0, size + 1, (8, 2))).tolist()]:
        out = np.zeros(stop - start, np.uint8)
        assert uncached.read_into(out, str(path), start) == out.size
        np.testing.assert_array_equal(out, data[start:stop])
    assert (
        uncached.read_into(np.zeros(size + 9, np.uint8), str(path), size // 2) == size - size // 2
    )


def test_a_file_gets_the_usual_permissions(tmp_path):
    uncached.write(str(tmp_path / "ours"), [np.ones(9, np.uint8)])
    (tmp_path / "usual").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode

"""The writer's own byte shuffle is numcodecs's."""

import numcodecs
import numpy as np
import pytest

from dask_sidr.io.write.chunk_codec import _encoded


@pytest.mark.parametrize("dtype", ["i2", "f4", ">f4", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (3, 5), (70, 1001)])
def test_bytes_are_shuffled_as_numcodecs_does(dtype, shape):
    size = np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).bytes(size * int(np.prod(shape)))
    codec = numcodecs.Shuffle(size)
    expected = bytes(codec.encode(raw))
    assert bytes(_encoded(np.frombuffer(raw, dtype).reshape(shape), codec)) == expected
    assert bytes(_encoded(raw, codec)) == expected

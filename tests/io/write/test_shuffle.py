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


@pytest.mark.parametrize("size", [1, 100, 2**17, 2**21 + 1])
@pytest.mark.parametrize("distinct", [1, 16, 256])
def test_numcodecs_decodes_the_default_codec_and_checks_its_sum(size, distinct):
    raw = np.random.default_rng(0).integers(distinct, size=size, dtype="u1")
    frame = bytearray(_encoded(raw, numcodecs.Zstd(1, checksum=True)))
    assert bytes(numcodecs.Zstd().decode(frame)) == raw.tobytes()
    frame[-1] ^= 1
    with pytest.raises(RuntimeError, match="checksum"):
        numcodecs.Zstd().decode(frame)

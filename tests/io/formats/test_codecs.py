"""Zstandard frames as other writers make them, and damaged ones."""

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zstandard

from dask_sidr.io.read import codecs

PLAIN = np.random.default_rng(0).integers(0, 9, 300_000, "u1").tobytes()
CHECKED = bytes(numcodecs.Zstd(checksum=True).encode(PLAIN))


def decoded(data):
    out = np.empty(len(PLAIN), "u1")
    codecs.zstd(np.frombuffer(data, "u1"), out)
    return out.tobytes()


def test_frames_with_a_checksum_with_no_length_and_in_parts():
    stream = zstandard.ZstdCompressor(level=19).compressobj()
    unsized = stream.compress(PLAIN) + stream.flush()
    parts = zstandard.compress(PLAIN[:1000]) + zstandard.compress(PLAIN[1000:])
    assert decoded(CHECKED) == decoded(unsized) == decoded(parts) == PLAIN


@pytest.mark.parametrize(
    "data",
    [
        b"",
        CHECKED[:-100],
        CHECKED[:-2],
        zstandard.compress(PLAIN)[:-2],
        CHECKED[:-1] + bytes([CHECKED[-1] ^ 1]),
        CHECKED + b"stray bytes",
        zstandard.compress(PLAIN[:-1]),
        zstandard.compress(PLAIN + b"0"),
    ],
    ids=[
        "empty",
        "cut",
        "cut in the checksum",
        "cut with none",
        "checksum",
        "stray",
        "short",
        "long",
    ],
)
def test_damage_is_an_error(data):
    with pytest.raises((ValueError, zstandard.ZstdError, imagecodecs.ZstdError)):
        decoded(data)
    assert decoded(CHECKED) == decoded(zstandard.compress(PLAIN)) == PLAIN

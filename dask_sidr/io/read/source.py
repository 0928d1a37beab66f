"""The interface through which tasks read a stored array directly, without a Dask graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from dask_sidr.io.files import File
from dask_sidr.positions import Index

Box = tuple[slice, ...]
"""One half-open slice per axis, with explicit bounds and no step."""

Read = Callable[[Sequence[Index]], np.ndarray]
"""A function that returns the decoded values at some ascending positions along each axis.

The values are read-only, and valid until the next call.
"""


class Source(ABC):
    """A stored array: immutable, small to pickle, and holding no open file.

    Attributes
    ----------
    shape, dtype
        Those of the decoded values, in native byte order.
    chunks
        The lengths of the stored chunks along each axis, in Dask's form. A contiguous variable
        is one chunk per file.
    sliceable
        Whether part of a chunk can be read without decoding all of it.
    decode_bytes
        The most that a reader allocates beside the box that it returns.
    decoded_ratio
        Cells decoded for each cell of ``chunks``: above 1 where a selection crops stored chunks.
    decoded_lengths
        Along each axis, what each of ``chunks`` adds to the product of cells that are decoded.
    fetched
        Whether it is read by requests. Its ``reader`` then takes the reads to come, and how many
        bytes of them it may fetch ahead.
    token
        Changes whenever the values may have.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[tuple[int, ...], ...]
    sliceable: bool
    decode_bytes: int
    decoded_ratio: float = 1.0
    decoded_lengths: Sequence[np.ndarray]
    fetched: bool = False
    token: str

    @cached_property
    def edges(self) -> tuple[np.ndarray, ...]:
        """Return, for each axis, the positions where the chunks start and the last one ends."""
        return tuple(np.cumsum(np.fromiter((0, *lengths), np.int64)) for lengths in self.chunks)

    @property
    def files(self) -> list[File]:
        """Return the files and stores that hold the values."""
        return []

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """Return plain data that identifies this array's values, for a checkpoint to hash."""

    @abstractmethod
    def crop(self, box: Box) -> Source:
        """Return the part of this array inside ``box``, unread and with only the files it needs.

        Its positions count from the box's corner.
        """

    @abstractmethod
    def reader(self, *ahead: Any) -> AbstractContextManager[Read]:
        """Return a context manager that yields a function to read decoded values at an index.

        The function is for a series of reads on one thread, which share file handles and buffers.
        For a remote array, ``ahead`` may give the indexes to come, and how many bytes of them to
        prefetch.
        """

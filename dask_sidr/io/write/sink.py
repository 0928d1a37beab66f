"""The interface between a job and the file or store that it writes.

A *sink* is an open output. Its *header* is everything but the bulk of the values: attributes,
coordinates and empty arrays. The values follow in *blocks*, one for each Dask chunk of the result.
A variable that is written in blocks is *streamed*, and a block is *final* once it is safely stored.
A *sparse* output holds the cells that passed a filter, which are called *hits*.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from toolz import dissoc

from dask_sidr.checks import cast_without_loss, unmasked
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.io.trees import Tree, variables_of
from dask_sidr.io.write.encoding import Packing, WriteOptions
from dask_sidr.io.write.header import header_of
from dask_sidr.io.write.output_path import OutputPath

Position = tuple[int, ...]
"""A block's place in its variable's grid."""

Block = tuple[str, Position]
"""A block of an output: the name of its variable, and its place in that variable's grid."""

Chunks = tuple[tuple[int, ...], ...]

Grids = dict[Hashable, "BlockGrid"]
Writer = Callable[[Position, np.ndarray], object]


def as_declared(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a computed chunk in the dtype that its Dask array declares, masked cells as missing.

    Dask does not hold chunks to that dtype. Floats may be rounded to it. Any other change of a
    value is refused, since an output's dtype is fixed before its first chunk.
    """
    block = unmasked(block)
    is_rounding = dtype.kind == "c" or (dtype.kind == "f" and block.dtype.kind in "biuf")
    if block.dtype == dtype or is_rounding:
        with np.errstate(all="ignore"):
            return block.astype(dtype, copy=False)
    if (cast := cast_without_loss(block, dtype)) is None:
        raise SidrRuntimeError(
            f"a block of the result holds {block.dtype} values that do not fit {dtype}, which the "
            "last step of its Dask array declares; give that step the right dtype, or call astype."
        )
    return cast


@dataclass(frozen=True)
class BlockGrid:
    """How a variable of an output is cut into blocks (Dask chunks), and packed for storage."""

    chunks: Chunks
    dtype: np.dtype
    packing: Packing | None = None

    def box(self, position: Position) -> tuple[slice, ...]:
        """Return the slices of the whole variable that the chunk at this grid index covers."""
        axes = zip(self.chunks, position, strict=True)
        return tuple(slice(sum(sizes[:i]), sum(sizes[: i + 1])) for sizes, i in axes)

    def shape(self, position: Position) -> tuple[int, ...]:
        """Return the shape of the chunk at this index in the variable's grid of chunks."""
        return tuple(sizes[i] for sizes, i in zip(self.chunks, position, strict=True))

    def to_stored(self, position: Position, values: np.ndarray) -> np.ndarray:
        """Convert a computed chunk to the numbers that are stored: CF-packed, or dates as integers.

        Raise if its shape is wrong for the grid index ``position``, so that it is not broadcast or
        padded into place.
        """
        values = as_declared(values, self.dtype)
        if values.shape != self.shape(position):
            raise SidrRuntimeError(
                f"block {position} has shape {values.shape}, but its Dask array promises "
                f"{self.shape(position)}; correct the chunks declared for the result."
            )
        if self.packing:
            return self.packing.pack(values)
        return values.view("i8") if self.dtype.kind in "Mm" else values

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored numbers back to a variable's values, undoing packing or date encoding."""
        stored = np.asarray(stored)
        return (self.packing.unpack(stored) if self.packing else stored).astype(self.dtype)


def blocks_of(name: Hashable, chunks: Sequence[Sequence[int]]) -> list[Block]:
    """Return ``(name, grid index)`` for every chunk of a variable with these chunk lengths."""
    return list(zip(itertools.repeat(str(name)), itertools.product(*map(range, map(len, chunks)))))


def grids_of(tree: Tree) -> Grids:
    """Return the Dask chunks and dtype of each lazy variable of a Dataset or DataTree, by path."""
    return {
        name: BlockGrid(variable.chunks, variable.dtype.newbyteorder("="))
        for name, variable in variables_of(tree).items()
        if variable.chunks is not None
    }


def streamed_keys(header: Tree, keys: Iterable[Hashable]) -> list[Hashable]:
    """Return those of the variables ``keys`` that are written to an output chunk by chunk.

    The others have their values in ``header``, the Dataset or DataTree of metadata and coordinates
    that is written first.
    """
    written = variables_of(header)
    return [key for key in keys if key not in written or written[key].chunks is not None]


class Sink(ABC):
    """An output that a job fills with blocks (chunks of the result), and then declares complete."""

    # Whether writers can be sent to workers. If not, the client's process calls them.
    parallel: bool

    def __init__(
        self, output: OutputPath, header: Tree, grids: Grids, options: WriteOptions, sparse: bool
    ) -> None:
        """Set up an output: apply the user's encoding, and note which variables arrive in chunks.

        ``header`` has the attributes, coordinates and empty arrays, and ``grids`` the chunks of
        each lazy variable. With ``sparse`` the output lists the cells that pass a filter. It then
        begins with an empty header, since its length is known only at the end.
        """
        # The path or URL, without credentials.
        self.name = output.name
        self._output, self._options, self._sparse = output, options, sparse
        self._header = xr.Dataset() if sparse else options.applied(header, output)
        written = variables_of(self._header)
        self._streamed = {key: grids[key] for key in streamed_keys(header, grids)}
        for key in written.keys() & self._streamed:
            self._streamed[key] = replace(grids[key], packing=Packing.of(key, written[key]))
        # The lazy variables that were computed for the header, such as text.
        self._loaded = {} if sparse else dissoc(grids, *self._streamed)

    @property
    def chunks(self) -> dict[Hashable, Chunks]:
        """Return the chunk lengths in which each variable is to be computed for this output.

        A resumed output keeps those that it was begun with.
        """
        return {name: grid.chunks for name, grid in (self._loaded | self._streamed).items()}

    def finished(self) -> set[Block]:
        """Return the variable and grid index of every chunk that this output has stored."""
        return self._written() | _blocks_in(self._loaded)

    def writer(self, variable: str) -> Writer:
        """Return a function of a grid index and values, which stores that chunk of ``variable``.

        The function also records the chunk as done. Writing a chunk twice is harmless.
        """
        return self._writer(variable) if variable in self._streamed else _already_written

    def worker_step(self, variable: str) -> Writer | None:
        """Return the function that a worker applies to each computed chunk of ``variable``.

        If workers can write to this output, it writes the chunk. Otherwise it prepares the chunk,
        and the client passes its result to ``writer`` in place of the values. None means that the
        values go to the client as they are.
        """
        return self.writer(variable) if self.parallel else None

    def read(self, variable: str, position: Position) -> np.ndarray:
        """Read back the stored chunk at this grid index, whether or not the output is complete."""
        if variable in self._streamed:
            return self._read(variable, position)
        return variables_of(self._header)[variable][self._loaded[variable].box(position)].values

    def set_hits(self, hits: xr.Dataset) -> None:
        """Set the output's contents to ``hits``, the cells that passed a filter, before commit."""
        self._header = self._options.applied(header_of(hits), self._output)
        self._encode_header()

    @abstractmethod
    def stream_hits(self, chunks: Iterable[xr.Dataset], sample: xr.Dataset) -> None:
        """Write the cells that passed a filter, given as consecutive ``chunks`` of rows.

        Call this in place of ``set_hits`` if the rows are too many to hold. ``sample`` is some rows
        with all the labels that can occur, from which the encodings are chosen.
        """

    @abstractmethod
    def commit(self) -> None:
        """Mark the output as complete and give it its final name. Raise if a chunk is missing."""

    @abstractmethod
    def abort(self) -> None:
        """Close an unfinished output, and keep only what a later job can resume."""

    @abstractmethod
    def open(self) -> Tree:
        """Open the finished output as a lazy Dataset or DataTree."""

    @abstractmethod
    def _encode_header(self) -> None:
        """Encode the metadata and coordinates in the output's format, replacing earlier ones."""

    @abstractmethod
    def _written(self) -> set[Block]:
        """Return the variable and grid index of each chunk of the result written so far."""

    @abstractmethod
    def _writer(self, variable: str) -> Writer:
        """Return a function of a grid index and values, which stores that chunk of ``variable``.

        The variable must be one that is written chunk by chunk.
        """

    @abstractmethod
    def _read(self, variable: str, position: Position) -> np.ndarray:
        """Read back the chunk at this grid index, of a variable that is written chunk by chunk."""

    def _require_all(self) -> None:
        """Raise unless every chunk of the result has been stored in the output."""
        wanted = _blocks_in(self._streamed)
        if missing := wanted - self._written():
            raise SidrRuntimeError(
                f"output {self.name!r} lacks {len(missing)} of its {len(wanted)} blocks, so it "
                "was not marked whole; submit the query again."
            )


def _blocks_in(grids: Grids) -> set[Block]:
    """Return the variable and grid index of every chunk of these variables, stored or not."""
    return {block for name, grid in grids.items() for block in blocks_of(name, grid.chunks)}


def _already_written(position: Position, values: np.ndarray) -> None:
    """Do nothing. This is the chunk writer for a variable that was stored with the coordinates."""

"""What a job needs from its output."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dask_sidr.errors import SidrRuntimeError
from dask_sidr.io.trees import Tree, variables_of
from dask_sidr.io.write.encoding import Packing

Position = tuple[int, ...]
"""A block's place in its variable's grid."""

Chunks = tuple[tuple[int, ...], ...]

Grids = dict[Hashable, "BlockGrid"]
Writer = Callable[[Position, np.ndarray], None]


def as_declared(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a block in the dtype that its Dask array declares, with masked cells as missing.

    Dask does not hold chunks to that dtype. Floats may be rounded to it. Any other change of a
    value is refused, since an output's dtype is fixed before its first block.
    """
    if np.ma.is_masked(block):
        wide = block.astype(float) if block.dtype.kind in "biu" else block
        block = np.ma.filled(wide, "NaT" if block.dtype.kind in "mM" else np.nan)
    if (block := np.asarray(block)).dtype == dtype:
        return block
    with np.errstate(all="ignore"):
        cast = (block if dtype.kind in "cO" or block.dtype.kind != "c" else block.real).astype(
            dtype
        )
    is_rounding = dtype.kind == "c" or (dtype.kind == "f" and block.dtype.kind in "biuf")
    if not (is_rounding or ((cast == block) | (cast != cast) & (block != block)).all()):
        raise SidrRuntimeError(
            f"a block of the result holds {block.dtype} values that do not fit {dtype}, which the "
            "last step of its Dask array declares; give that step the right dtype, or call astype."
        )
    return cast


@dataclass(frozen=True)
class BlockGrid:
    """How one variable is cut into blocks."""

    chunks: Chunks
    dtype: np.dtype
    packing: Packing | None = None

    def positions(self) -> Iterator[Position]:
        return itertools.product(*(range(len(sizes)) for sizes in self.chunks))

    def box(self, position: Position) -> tuple[slice, ...]:
        axes = zip(self.chunks, position, strict=True)
        return tuple(slice(sum(sizes[:i]), sum(sizes[: i + 1])) for sizes, i in axes)

    def shape(self, position: Position) -> tuple[int, ...]:
        return tuple(sizes[i] for sizes, i in zip(self.chunks, position, strict=True))

    def to_stored(self, position: Position, values: np.ndarray) -> np.ndarray:
        """A block as plain numbers. A wrong shape must not be broadcast or padded into place."""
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
        stored = np.asarray(stored)
        return (self.packing.unpack(stored) if self.packing else stored).astype(self.dtype)


def grids_of(tree: Tree) -> Grids:
    """The grid of each Dask-backed variable."""
    return {
        name: BlockGrid(variable.chunks, variable.dtype.newbyteorder("="))
        for name, variable in variables_of(tree).items()
        if variable.chunks is not None
    }


def streamed_keys(header: Tree, keys: Iterable[Hashable]) -> list[Hashable]:
    """The variables whose values follow block by block, and do not go out with the header."""
    written = variables_of(header)
    return [key for key in keys if key not in written or written[key].chunks is not None]


class Sink(ABC):
    """An output that is filled block by block, and then declared whole."""

    # Whether writers can be sent to workers. If not, the client's process calls them.
    parallel: bool

    def __init__(self, name: str, header: Tree, grids: Grids) -> None:
        # The path or URL, without credentials.
        self.name = name
        written = variables_of(header)
        for key in written.keys() & grids.keys():
            grids[key] = replace(grids[key], packing=Packing.of(key, written[key]))
        self._header, self._grids = header, grids
        self._streamed = {key: grids[key] for key in streamed_keys(header, grids)}

    @property
    def chunks(self) -> dict[Hashable, Chunks]:
        """The blocks that it takes. A resumed output keeps those with which it was begun."""
        return {name: grid.chunks for name, grid in self._grids.items()}

    def finished(self) -> set[tuple[str, Position]]:
        """The variable and position of every block that needs no writing."""
        return self._written() | self._blocks(self._grids.keys() - self._streamed.keys())

    def writer(self, variable: str) -> Writer:
        """A function that writes one block and then records it. Calling it twice is harmless."""
        return self._writer(variable) if variable in self._streamed else _already_written

    def read(self, variable: str, position: Position) -> np.ndarray:
        """The values of a final block, before or after ``commit``."""
        if variable in self._streamed:
            return self._read(variable, position)
        return variables_of(self._header)[variable][self._grids[variable].box(position)].values

    @abstractmethod
    def commit(self) -> None:
        """Declare the output whole."""

    @abstractmethod
    def abort(self) -> None:
        """Let go of an unfinished output, keeping whatever can be resumed."""

    @abstractmethod
    def open(self) -> Tree:
        """The committed output, lazily."""

    @abstractmethod
    def _written(self) -> set[tuple[str, Position]]: ...

    @abstractmethod
    def _writer(self, variable: str) -> Writer: ...

    @abstractmethod
    def _read(self, variable: str, position: Position) -> np.ndarray: ...

    def _blocks(self, names: Iterable[Hashable]) -> set[tuple[str, Position]]:
        return {(str(name), p) for name in names for p in self._grids[name].positions()}

    def _require_all(self) -> None:
        wanted = self._blocks(self._streamed)
        if missing := wanted - self._written():
            raise SidrRuntimeError(
                f"output {self.name!r} lacks {len(missing)} of its {len(wanted)} blocks, so it "
                "was not marked whole; submit the query again."
            )


def _already_written(position: Position, values: np.ndarray) -> None:
    """The writer of a variable whose values went out with the header."""

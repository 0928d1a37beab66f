"""An output that is one local file: a hidden draft is filled, and takes its name when whole."""

import shutil
import weakref
from abc import abstractmethod
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from dask_sidr.errors import SidrFileExistsError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.trees import Tree
from dask_sidr.io.write import drafts
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath, publish
from dask_sidr.io.write.sink import Block, Grids, Position, Sink, Writer
from dask_sidr.io.write.spool import Kept, Spool

WAY_OUT = "check the path, its permissions and the free space, then run the query again"


class FileSink(Sink):
    """An output that is one local file, written by the client's process. It cannot be resumed.

    Chunks of the result wait in a scratch file until all have arrived, unless a subclass can write
    them in any order.
    """

    parallel = False

    def __init__(
        self,
        output: OutputPath,
        header: Tree,
        grids: Grids,
        options: WriteOptions,
        sparse: bool,
        *,
        overwrite: bool,
    ) -> None:
        """Check that the file ``output`` may be written, and begin a temporary file beside it.

        ``header`` has the result's metadata and coordinates, and ``grids`` the chunks of each lazy
        variable. With ``sparse`` the output lists the cells that pass a filter.
        """
        super().__init__(output, header, grids, options, sparse)
        self._overwrite = overwrite
        self._path = Path(output.url)
        # The finished file, with the version that it had when it took the output's name.
        self._published: File | None = None
        self._done: set[Block] = set()
        self._kept: dict[str, dict[Position, Kept]] = defaultdict(dict)
        with output.errors("write", WAY_OUT):
            self._check_target()
            with drafts.exclusive_access(output):
                folder, self._draft_lock = drafts.new_draft(output)
        self._draft = Path(folder.url, "draft")
        self._remove_draft = weakref.finalize(self, shutil.rmtree, folder.url, ignore_errors=True)
        try:
            self._encode_header()
        except BaseException:
            self.abort()
            raise

    def commit(self) -> None:
        """Finish the temporary file and rename it to the output. Raise if a chunk is missing."""
        if self._published:
            return
        self._require_all()
        with self._output.errors("write", WAY_OUT):
            self._finish()
            self._check_target()
            version = File(str(self._draft)).stamped().stamp
            publish(self._draft, self._path.resolve())
            self._published = File(self._output.url, stamp=version)
        self.abort()
        with drafts.exclusive_access(self._output):
            drafts.remove_abandoned_drafts(self._output)

    def abort(self) -> None:
        """Delete the temporary file in which the output was being written, and release its lock."""
        self._remove_draft()
        self._draft_lock.close()

    @abstractmethod
    def _finish(self) -> None:
        """Write what the output's temporary file still lacks, and close it, ready to be renamed."""

    @cached_property
    def _spool(self) -> Spool:
        """Return the scratch file in which chunks of the result wait, made on the output's disk."""
        return Spool(self._draft.parent.parent)

    def _keep(self, values: np.ndarray) -> Kept:
        """Put ``values`` into the scratch file, and return a function that reads them back."""
        with self._output.errors("write", WAY_OUT):
            return self._spool.keep(values)

    def _written(self) -> set[Block]:
        """Return the variable and grid index of each chunk of the result received so far."""
        return self._done

    def _writer(self, variable: str) -> Writer:
        """Return a function of a grid index and values, which stores that chunk of ``variable``.

        It works in this process only.
        """
        return partial(self._write, variable)

    def _write(self, variable: str, position: Position, values: np.ndarray) -> None:
        """Put one chunk of the result into a scratch file, to wait until the output is written."""
        if not self._sparse:
            grid = self._streamed[variable]
            values = grid.to_stored(position, values).view(grid.dtype)
        self._kept[variable][position] = self._keep(values)
        self._done.add((variable, position))

    def _read(self, variable: str, position: Position) -> np.ndarray:
        """Read the chunk of the result at this grid index back from the scratch file."""
        return np.array(self._kept[variable][position]())

    def _check_target(self) -> None:
        """Raise if the output's path is a URL, a folder, or a file that may not be overwritten."""
        if not isinstance(self._output, LocalOutputPath):
            raise SidrValueError(
                f"output {self.name!r} is a URL, and a {self._output.suffix} file can only be "
                "written to a local path; write a .zarr store there instead."
            )
        if self._path.is_dir():
            raise SidrFileExistsError(
                f"output {self.name!r} is a folder, not a file; remove it or choose another path."
            )
        if self._path.exists() and not self._overwrite:
            raise SidrFileExistsError(
                f"output {self.name!r} already exists; choose another path, or pass "
                "overwrite=True to replace it."
            )

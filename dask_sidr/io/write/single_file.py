"""An output that is one local file: a hidden draft is filled, and takes its name when whole."""

import shutil
import weakref
from abc import abstractmethod
from pathlib import Path

from dask_sidr.errors import SidrFileExistsError, SidrValueError
from dask_sidr.io.trees import Tree
from dask_sidr.io.write import drafts
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath, publish
from dask_sidr.io.write.sink import Grids, Sink

WAY_OUT = "check the path, its permissions and the free space, then run the query again"


class FileSink(Sink):
    """A file that the client's process writes. It cannot be resumed."""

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
        """Check that ``output`` may be written, and begin a hidden file beside it."""
        super().__init__(output, header, grids, options, sparse)
        self._overwrite = overwrite
        self._path = Path(output.url)
        self._committed = False
        with output.errors("write", WAY_OUT):
            self._check_target()
            with drafts.exclusive_access(output):
                folder, self._draft_lock = drafts.new_draft(output)
        self._draft = Path(folder.url, "draft")
        self._remove_draft = weakref.finalize(self, shutil.rmtree, folder.url, ignore_errors=True)
        try:
            self._begin()
        except BaseException:
            self.abort()
            raise

    def commit(self) -> None:
        """Finish the hidden file and rename it to the output. Raise if a block is missing."""
        if self._committed:
            return
        self._require_all()
        with self._output.errors("write", WAY_OUT):
            self._finish()
            self._check_target()
            publish(self._draft, self._path.resolve())
            self._committed = True
        self.abort()
        with drafts.exclusive_access(self._output):
            drafts.remove_abandoned_drafts(self._output)

    def abort(self) -> None:
        """Delete the hidden, unfinished file."""
        self._remove_draft()
        self._draft_lock.close()

    @abstractmethod
    def _begin(self) -> None:
        """Prepare to take blocks. Raise if the format cannot hold the result."""

    @abstractmethod
    def _finish(self) -> None:
        """Make the hidden file whole, and close it."""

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

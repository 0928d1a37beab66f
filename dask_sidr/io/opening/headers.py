"""Read the headers of many files: concurrently, with a cluster's help, and with a progress bar.

This process reads the files from the first on, while the workers read batches from the last
backwards. It takes any header that has arrived, and never waits for one. So workers that are busy,
leave or cannot see the files cost nothing but speed, and every error is raised here, for the first
file that has one.
"""

import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import cloudpickle
from distributed import Client, Future

from dask_sidr.io.files import File
from dask_sidr.io.formats.hdf5 import Hdf5Layout
from dask_sidr.io.formats.hdf5_series import Series
from dask_sidr.io.formats.scanning import read_header
from dask_sidr.io.opening.comparison import are_fetched
from dask_sidr.io.read.header import Header, OpenRequest
from dask_sidr.io.read.layout import Strided
from dask_sidr.io.remote.requests import concurrently

_BATCH_FILES = 100
# Fewer files are read here before a worker has imported the libraries.
_FEWEST_FOR_CLUSTER = 400
_QUIET_SECONDS = 1.0


def read_headers(files: Sequence[File], request: OpenRequest) -> list[Header]:
    """Read each file's variables, attributes and coordinates, and return those headers in order.

    Remote files are read concurrently, and a Dask cluster helps if the files are many.
    """
    if len(files) == 1:
        return [read_header(files[0], request, grids=bool(request.concat_dim))]
    series, fetched = Series(), are_fetched(files)
    first = read_header(files[0], request, True, series)
    with (
        _from_cluster(first, files, request, fetched or not first.file.remote) as arrived,
        _progress(len(files)) as advance,
    ):

        def read(n: int) -> Header:
            """Return the header of file number ``n``, and count it on the progress bar.

            It is read here, unless a Dask worker has already sent it.
            """
            header = arrived.pop(n, None)
            # On another host, a path may name another file.
            if header is None or not (header.file.remote or _is_current(header.file)):
                header = read_header(files[n], request, True, series)
            _reuse_grids(first, header)
            advance()
            return header

        return [first, *(concurrently if fetched else map)(read, range(1, len(files)))]


def _is_current(file: File) -> bool:
    """Return whether this process sees the file in the version recorded in ``file.stamp``."""
    with suppress(OSError):
        return file.stamped().stamp == file.stamp
    return False


def _reuse_grids(first: Header, header: Header) -> None:
    """Make ``header`` share the arrays of the ``first`` file's 2-d coordinates, where equal.

    One copy of a grid then stays in memory, and not one for each file.
    """
    for name, entry in header.entries.items():
        kept, own = first.entries.get(name, entry).values, entry.values
        if kept is None or own is None or kept.ndim < 2:
            continue
        if (kept.shape, kept.dtype, kept.tobytes()) == (own.shape, own.dtype, own.tobytes()):
            entry.values = kept


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call for each file opened, which advances a progress bar.

    Only terminals and notebooks show the bar. It appears after a moment, starts with the first file
    done, and is removed at the end.
    """
    shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm

    style = {"desc": "Opening", "unit": " files", "leave": False, "delay": _QUIET_SECONDS}
    with tqdm(total=total, initial=1, **style) as bar:

        def advance() -> None:
            """Advance the progress bar by one file. Any thread may call this."""
            with bar.get_lock():
                bar.update()

        yield advance


def _client() -> Client | None:
    """Return the current Dask client if it has workers in other processes, or else None.

    A client that is asynchronous or not running gives None too. With no client, Dask raises.
    """
    client = Client.current()
    if client.asynchronous or client.status != "running":
        return None
    return client if any(not name.startswith("inproc:") for name in client.nthreads()) else None


@contextmanager
def _from_cluster(
    first: Header, files: Sequence[File], request: OpenRequest, shared: bool
) -> Iterator[dict[int, Header]]:
    """Ask Dask workers to read files' headers, and yield a dict that fills as those arrive.

    Its keys are indexes into ``files``. It stays empty unless the files are many, and other hosts
    may be able to read them, as ``shared`` and the ``first`` file's header tell.
    """
    arrived: dict[int, Header] = {}
    futures: list[Future] = []

    def receive(start: int, future: Future) -> None:
        """Store the headers that a worker has read, of the files from number ``start`` on.

        A task that failed is ignored.
        """
        with suppress(Exception):
            arrived.update(enumerate(future.result(), start))
        future.release()

    wanted = shared and len(files) >= _FEWEST_FOR_CLUSTER and _is_portable(first)
    with suppress(Exception):  # There is no client, or options cannot be sent.
        if wanted and (client := _client()):
            cloudpickle.dumps((first.file, request))  # Dask would log a failure.
            name = f"sidr-open-{uuid.uuid4().hex}"
            for start in reversed(range(_BATCH_FILES, len(files), _BATCH_FILES)):
                task = partial(
                    _read_batch, first.file, files[start : start + _BATCH_FILES], request
                )
                futures.append(client.submit(task, key=(name, start), priority=start / len(files)))
                futures[-1].add_done_callback(partial(receive, start))
    try:
        yield arrived
    finally:
        for future in futures:
            future.release()


def _is_portable(header: Header) -> bool:
    """Return whether a header depends on its one file alone, and so is the same on every host."""
    layouts = (entry.layout for entry in header.entries.values())
    alone = all(isinstance(each, Hdf5Layout | Strided) and not each.files[1:] for each in layouts)
    return alone and header.file.has_version


def _read_batch(first: File, files: Sequence[File], request: OpenRequest) -> list[Header]:
    """Read the headers of some files on a Dask worker, or return [] to leave all to the client.

    The worker must see the ``first`` file of the dataset in the version that the client does.
    Nothing is raised, because the worker would log it, and the client can tell whether the fault is
    the file's.
    """
    with suppress(Exception):
        if _is_current(first):
            read = partial(read_header, request=request, grids=True, series=Series())
            headers = [read(files[0])]
            for header in (concurrently if are_fetched(files) else map)(read, files[1:]):
                _reuse_grids(headers[0], header)
                headers.append(header)
            return headers if all(map(_is_portable, headers)) else []
    return []

"""Finds the other files in which an HDF5 dataset keeps its values.

External links, virtual datasets and external storage all name other files. Where HDF5 cannot read
one, it gives fill values and reports nothing, so each is checked here first. The caller holds the
HDF5 lock.
"""

import itertools
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack

import h5py

from dask_sidr.errors import SidrOSError
from dask_sidr.io.files import File

# HDF5 follows no longer chain of links, and crashes on a virtual dataset that is its own source.
_LONGEST_CHAIN = 16


def check_link(file: File, root: h5py.File, path: str, depth: int = 0) -> None:
    """Raise if ``path`` in an HDF5 file leads, by links, to another file that cannot be read.

    No other file can be read from a remote one. ``depth`` counts the links followed so far.
    """
    names = [name for name in path.split("/") if name]
    for step in itertools.accumulate(names, posixpath.join) if depth < _LONGEST_CHAIN else ():
        link = root.get(step, getlink=True)
        if isinstance(link, h5py.SoftLink):
            check_link(file, root, posixpath.join(posixpath.dirname(step), link.path), depth + 1)
        elif isinstance(link, h5py.ExternalLink) and (file.remote or root.get(step) is None):
            raise _refusal(file, path, link.filename, "is missing or lacks that dataset")


def sources_of(file: File, root: h5py.File, dataset: h5py.Dataset) -> tuple[File, ...]:
    """Return the other files that hold an HDF5 dataset's values, with their present versions.

    External links, virtual datasets and external storage name such files. Raise if one cannot be
    read.
    """
    # The sources stay open together, as in a read, so that a limit on open files is an error.
    with ExitStack() as stack:
        paths = set(_paths_behind(file, dataset.name, dataset, stack))
        if dataset.id.fileno != root.id.fileno:
            paths.add(dataset.file.filename)
    return tuple(File(path).stamped() for path in sorted(map(os.path.abspath, paths)))


def _paths_behind(
    file: File, variable: str, dataset: h5py.Dataset, stack: ExitStack, depth: int = 0
) -> Iterator[str]:
    """Yield the paths of the files that a virtual or externally stored HDF5 dataset draws on.

    The search is recursive, and raises if a file cannot be read. Errors name the ``variable`` of
    ``file`` from which it began. The HDF5 files stay open until ``stack`` is closed.
    """
    yield from _raw_files(file, variable, dataset)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        name, root = source.file_name.replace("%%", "%"), dataset.file
        if name != ".":
            if file.remote or not (path := _resolve(dataset, name)):
                raise _refusal(file, variable, name, "is missing")
            yield path
            root = stack.enter_context(h5py.File(path, "r"))
        check_link(file, root, source.dset_name)
        inner = root.get(source.dset_name.replace("%%", "%"))
        if depth == _LONGEST_CHAIN or not _holds(inner, source.src_space, source.vspace):
            raise _refusal(file, variable, name, f"lacks all or part of {source.dset_name!r}")
        if inner.id.fileno != root.id.fileno:
            yield inner.file.filename
        yield from _paths_behind(file, variable, inner, stack, depth + 1)


def _raw_files(file: File, variable: str, dataset: h5py.Dataset) -> Iterator[str]:
    """Yield the paths of the raw files in which an HDF5 dataset has its external storage.

    Raise if one is missing or too short, naming the ``variable`` of ``file``.
    """
    bytes_left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        path, used = os.path.join(prefix, name), min(size, bytes_left)
        if not used:
            continue
        if file.remote or not os.path.isfile(path):
            raise _refusal(file, variable, name, "is missing")
        if os.path.getsize(path) < offset + used:
            raise _refusal(file, variable, name, "is cut short")
        bytes_left -= used
        yield path


def _resolve(dataset: h5py.Dataset, name: str) -> str | None:
    """Return the local file that HDF5 takes for a virtual dataset's source ``name``, or None.

    It looks in the folders in which HDF5 looks, in the same order.
    """
    parent = dataset.file.filename
    folders = (
        *filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)),
        *filter(None, [os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())]),
        *(os.path.dirname(parent), "", os.path.dirname(os.path.realpath(parent))),
    )
    first, tail = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    paths = *first, *(os.path.join(folder, tail) for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def _holds(source: object, selection: h5py.h5s.SpaceID, target: h5py.h5s.SpaceID) -> bool:
    """Return whether ``source`` is an HDF5 dataset with all the cells that a virtual one takes.

    ``selection`` gives those cells in the source, and ``target`` their place in the virtual
    dataset.
    """
    if not isinstance(source, h5py.Dataset):
        return False
    if _is_unlimited(target):  # The virtual dataset is as long as its sources are.
        return True
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size == target.get_select_npoints()
    _, last = selection.get_select_bounds() or ((), ())
    return all(index < length for index, length in zip(last, source.shape, strict=False))


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    """Return whether an HDF5 selection repeats without end along some axis."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*counts, *blocks)


def _refusal(file: File, name: str, source: str, fault: str) -> SidrOSError:
    """Return an error saying that variable ``name`` has its values in a file that cannot be read.

    ``source`` is that file, and ``fault`` says what is wrong with it, such as "is missing".
    """
    advice = f"which {fault}; restore that file"
    if file.remote:
        advice = "which HDF5 cannot reach from a URL; download both files into one folder"
    return SidrOSError(
        f"cannot read {name!r} of {file!r}: its values are in {File(source)!r}, {advice}"
    )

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
    """Refuse a path that leads, through links, to another file that cannot be read."""
    names = [name for name in path.split("/") if name]
    for step in itertools.accumulate(names, posixpath.join) if depth < _LONGEST_CHAIN else ():
        link = root.get(step, getlink=True)
        if isinstance(link, h5py.SoftLink):
            check_link(file, root, posixpath.join(posixpath.dirname(step), link.path), depth + 1)
        elif isinstance(link, h5py.ExternalLink) and (file.remote or root.get(step) is None):
            raise _refusal(file, path, link.filename, "is missing or lacks that dataset")


def sources_of(file: File, root: h5py.File, dataset: h5py.Dataset) -> tuple[File, ...]:
    """Return the other files that hold a dataset's values, with their present versions."""
    # The sources stay open together, as in a read, so that a limit on open files is an error.
    with ExitStack() as stack:
        search = _Search(file, dataset.name, stack)
        paths = set(search.paths_behind(dataset, 0))
        if dataset.id.fileno != root.id.fileno:
            paths.add(dataset.file.filename)
    return tuple(File(path).stamped() for path in sorted(map(os.path.abspath, paths)))


class _Search:
    """Follows the dataset ``name`` of ``file`` to its sources, and to theirs."""

    def __init__(self, file: File, name: str, stack: ExitStack) -> None:
        self._file, self._name, self._stack = file, name, stack

    def paths_behind(self, dataset: h5py.Dataset, depth: int) -> Iterator[str]:
        yield from self._raw_files(dataset)
        for source in dataset.virtual_sources() if dataset.is_virtual else ():
            name, root = source.file_name.replace("%%", "%"), dataset.file
            if name != ".":
                yield (path := self._resolve(dataset, name))
                root = self._stack.enter_context(h5py.File(path, "r"))
            check_link(self._file, root, source.dset_name)
            inner = root.get(source.dset_name.replace("%%", "%"))
            if depth == _LONGEST_CHAIN or not _holds(inner, source.src_space, source.vspace):
                raise self._refusal(name, f"lacks all or part of {source.dset_name!r}")
            if inner.id.fileno != root.id.fileno:
                yield inner.file.filename
            yield from self.paths_behind(inner, depth + 1)

    def _raw_files(self, dataset: h5py.Dataset) -> Iterator[str]:
        bytes_left = dataset.nbytes
        for name, offset, size in dataset.external or ():
            prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
            path, used = os.path.join(prefix, name), min(size, bytes_left)
            if not used:
                continue
            if self._file.remote or not os.path.isfile(path):
                raise self._refusal(name, "is missing")
            if os.path.getsize(path) < offset + used:
                raise self._refusal(name, "is cut short")
            bytes_left -= used
            yield path

    def _resolve(self, dataset: h5py.Dataset, name: str) -> str:
        """Return the file that HDF5 takes for a source, by looking where it looks, in its order."""
        if not self._file.remote:
            parent = dataset.file.filename
            folders = (
                *filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)),
                *filter(None, [os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())]),
                *(os.path.dirname(parent), "", os.path.dirname(os.path.realpath(parent))),
            )
            first, tail = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
            for path in *first, *(os.path.join(folder, tail) for folder in folders):
                if os.path.isfile(path):
                    return path
        raise self._refusal(name, "is missing")

    def _refusal(self, source: str, fault: str) -> SidrOSError:
        return _refusal(self._file, self._name, source, fault)


def _holds(source: object, selection: h5py.h5s.SpaceID, target: h5py.h5s.SpaceID) -> bool:
    """Return whether a source has all the cells that a virtual dataset takes from it."""
    if not isinstance(source, h5py.Dataset):
        return False
    if _is_unlimited(target):  # The virtual dataset is as long as its sources are.
        return True
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size == target.get_select_npoints()
    _, last = selection.get_select_bounds() or ((), ())
    return all(index < length for index, length in zip(last, source.shape, strict=False))


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*counts, *blocks)


def _refusal(file: File, name: str, source: str, fault: str) -> SidrOSError:
    advice = f"which {fault}; restore that file"
    if file.remote:
        advice = "which HDF5 cannot reach from a URL; download both files into one folder"
    return SidrOSError(
        f"cannot read {name!r} of {file!r}: its values are in {File(source)!r}, {advice}"
    )

"""Lists remote folders, and raises when a listing fails.

fsspec's own ``find`` and ``glob`` take a folder that cannot be listed for an empty one.
"""

import fnmatch
import itertools
import re
from contextlib import suppress
from functools import partial

from fsspec import AbstractFileSystem

from dask_sidr.io.remote.faults import retried
from dask_sidr.io.remote.requests import Info, concurrently, is_concurrent, is_http


def entries_under(system: AbstractFileSystem, root: str) -> dict[str, Info]:
    """Return fsspec's details of everything at or beneath ``root``, by full path.

    A missing path gives nothing, and a failed listing raises. Folders are included if the file
    system has real ones. No character is a wildcard.
    """
    system.invalidate_cache()
    if is_concurrent(system):  # An object store lists all the keys under a prefix at once.
        return retried(system.find, root, detail=True)
    try:
        found = {root: retried(system.info, root)}
    except FileNotFoundError:
        return {}
    folders = [root] if found[root]["type"] == "directory" else []
    while folders:
        with suppress(FileNotFoundError):  # The folder has been removed since its parent's listing.
            inside = children_of(system, folders.pop())
            found |= inside
            folders += [path for path, info in inside.items() if info["type"] == "directory"]
    return found


def files_under(system: AbstractFileSystem, root: str) -> dict[str, Info]:
    """Return fsspec's details of each file, but no folder, at or beneath ``root``, by full path."""
    found = entries_under(system, root)
    return {path: info for path, info in found.items() if info["type"] != "directory"}


def matching(system: AbstractFileSystem, pattern: str, brackets: bool) -> list[str]:
    """Return the paths that a glob matches. With ``brackets``, ``[ab]`` is a set of characters."""
    wildcard = re.compile(r"[*?[]" if brackets else r"[*?]")
    names = pattern.rstrip("/").split("/")
    fixed = list(itertools.takewhile(lambda name: not wildcard.search(name), names))
    wanted = [name if brackets else name.replace("[", "[[]") for name in names[len(fixed) :]]
    if not wanted:
        return []
    list_one, matches = partial(children_of, system), set[str]()
    try:
        seen = inside = list_one("/".join(fixed))
    except FileNotFoundError:
        return []
    while inside:
        below = {path: path.split("/")[len(fixed) :] for path in inside}
        matches.update(path for path in inside if _fits(below[path], wanted, whole=True))
        folders = [
            path
            for path, info in inside.items()
            if info["type"] == "directory" and _fits(below[path], wanted, whole=False)
        ]
        listings = (concurrently if is_concurrent(system) else map)(list_one, folders)
        inside = {p: info for each in listings for p, info in each.items() if p not in seen}
        seen |= inside
    return sorted(matches)


def _fits(names: list[str], pattern: list[str], whole: bool) -> bool:
    """Return whether a path matches a glob, where both are given as lists of their components.

    If not ``whole``, return instead whether a path beneath that one may match.
    """
    if not pattern or not names:
        return names == pattern if whole else bool(pattern)
    if pattern[0] == "**":
        return _fits(names, pattern[1:], whole) or _fits(names[1:], pattern, whole)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _fits(names[1:], pattern[1:], whole)


def children_of(system: AbstractFileSystem, folder: str) -> dict[str, Info]:
    """List one folder, and return the details of what it holds, by full path."""
    is_page = is_http(system)
    listed = retried(system.ls, f"{folder}/" if is_page else folder, detail=True)
    found = {info["name"].rstrip("/"): info for info in listed}
    # A web page also has links that sort it, and links to its own folder and to those above it.
    other_link = re.compile(r"[?#]|/\.\.?(/|$)")
    if is_page:
        found = {path.replace("/./", "/"): info for path, info in found.items()}
        found = {p: info for p, info in found.items() if not other_link.search(p, len(folder))}
    return {path: info for path, info in found.items() if path != folder.rstrip("/")}

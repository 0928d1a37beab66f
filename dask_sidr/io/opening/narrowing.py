"""Cut the headers of a series down to some variables, and what is needed to join those rightly."""

from collections.abc import Collection
from dataclasses import replace

from dask_sidr.io.opening.agreement import bounds_of, grid_mappings, labels_of, locating
from dask_sidr.io.opening.series import split_by_variable
from dask_sidr.io.read.header import Header, OpenRequest


def narrowed(headers: list[Header], needed: Collection[str], request: OpenRequest) -> list[Header]:
    """Return files' headers cut down to the ``needed`` variables and their coordinates.

    The result is empty if no file has any of them. Files that hold a separate set of variables are
    left out. A file that is to be concatenated with the kept ones stays even if it lacks a needed
    variable, so that the gap is refused.
    """
    named = {*needed, request.concat_dim or ""}
    kept = []
    for series in split_by_variable(headers):
        if any(header.quantities.intersection(needed) for header in series):
            common = set.intersection(*(set(header.entries) for header in series))
            kept += [_with_only(header, named, common, len(series) > 1) for header in series]
    return kept


def _with_only(header: Header, needed: set[str], common: set[str], joined: bool) -> Header:
    """Return a file's header with only the ``needed`` variables and their coordinates and bounds.

    Variables that label rows are kept too, since all these show whether the files share a grid.
    ``common`` names the variables that all the files to be concatenated have, and ``joined`` says
    that there are several files.
    """
    entries = header.entries
    names = needed & entries.keys()
    dims = {dim for name in names for dim in entries[name].dims}
    own = replace(header, entries={name: entries[name] for name in names})
    listed = [header.attrs, *(entry.attrs for entry in own.entries.values())]
    names |= {n for attrs in listed for n in str(attrs.get("coordinates", "")).split()} & common
    names |= dims.intersection(header.indexes)
    if joined and not any(entries[name].dated for name in names):
        names |= {dim for dim in header.indexes if entries[dim].dated}
    unlabelled = dims - {*header.indexes, *header.unlimited}
    rows = {n for n in entries if header.is_column(n) and entries[n].dims[0] in unlabelled}
    for name in (header.coordinates | labels_of(header) | locating(header) | rows) & common:
        if not entries[name].dated and (entries[name].scalar or entries[name].dims[0] in dims):
            names.add(name)
    names |= {name for name, owner in bounds_of(header).items() if owner in names}
    names |= grid_mappings(own)
    return replace(header, entries={name: e for name, e in entries.items() if name in names})

"""Questions about an output that a job wrote."""

import os
from collections.abc import Mapping

from dask_sidr.io.write import is_whole


def is_complete(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, object] | None = None
) -> bool:
    """Say whether an output of :func:`submit` is whole.

    Parameters
    ----------
    path
        A ``.zarr`` store, a ``.nc`` file or a table, as given to ``to=``.
    storage_options
        Passed to fsspec when ``path`` is a URL.

    Returns
    -------
    bool
        True for a Zarr store whose job finished and whose blocks are all there, for a NetCDF4
        file that opens, and for a table that ends as its format requires. False for anything else,
        a missing path included.

    Examples
    --------
    >>> import dask_sidr as sidr
    >>> sidr.is_complete("never-written.zarr")
    False
    """
    return is_whole(path, storage_options)

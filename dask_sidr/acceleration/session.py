"""``accelerate``: installs the hooks, sends each call to the engine or its library, and reports.

A call is *taken* if it runs on the engine, and *declined* if it is left to its own library.
"""

import functools
import importlib
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import NamedTuple, Self

from dask_sidr.acceleration.callers import outer_frames, package_of, users_frame
from dask_sidr.acceleration.calls import NOT_LAZY, Call, Decline, depends_on_query, is_lazy
from dask_sidr.compat import hooks
from dask_sidr.compat.imports import AfterImport
from dask_sidr.errors import SidrError, SidrTypeError

# The module that runs each kind of call, unless that is `reductions`. These modules import the
# engine, so each is imported only when a call is large enough to be tried.
_MODULES = {"arithmetic": "arithmetic", "blocks": "blocks", "dot": "products", "xclim": "indices"}
# A loop of small calls must not fill the memory.
_MOST_LISTED = 10_000


class Declined(NamedTuple):
    """An intercepted call that was left to xarray or xclim, with the reason."""

    call: str
    reason: str


class Report:
    """What :func:`accelerate` has done. As a context manager, it turns that off at the end.

    Attributes
    ----------
    taken : list of str
        The calls that run on this engine, each with the line that made it.
    declined : list of (call, reason)
        Those that were left to their own library. Each list keeps its first 10,000.
        The printed report counts every call.
    """

    def __init__(self, force: bool) -> None:
        """Start an empty record of the xarray and xclim calls that ``accelerate`` intercepts.

        With ``force``, dask_sidr runs calls however small they are.
        """
        self.taken: list[str] = []
        self.declined: list[Declined] = []
        self._force = force
        self._package = next(map(package_of, outer_frames()), "")
        self._taken, self._declined = Counter[str](), Counter[str]()

    def _add(self, call: str, reason: str | None) -> None:
        """Count and list an intercepted call, whose name and place are the text ``call``.

        ``reason`` says why it was left to its library, and is None if dask_sidr runs it.
        """
        if reason is None:
            self._taken[call] += 1
            if len(self.taken) < _MOST_LISTED:
                self.taken.append(call)
        else:
            self._declined[f"{call}: {reason}"] += 1
            if len(self.declined) < _MOST_LISTED:
                self.declined.append(Declined(call, reason))

    def __enter__(self) -> Self:
        """Return this report. ``accelerate`` has already turned acceleration on."""
        return self

    def __exit__(self, *error: object) -> None:
        """Stop recording calls, and restore xarray and xclim if no other report is active."""
        _own.set(tuple(each for each in _own.get() if each is not self))
        with _lock:
            if self in _active:
                _active.remove(self)
            if not _active:
                _undo.close()

    def __repr__(self) -> str:
        """Return how many calls were accelerated and how many were not, and a line for each."""
        lines = [
            f"dask-sidr took {self._taken.total()} calls and declined {self._declined.total()}."
        ]
        for verb, calls in ("took", self._taken), ("declined", self._declined):
            for call, count in calls.items():
                lines.append(f"  {verb} {call}" + (f" ({count} times)" if count > 1 else ""))
        return "\n".join(lines)


_lock = threading.RLock()
_undo = ExitStack()
_active: list[Report] = []
# The reports that this thread began. A thread that began none follows all the others.
_own: ContextVar[tuple[Report, ...]] = ContextVar("own", default=())
# xarray's methods call each other, and only the outermost call is the user's.
_inside: ContextVar[bool] = ContextVar("inside", default=False)


def accelerate(*, force: bool = False) -> Report:
    """Make xarray's and xclim's own reductions run on this engine, from now on.

    It covers plain reductions, those of ``resample``, ``groupby``, ``rolling``, ``coarsen`` and
    ``weighted``, grouped arithmetic and running sums, where their data is backed by
    Dask. Results are xarray's but for rounding and chunks, and a dimension that xarray returns
    in one chunk stays whole. Stored data that is rechunked for ``apply_ufunc`` or ``map_blocks``
    is moved as by :func:`rechunk`. Any other call is left to xarray.

    ``Dataset.to_dataframe`` and ``save_mfdataset`` also compute all their queries together, so
    that an input which several share is read once.

    Parameters
    ----------
    force : bool, default False
        Take even the calls that are too small to gain.

    Returns
    -------
    Report
        Its ``taken`` and ``declined`` list the calls. In a ``with``, all ends with the block.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.arange(6.0), dims="x").chunk(2)
    >>> with sidr.accelerate(force=True) as report:
    ...     means = cells.coarsen(x=3).mean()
    >>> means.values, len(report.taken)
    (array([1., 4.]), 1)
    """
    if not isinstance(force, bool):
        raise SidrTypeError(f"force must be True or False, not {force!r}")
    with _lock:
        if not _active:
            _install("xarray", hooks.hook_xarray)
            hooks.hook_outputs(depends_on_query, _undo)
            waiting = AfterImport("xclim", lambda: _install("xclim", hooks.hook_xclim))
            _undo.callback(waiting.cancel)
        _active.append(report := Report(force))
    _own.set((*_own.get(), report))
    return report


def _install(library: str, install_hooks: Callable[[hooks.Wrap, ExitStack], None]) -> None:
    """Patch the functions of xarray or xclim that ``accelerate`` intercepts.

    ``install_hooks`` does the patching. Warn if the library lacks one of those functions.
    """
    try:
        install_hooks(_hook, _undo)
    except AttributeError:
        _warn_of_change(library)


@functools.cache
def _warn_of_change(library: str) -> None:
    """Warn, once for each library, that this xarray or xclim cannot be fully accelerated.

    Its internals are not those that dask_sidr expects.
    """
    frame = users_frame("") or next(outer_frames())
    warnings.warn_explicit(
        f"this {library} differs from those that dask-sidr knows, so some calls are not "
        "accelerated; upgrade dask-sidr",
        UserWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
    )


def _hook(kind: str, name: str, original: Callable) -> Callable:
    """Return a wrapper of an xarray or xclim function that tries to run each call on dask_sidr.

    The wrapper falls back on ``original``. ``kind`` is the family of the function, such as
    "resample" or "rolling".
    """

    @functools.wraps(original)
    def hook(*args: object, **kwargs: object) -> object:
        """Run a call of xarray or xclim on dask_sidr if possible, and else by the original.

        Which of the two it was is added to the active reports of ``accelerate``.
        """
        reports = [each for each in _own.get() if each in _active] or list(_active)
        # Plain calls on loaded data are too many to report, and too quick to bear any check.
        if not reports or _inside.get() or (kind == "plain" and not is_lazy(*args[:1])):
            return original(*args, **kwargs)
        call = Call(kind, name, original, args, kwargs, reports[-1]._force)
        token = _inside.set(True)
        try:
            result, reason = _attempt(call)
            # Libraries call apply_ufunc and dot for their own ends, and few of those calls gain.
            if not (reason and kind in ("blocks", "dot")):
                _record(reports, call, reason)
            # A declined call of xclim or of a user's function may make calls that can be taken.
            _inside.set(kind not in ("xclim", "blocks"))
            return original(*args, **kwargs) if reason else result
        finally:
            _inside.reset(token)

    return hook


def _attempt(call: Call) -> tuple[object, str | None]:
    """Try an intercepted call on dask_sidr. Return its result and None, or None and why not.

    Any error becomes a reason to leave the call to its library, since nothing here may stop the
    user's script.
    """
    try:
        _ = call.variables
        module = importlib.import_module(f".{_MODULES.get(call.kind, 'reductions')}", __package__)
        return module.take(call), None
    except (Decline, SidrError) as error:
        return None, str(error)
    except AttributeError as error:
        _warn_of_change("xclim" if call.kind == "xclim" else "xarray")
        return None, f"its library has changed ({error})"
    except Exception as error:
        return None, f"dask-sidr failed on it ({type(error).__name__}: {error})"


def _record(reports: list[Report], call: Call, reason: str | None) -> None:
    """Add an intercepted call to the reports, with the file and line of the user's code.

    ``reason`` says why it was left to its library, and is None if dask_sidr runs it. Calls that
    libraries make for their own bookkeeping are left out.
    """
    frame = users_frame(reports[-1]._package)
    is_direct = frame is not None and frame is next(outer_frames())
    if reason and call.kind == "plain" and not is_direct:
        return
    # Libraries reduce loaded data for their own ends: xclim counts the steps of each period, and
    # tasks reduce their chunks.
    is_on_labels = reason == NOT_LAZY and call.kind != "xclim" and len(call.obj.dims) <= 1
    if (is_on_labels and not is_direct) or (reason == NOT_LAZY and frame is None):
        return
    text = f"{call} in a library's thread"
    if frame:
        text = f"{call} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    with _lock:
        for report in reports:
            report._add(text, reason)

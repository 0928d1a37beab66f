"""Shows mistakes and warnings as one line each, in the command line's own spelling."""

import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import NoReturn

import click

from dask_sidr.errors import SidrError, with_notes
from dask_sidr.io.remote.secrets import redacted

# The library's advice is in Python. Each pattern is replaced by what a shell user would type.
_SPELLINGS = {
    r"\b(overwrite|update|resume|detach)=True": r"--\1",
    r"\bzarr_format=": "--zarr-format ",
    r"\bzarr_format\b": "--zarr-format",
    r"\bboundary='(\w+)'": r"--boundary \1",
    r"\b(memory|keyblocks|group|timeout|overlap)=(?=[\s.,;]|$)": r"--\1",
    r"\b(memory|keyblocks|group|timeout|overlap)=(?=['\"\d])": r"--\1 ",
    r"\bconcat_dim=(?=[\s.,;]|$)": "--concat-dim",
    r"\bconcat_dim=": "--concat-dim ",
    r"\bdrop_variables=": "--drop-variables ",
    r"\bcall drop_vars\(('[^']*')\)": r"pass --drop-variables \1",
    r"\bwith drop_vars\(('[^']*')\)": r"with --drop-variables \1",
    r"give that its own options, as in storage_options=.*": "give it credentials from Python",
    r"\bdecode_times=False": "--no-decode-times",
    r"\bfilter_by_keys=, such as \{'(\w+)': '?([^'}]*)'?\}": r"--filter-by-keys, such as \1=\2",
    r"\bfilter_by_keys= ?(?=\w|\{)": "--filter-by-keys ",
    r"\bfilter_by_keys=": "--filter-by-keys",
    r"\bleap='(\w+)'": r"leap=\1",
    r"\bwrap=False": "wrap=false",
    r", or sidr\.Cycle\('(\w+)'\)": r", or \1",
    r"pass a frequency such as": "pass 'all' for the whole dimension, or a frequency such as",
    r"\.\.\. for the whole dimension, a DataArray of labels, .*": "or 'all'; see --help",
    r"query its result: sidr\.query\(result\)\.filter\(\.\.\.\)": "put --then before it",
    r"query the result (of the first|for any other)": "give the other after --then",
    r"np\.linspace\(low, high, 11\)": "histogram:0,10,20",
    r"pass weights\.clip\(min=0\)": "derive others with --expr, as in 'w=maximum(area, 0)'",
    r", or call expand_dims\(('[^']*')\) first": r", or pass --concat-dim \1",
    r"call set_coords\('([^']*)'\) first": r"to group by its values, pass --by \1=FILE:\1",
    r"call sortby on that dimension first": "sort the input along that dimension",
    r"submit its query to it again to finish it, or .*": "run its command again to finish it.",
    r"Query the Dataset that holds the bounds, .*": "Use files that hold the bounds.",
    r"source must be .*, not a DataTree": "weights are made for one group; name it with --group",
    r"\bWeights\.open": "--weights",
    r"with Weights\.regrid": "with --at",
    r"pass the target's grid too": "name a file on that grid with --regrid",
    r"open it again with sidr\.open": "run the command again",
    r"open it with xarray and pass that to sidr\.query": "convert it to one of those",
}


def fail(message: object, exit_code: int = 1) -> NoReturn:
    """Print an error as one line on standard error, and exit with ``exit_code``."""
    click.echo(f"Error: {_one_line(message)}", err=True)
    raise click.exceptions.Exit(exit_code)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn a user's mistake, an I/O error or an interruption into one line and an exit code.

    Any other exception is a bug in this package, and keeps its traceback.
    """
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        fail(f"{error.format_message()} See --help.", error.exit_code)
    except (SidrError, OSError) as error:
        fail(with_notes(str(error), error))
    except CancelledError:
        fail("the job was cancelled.")
    except KeyboardInterrupt:
        fail("interrupted.", 130)


def show_warning(message: Warning | str, *details: object, **options: object) -> None:
    """Print a warning as one line on standard error. It replaces ``warnings.showwarning``."""
    click.echo(f"Warning: {_one_line(message)}", err=True)


def _one_line(message: object) -> str:
    """Return a message on one line, without the credentials of any URL on the command line.

    Advice for Python, such as ``overwrite=True``, is respelt for a shell, as ``--overwrite``.
    """
    text = re.sub(r"\s*\n\s*", " ", str(message))
    ctx = click.get_current_context(silent=True)
    for url in ctx.meta.get("urls", ()) if ctx else ():
        text = redacted(text, url, {})
    for python, shell in _SPELLINGS.items():
        text = re.sub(python, shell, text)
    return text

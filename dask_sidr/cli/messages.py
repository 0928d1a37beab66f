"""Shows mistakes and warnings as one line each, in the command line's own spelling."""

import re
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from dask_sidr.errors import SidrError

_SPELLINGS = {
    r"\b(overwrite|update|detach)=True": r"--\1",
    r"\bboundary='(\w+)'": r"--boundary \1",
    r"\b(memory|keyblocks|group|timeout|overlap)=(?=[\s.,;]|$)": r"--\1",
    r"\b(memory|keyblocks|group|timeout|overlap)=(?=['\"\d])": r"--\1 ",
    r"\bconcat_dim=(?=[\s.,;]|$)": "--concat-dim",
    r"\bconcat_dim=": "--concat-dim ",
}


class OneLineCommand(click.Command):
    """Converts errors below ``main``, since under ``dask sidr`` that method is Dask's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


def fail(message: object, exit_code: int = 1) -> NoReturn:
    click.echo(f"Error: {_one_line(message)}", err=True)
    raise click.exceptions.Exit(exit_code)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Any other exception is a fault of ours, and keeps its traceback."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        fail(f"{error.format_message()} See --help.", error.exit_code)
    except BrokenPipeError:
        raise
    except (SidrError, OSError) as error:
        fail(error)
    except CancelledError:
        fail("the job was cancelled.")
    except KeyboardInterrupt:
        fail("interrupted.", 130)


def _show_warning(message: Warning | str, *details: Any, **options: Any) -> None:
    click.echo(f"Warning: {_one_line(message)}", err=True)


def _one_line(message: object) -> str:
    text = re.sub(r"\s*\n\s*", " ", str(message))
    for python, shell in _SPELLINGS.items():
        text = re.sub(python, shell, text)
    return text

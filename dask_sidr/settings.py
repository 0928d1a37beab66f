"""Registers the defaults in ``sidr.yaml`` with Dask's configuration, and reads those settings."""

from importlib.resources import files
from typing import cast

import dask
import yaml
from dask.utils import parse_timedelta

_DEFAULTS = yaml.safe_load(files("dask_sidr").joinpath("sidr.yaml").read_text())
dask.config.update_defaults(_DEFAULTS)


def setting(name: str) -> object:
    """Return the current value of the Dask setting ``sidr.<name>``.

    The default also applies if Dask has lost it, which ``dask.config.set`` causes when it replaces
    the whole ``sidr`` section, or when this package is first imported inside its ``with`` block.
    """
    return dask.config.get(f"sidr.{name}", _DEFAULTS["sidr"][name])


def setting_seconds(name: str) -> float:
    """Return the Dask setting ``sidr.<name>``, a duration such as ``"30s"``, in seconds."""
    return parse_timedelta(cast(str, setting(name)))

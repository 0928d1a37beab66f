"""The command line shared by the suites.

An experiment is a function from a ``Session`` to Markdown, which is printed. If docs/speed.md has a
section for the experiment, the Markdown also replaces that section.
"""

import argparse
import gc
import itertools
import os
import platform
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import dask

from benchmarks.report import PAGE, publish

# Sampling the stacks of many workers in one process would cost more than their work.
DASK_SETTINGS = {"distributed.worker.profile.enabled": False}


@dataclass
class Session:
    """How large to run, where generated input is kept, and a folder for everything else."""

    quick: bool
    data: Path
    scratch: Path
    _numbers: itertools.count = field(default_factory=itertools.count)

    def size(self, full, quick):
        return quick if self.quick else full

    def path(self, suffix):
        """A path that nothing has used."""
        return self.scratch / f"{next(self._numbers)}{suffix}"

    def picture(self, figure, name, caption):
        """Save a figure beside the generated input, and return the Markdown that shows it."""
        folder = self.size(self.data, self.scratch) / "plots"
        folder.mkdir(parents=True, exist_ok=True)
        figure.savefig(folder / f"{name}.png", dpi=80)
        return f"![{caption}]({folder / name}.png)"


def main(suite, experiments, arguments=None):
    """Run experiments by name, and return the exit status. One failure does not stop the rest."""
    options = _parse(suite, experiments, arguments)
    failed = []
    with tempfile.TemporaryDirectory() as scratch, dask.config.set(DASK_SETTINGS):
        session = Session(options.quick, options.data, Path(scratch))
        for name in options.names or experiments:
            try:
                _run(suite, name, experiments[name], session)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        print(f"Failed, with their sections unchanged: {' '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _parse(suite, experiments, arguments):
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{suite}", description="Measure, and update docs/speed.md."
    )
    choices = ", ".join(experiments)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{choices}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; leaves the docs alone")
    data = Path(tempfile.gettempdir(), "dask-sidr-benchmarks")
    parser.add_argument("--data", type=Path, default=data, help=f"for generated input ({data})")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in experiments]:
        parser.error(f"{unknown[0]!r} is not one of {choices}")
    return options


def _run(suite, name, experiment, session):
    gc.collect()  # the previous experiment's clusters must not be collected on this one's time
    start = time.monotonic()
    text = experiment(session)
    print(f"## {name} ({time.monotonic() - start:.0f} s)\n\n{text}\n", flush=True)
    if not session.quick:
        publish(PAGE, f"{suite}:{name}", f"{text}\n\n{_provenance(suite, name)}")


def _provenance(suite, name):
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}"
    versions = ", ".join(f"{package} {version(package)}" for package in ("dask", "xarray"))
    return f"*`python -m benchmarks.{suite} {name}`; {machine}; {versions}.*"

"""Every kind of query through every interface, as a multiple of the floor.

The input is unlike those of the other experiments. Every result is compared with that on threads.
"""

import contextlib
import io
import itertools
import shutil
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.server import serving
from benchmarks.speed.decade import record
from benchmarks.speed.features import FEATURES, write_operands
from benchmarks.speed.sides import decode
from benchmarks.speed.stopwatch import timed
from benchmarks.speed.tables import WORKERS
from dask_sidr.cli import main

_DELAY_SECONDS = 0.05
_SMALL, _LARGE, _WARM_UP = 0.04, 4.2, 0.004
# Nobody makes a table of a larger result.
_TABLE_ROWS = 5_000_000
_COMPARED_CELLS = 200_000
_runs = itertools.count()


@dataclass(frozen=True)
class Doors:
    """The interfaces, for one input. Each returns a result in memory, or the path of an output."""

    path: Path
    client: Client
    served: Path
    port: int
    folder: Path

    def computed(self, feature):
        return feature.ours(sidr.open(self.path)).compute()

    def remote(self, feature):
        place = f"{next(_runs)}/{self.path.relative_to(self.served)}"
        return feature.ours(sidr.open(f"http://127.0.0.1:{self.port}/{place}")).compute()

    def submitted(self, feature):
        return sidr.submit(feature.ours(sidr.open(self.path)), self.client).result()

    def written(self, feature, suffix, **options):
        output = self._new_output(suffix)
        lazy = feature.ours(sidr.open(self.path))
        sidr.submit(lazy, self.client, to=output, **options).result().close()
        return output

    def accelerated(self, feature):
        with sidr.accelerate(force=True):
            return feature.unchanged(xr.open_dataset(self.path, chunks={})).compute()

    def commanded(self, feature):
        output = self._new_output(".zarr")
        query = [word.format(folder=self.folder) for word in feature.command.split()]
        where = ["-o", str(output), "--scheduler", self.client.scheduler.address]
        with contextlib.redirect_stdout(io.StringIO()):
            main(["run", str(self.path), *query, *where], standalone_mode=False)
        return output

    def _new_output(self, suffix):
        shutil.rmtree(self.folder / "outputs", ignore_errors=True)
        (self.folder / "outputs").mkdir()
        return self.folder / "outputs" / f"{next(_runs)}{suffix}"


DOORS = {
    "threads": Doors.computed,
    "cluster": Doors.computed,
    "`submit`": Doors.submitted,
    "Zarr 2": partial(Doors.written, suffix=".zarr"),
    "Zarr 3": partial(Doors.written, suffix=".zarr", zarr_format=3),
    "NetCDF": partial(Doors.written, suffix=".nc"),
    "Parquet": partial(Doors.written, suffix=".parquet"),
    "CSV": partial(Doors.written, suffix=".csv"),
    "`accelerate`": Doors.accelerated,
    "command": Doors.commanded,
    "remote": Doors.remote,
}


def _numbers(result):
    """The array of a result that is compared: its only one, or the sums of its events."""
    if isinstance(result, xr.Dataset):
        return next(result[name] for name in ("sum", "v") if name in result)
    return result


def _check(result, expected):
    """Compare evenly spaced cells of a result, or of an output, with those of ``expected``."""
    if not isinstance(result, Path):
        values = _numbers(result).transpose(*expected.dims).values
    elif result.suffix in (".csv", ".parquet"):
        read = {".csv": partial(pd.read_csv, engine="pyarrow"), ".parquet": pd.read_parquet}
        values = read[result.suffix](result)[expected.name].to_numpy()
    else:
        with xr.open_dataset(result) as stored:
            values = _numbers(stored).transpose(*expected.dims).values
    assert values.size == expected.size, f"{values.size} cells, and not {expected.size}"
    some = slice(None, None, expected.size // _COMPARED_CELLS | 1)
    np.testing.assert_allclose(values.flat[some], expected.values.flat[some], 2e-5, 1e-4)


def _makes_sense(door, feature, expected):
    if door in ("Parquet", "CSV"):
        return expected.size <= _TABLE_ROWS
    return {"`accelerate`": feature.unchanged, "command": feature.command}.get(door, True)


def _seconds(doors, name, chosen):
    """One feature's time through each chosen door that it can take. The first gives the values."""
    feature, expected, seconds = FEATURES[name], None, {}
    for door in chosen:
        if not _makes_sense(door, feature, expected):
            continue
        try:
            client = None if door == "threads" else doors.client
            run = timed(client, partial(DOORS[door], doors, feature))
            expected = _numbers(run.value) if expected is None else expected
            _check(run.value, expected)
        except Exception as error:
            error.add_note(f"It was {name}, through {door}, on {doors.path}.")
            raise
        seconds[door] = run.seconds
    print(name, *(f"{door} {each:.2f} s," for door, each in seconds.items()), file=sys.stderr)
    return seconds


def _grid(doors, names, floor_runs):
    """Print the table of one input. Return its title, and each door's median and worst ratio."""
    variable = sidr.open(doors.path).v
    runs = (timed(doors.client, lambda: decode(sidr.open(doors.path).v)) for _ in range(floor_runs))
    floor = min(run.seconds for run in runs)
    ratios = pd.DataFrame({name: _seconds(doors, name, DOORS) for name in names}, [*DOORS]) / floor
    title = f"{variable.nbytes / 1e6:,.0f} MB (floor {floor:.2f} s)"
    print(title, ratios.T.to_string(na_rep="", float_format="{:.1f}".format), sep="\n", flush=True)
    return title, [_summary(row.dropna()) for _, row in ratios.iterrows()]


def _summary(ratios):
    if len(ratios) < 2:
        return "".join(f"{ratio:.1f}" for ratio in ratios)
    return f"{ratios.median():.1f}, {ratios.max():.1f}"


def doors(session):
    names = session.size(FEATURES, ["mean", "events"])
    folder = session.path("")
    folder.mkdir()
    write_operands(folder)
    untuned = partial(path_of, "untuned", session.data)
    paths = untuned(_WARM_UP), untuned(_SMALL), untuned(session.size(_LARGE, _WARM_UP))
    with (
        serving(session.data, _DELAY_SECONDS) as server,
        local_client(WORKERS, processes=True) as client,
        warnings.catch_warnings(action="ignore"),
    ):
        warm_up, *inputs = (
            Doors(path, client, session.data, server.port.value, folder)
            for path in (*paths, record(session))
        )
        for name in names:
            _seconds(warm_up, name, DOORS if name == "mean" else ["threads", "cluster"])
        titles, columns = zip(*map(_grid, inputs, (names, names, ["mean"]), (3, 2, 1)), strict=True)
    return table(["Interface", *titles], zip(DOORS, *columns, strict=True))

"""The simulated job: reads that sleep and log themselves, so that two cores can stand for many.

The query is the mean of tiles that straddle the chunks: 100 keyblocks for every 280 chunks.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from distributed import get_worker

import dask_sidr as sidr

STEPS, TILE, WIDTH = 5, 14, 3


class Read(NamedTuple):
    """The start of one read. ``time`` is by the wall clock, which all processes share."""

    chunk: int
    time: float
    worker: str


@dataclass(frozen=True)
class SleepingJob:
    """The reads that are ``stalled`` places in order of starting take ``stall_seconds`` more."""

    log: Path
    chunks: int
    seconds: float
    stalled: tuple[int, ...] = ()
    stall_seconds: float = 0.0
    width = WIDTH

    def __post_init__(self):
        self.log.touch()

    def __str__(self):
        return f"{self.chunks} chunks read in {self.seconds:g} s each, {self.keyblocks} keyblocks"

    @property
    def keyblocks(self):
        return self.chunks * STEPS // TILE

    def values(self, chunk):
        return np.random.default_rng(chunk).normal(size=(STEPS, self.width))

    def input(self):
        chunks = (STEPS,) * self.chunks, (self.width,)
        # Dask's own name for it would depend on which array packages a process has imported.
        name = f"read-{tokenize(repr(self))}"
        data = da.map_blocks(_read, self, name=name, chunks=chunks, meta=np.empty((0, 0)))
        return xr.DataArray(data, {"t": np.arange(len(data))}, ("t", "y"), name="v")

    def ours(self):
        return sidr.query(self.input(), t=TILE, keyblocks=self.keyblocks).mean()

    def stock(self):
        """The same blocks from xarray alone."""
        return self.input().chunk(t=TILE).coarsen(t=TILE).mean()

    def region(self, block):
        return {"t": slice(block * TILE, (block + 1) * TILE - 1)}

    def check(self, result):
        values = np.vstack([self.values(chunk) for chunk in range(self.chunks)])
        expected = values.reshape(-1, TILE, self.width).mean(axis=1)
        np.testing.assert_allclose(np.asarray(result), expected, rtol=0, atol=1e-12)

    def reads(self):
        lines = (line.split() for line in self.log.read_text().split("\n")[:-1])
        return [Read(int(chunk), float(start), worker) for chunk, start, worker in lines]

    def started(self):
        """How many reads have begun. It is cheap enough to poll."""
        return self.log.read_bytes().count(b"\n")

    def share_read(self):
        """The share of the chunks that have been started at least once."""
        lines = self.log.read_bytes().split(b"\n")[:-1]
        return len({line.partition(b" ")[0] for line in lines}) / self.chunks

    def repeated(self):
        reads = self.reads()
        return len(reads) - len({read.chunk for read in reads})


class SleepingMedian(SleepingJob):
    """The median over the whole record: an all-to-all, since every keyblock needs every chunk."""

    width, keyblocks = 200, 20

    def ours(self):
        return sidr.query(self.input(), t=self.chunks * STEPS, keyblocks=self.keyblocks).median()

    def stock(self):
        return self.input().chunk(t=-1, y=self.width // self.keyblocks).median("t")

    def check(self, result):
        values = np.vstack([self.values(chunk) for chunk in range(self.chunks)])
        np.testing.assert_array_equal(np.squeeze(np.asarray(result)), np.median(values, axis=0))


def _read(job, block_id=None):
    with job.log.open("a") as file:
        file.write(f"{block_id[0]} {time.time()} {get_worker().name}\n")
    time.sleep(job.seconds + job.stall_seconds * _claims_a_stall(job))
    return job.values(block_id[0])


def _claims_a_stall(job):
    """Each stall goes to exactly one read, the first to ask once its place has come."""
    for place in job.stalled:
        if job.started() >= place:
            try:
                os.mkdir(job.log.with_suffix(f".stall{place}"))
            except FileExistsError:
                continue
            return True
    return False

"""A job of a million blocks, a cluster of hundreds of workers, and workers that are far apart."""

import asyncio
import gc
import socket
import time
from contextlib import AsyncExitStack, closing, contextmanager, suppress

import dask
import numpy as np
import xarray as xr
import zarr
from distributed import SchedulerPlugin, Worker

import dask_sidr as sidr
from benchmarks.clusters import local_client, replace, retire, size, wait_for
from benchmarks.report import table
from benchmarks.trials.overhead import remote_client
from benchmarks.trials.runs import ENGINES, OURS, running, warm_up
from benchmarks.trials.sleeping import SleepingJob, SleepingMedian
from benchmarks.trials.steering import HEADER

REPLACED, DELAY_SECONDS = 5, 0.02
# Hundreds of workers that each watch the one process would leave it no time for anything else.
QUIET = {
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.tick.interval": "1s",
}


class Peak(SchedulerPlugin):
    """Keeps the most tasks that the scheduler has had, and its longest time to take in a graph."""

    name, tasks, seconds = "peak", 0, 0.0

    def start(self, scheduler):
        take_in = scheduler._create_taskstate_from_graph

        def timed(**graph):
            start = time.thread_time()
            metrics = take_in(**graph)
            self.seconds = max(self.seconds, time.thread_time() - start)
            self.tasks = max(self.tasks, len(scheduler.tasks))
            return metrics

        scheduler._create_taskstate_from_graph = timed


def _peak(dask_scheduler):
    peak = dask_scheduler.plugins["peak"]
    return peak.tasks, peak.seconds


def _levels(path, days, shape):
    """Hourly maps on 37 levels, of which only the last map has been written."""
    hours = xr.date_range("1940", periods=24 * days, freq="h")
    xr.Dataset(coords={"time": hours, "level": range(37)}).to_zarr(
        path, zarr_format=2, consolidated=False
    )
    array = zarr.open_group(path).create_array(
        "t", shape=(len(hours), 37, *shape), chunks=(1, 1, *shape), dtype="f4", fill_value=np.nan
    )
    array.attrs["_ARRAY_DIMENSIONS"] = ["time", "level", "lat", "lon"]
    array[-1, -1] = last = np.random.default_rng(0).random(shape, "f4")
    return sidr.open(path).t, last


def million(session):
    days, shape = session.size((31_047, (721, 1440)), (600, (721, 1440)))
    hourly, last = _levels(session.path(".zarr"), days, shape)
    daily = sidr.query(hourly, time="D", keyblocks=days * 37).max()
    first, rows = {"time": daily.time.values[-1], "level": 36}, []
    with remote_client() as client:
        client.register_plugin(Peak())
        sidr.submit(sidr.query(hourly[:48, :1], time="D").max(), client).result()  # to compile
        for title, lazy, less, to in (
            ("Daily maximum", daily, 0, None),
            ("The same - 273", daily - 273, 273, None),
            ("The same into Zarr", daily, 0, session.path(".zarr")),
        ):
            start = time.monotonic()
            job = sidr.submit(lazy, client, to=to, first=first)
            block = next(b for b in job.as_completed() if b.index["time"].start == days - 1)
            seconds = time.monotonic() - start
            np.testing.assert_array_equal(block.data.squeeze(), last - less)
            job.pause()
            time.sleep(session.size(5, 0))  # Waves go on until the scheduler has enough.
            tasks, pause = client.run_on_scheduler(_peak)
            job.cancel()
            rows.append([title, f"{seconds:.1f} s", f"{tasks:,}", f"{pause:.2f} s"])
    header = ["Result", "`submit` to the last block", "Most tasks held", "Longest intake, CPU"]
    return f"{daily.data.npartitions:,} blocks, with the last one first.\n\n{table(header, rows)}"


class Presence(SchedulerPlugin):
    """Keeps the time at which each worker joined and left."""

    def __init__(self, scheduler):
        self.joined, self.left = dict.fromkeys(scheduler.workers, 0.0), {}

    def add_worker(self, scheduler, worker):
        self.joined[worker] = time.time()

    def remove_worker(self, scheduler, worker, **_):
        self.left[worker] = time.time()

    def seconds(self, start, stop):
        """The workers' time in the cluster between two moments."""
        spans = ((at, self.left.get(name, stop)) for name, at in self.joined.items())
        return sum(max(0, min(left, stop) - max(joined, start)) for joined, left in spans)


@contextmanager
def _wide_client(workers):
    """A cluster of many workers in this process, without Python's collection of cycles.

    A real worker collects its own small heap. Here each collection would go through the heaps of
    all the workers and stop them all, which takes more time than everything else that they do.
    """
    with dask.config.set(QUIET), local_client(workers, sockets=False) as client:
        gc.collect()
        gc.disable()
        try:
            yield client
        finally:
            gc.enable()


def busy(session):
    warm_up(session)
    workers, chunks, seconds = session.size((200, 1680, 2), (8, 56, 0.2))
    columns = []
    for engine in ENGINES.values():
        job = SleepingJob(session.path(".log"), chunks, seconds)
        with _wide_client(workers) as client:
            client.cluster.scheduler.add_plugin(presence := Presence(client.cluster.scheduler))
            with running(engine, client, job) as run:
                while not run.ended and job.share_read() < 1:
                    replace(client, REPLACED)
                    time.sleep(seconds / 2)
            retired = len(presence.left)
        # A read that is repeated counts once.
        starts = np.array(list({read.chunk: read.time for read in job.reads()}.values()))
        reading = np.minimum(seconds, starts.max() - starts).sum()
        steady = reading / presence.seconds(starts.min(), starts.max())
        whole = chunks * seconds / presence.seconds(run.start, run.start + run.seconds)
        cells = f"{steady:.0%}", f"{whole:.0%}", f"{run.seconds:.1f} s", retired, job.repeated()
        columns.append(cells)
    titles = (
        "Busy, from the first read's start to the last's",
        "Busy, from submission to result",
        "Time of the job",
        "Workers replaced",
        "Reads repeated",
    )
    rows = list(map(list, zip(titles, *columns, strict=True)))
    method = f"{workers} workers in one process, replaced {REPLACED} at a time"
    return f"Simulated: {job}, {method}.\n\n{table(HEADER, rows)}"


def _kill(client, count):
    """Break the connections of the workers that hold most results, as their deaths would."""
    workers = sorted(client.cluster.workers.values(), key=lambda worker: -len(worker.data))
    for worker in workers[:count]:
        client.loop.add_callback(worker.batched_stream.abort)


def all_to_all(session):
    workers, chunks, seconds = session.size((200, 1000, 2), (8, 56, 0.2))
    changes = {
        f"{workers // 2} workers are retired": (retire, workers // 2),
        "One worker is killed": (_kill, 1),
    }
    settings = {"sidr.scratch": str(session.path(".scratch")), "sidr.held-memory": "1kB"}
    rows, small = [], SleepingMedian(session.path(".log"), chunks // 4, 0)
    with dask.config.set(settings), local_client(1) as client:
        ENGINES[OURS](client, small).result()  # to compile
    for title, (change, count) in changes.items():
        job = SleepingMedian(session.path(".log"), chunks, seconds)
        with dask.config.set(settings), _wide_client(workers) as client:
            if not sidr.explain(job.ours(), n_workers=workers).bytes_staged:
                raise RuntimeError("the median does not go through scratch files")
            with running(ENGINES[OURS], client, job) as run:
                run.reach(0.5)
                change(client, count)
                wait_for(lambda: size(client) == workers - count)  # noqa: B023
                if run.ended:
                    raise RuntimeError("the job ended before the workers had left")
        rows.append([title, f"{run.seconds:.1f} s", job.repeated(), "equal to NumPy's"])
    header = ["Halfway through the reads", "Time of the job", "Reads repeated", "Values"]
    method = f"a median through scratch files, on {workers} workers in one process"
    return f"Simulated: {job}, {method}.\n\n{table(header, rows)}"


async def _relay(reader, writer):
    """Pass bytes on, each ``DELAY_SECONDS`` late."""
    later = asyncio.get_running_loop().call_later
    with suppress(OSError):
        while data := await reader.read(2**16):
            later(DELAY_SECONDS, lambda data=data: writer.is_closing() or writer.write(data))
    later(DELAY_SECONDS, writer.close)


async def _proxy(stack, host, port):
    """Start a delaying proxy for a port, and return its address."""

    async def serve(reader, writer):
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(_relay(reader, far_writer), _relay(far_reader, writer))
            await asyncio.sleep(DELAY_SECONDS)

    server = await asyncio.start_server(serve, host, 0)
    stack.callback(server.close)
    return f"tcp://{host}:{server.sockets[0].getsockname()[1]}"


async def _far_workers(stack, scheduler, folders):
    """Start workers with an address and a folder each, which talk only through proxies."""
    address = await _proxy(stack, "127.0.0.1", scheduler.port)
    for number, folder in enumerate(folders, 2):
        with socket.create_server((host := f"127.0.0.{number}", 0)) as probe:
            port = probe.getsockname()[1]
        options = {"nthreads": 1, "memory_limit": 0, "name": number, "local_directory": folder}
        contact = await _proxy(stack, host, port)
        worker = Worker(
            address,
            host=host,
            port=port,
            contact_address=contact,
            dashboard_address=f"{host}:0",
            **options,
        )
        await stack.enter_async_context(worker)


def hosts(session):
    warm_up(session)
    workers, chunks, seconds = session.size((8, 280, 0.25), (2, 14, 0.02))
    columns = []
    for engine in ENGINES.values():
        job, stack = SleepingJob(session.path(".log"), chunks, seconds), AsyncExitStack()
        folders = [str(session.path(".worker")) for _ in range(workers)]
        with local_client(0) as client:
            scheduler = client.cluster.scheduler
            try:
                client.sync(_far_workers, stack, scheduler, folders)
                wait_for(lambda: len(scheduler.running) == workers)  # noqa: B023
                with running(engine, client, job) as run:
                    pass
            finally:
                client.sync(stack.aclose)
        share = chunks * seconds / workers / run.seconds
        columns.append((f"{run.seconds:.1f} s", f"{share:.0%}", job.repeated()))
    titles = "Time of the job", "Busy, from submission to result", "Reads repeated"
    rows = list(map(list, zip(titles, *columns, strict=True)))
    method = f"{workers} workers on their own addresses, {DELAY_SECONDS * 1e3:g} ms each way apart"
    return f"Simulated: {job}, {method}.\n\n{table(HEADER, rows)}"

"""A query whose reads log themselves and can be held, and clusters to run it on."""

import contextlib
import gc
import threading
import time
from collections import Counter

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster, get_worker

import dask_sidr as sidr

PATIENCE = 60
STEPS, TILE = 5, 14

# Hooks by log file. They reach only workers that are threads of this process.
HOOKS = {}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def chunk_values(chunk):
    return np.random.default_rng(chunk).normal(size=(STEPS, 3))


def read(log, seconds, block_id=None):
    with open(log, "a") as file:
        file.write(f"{block_id[0]} {get_worker().address}\n")
    if log in HOOKS:
        HOOKS[log](block_id[0])
    time.sleep(seconds)
    return chunk_values(block_id[0])


class Trial:
    """Means over tiles that straddle chunks: 100 keyblocks for every 280 chunks."""

    def __init__(self, log, chunks=280, seconds=0.0):
        self.log, self.chunks, self.blocks = str(log), chunks, chunks * STEPS // TILE
        log.touch()
        sizes = ((STEPS,) * chunks, (3,))
        data = da.map_blocks(read, self.log, seconds, chunks=sizes, meta=np.empty((0, 0)))
        coords = {"t": np.arange(chunks * STEPS), "y": [60, 40, 20]}
        self.input = xr.DataArray(data, coords, name="v")
        self.loaded = self.input.copy(data=np.vstack([chunk_values(i) for i in range(chunks)]))
        self.lazy = sidr.query(self.input, t=TILE, keyblocks=self.blocks).mean()
        self.expected = self.loaded.coarsen(t=TILE).mean()

    def region(self, block):
        return {"t": slice(block * TILE, (block + 1) * TILE - 1)}

    def cone(self, block):
        return {step // STEPS for step in range(block * TILE, (block + 1) * TILE)}

    def entries(self):
        with open(self.log) as file:
            return [(int(line.split()[0]), line.split()[1]) for line in file if line[-1] == "\n"]

    def reads(self):
        return [chunk for chunk, _ in self.entries()]

    def reads_by_worker(self):
        return Counter(worker for _, worker in self.entries())

    def repeated(self):
        return len(self.reads()) - len(set(self.reads()))

    def on_read(self, hook):
        HOOKS[self.log] = hook

    def check(self, job):
        xr.testing.assert_allclose(job.result(PATIENCE).load(), self.expected)


class Turnstile:
    """Lets a set number of calls pass, and holds the others until more are allowed."""

    def __init__(self, allowed=0):
        self.allowed, self.passed, self.waiting = allowed, 0, 0
        self._changed = threading.Condition()

    def __call__(self, *_):
        with self._changed:
            self.waiting += 1
            assert self._changed.wait_for(lambda: self.passed < self.allowed, PATIENCE)
            self.waiting -= 1
            self.passed += 1

    def allow(self, more=10**9):
        with self._changed:
            self.allowed += more
            self._changed.notify_all()


@contextlib.contextmanager
def local_client(workers=2, threads=1, **options):
    options = {"processes": False, "protocol": "tcp://", "memory_limit": 0, **options}
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def scheduler_of(client):
    return client.cluster.scheduler


def on_scheduler(client, function):
    """Call a function, or await its result, between the scheduler's own steps."""

    async def call():
        result = function(scheduler_of(client))
        return await result if hasattr(result, "__await__") else result

    return client.sync(call)


def plugin_of(client):
    return scheduler_of(client).plugins["sidr"]


def addresses(client):
    return on_scheduler(client, lambda scheduler: sorted(scheduler.workers))


def kill(client, address):
    """As the scheduler sees a death: unannounced, with the worker's tasks and data lost."""
    on_scheduler(client, lambda scheduler: scheduler.remove_worker(address, stimulus_id="kill"))


def assert_nothing_left(client):
    if scheduler_of(client).tasks:
        gc.collect()  # A caught exception can keep a test's futures alive in a cycle.
    wait_for(lambda: not scheduler_of(client).tasks)
    plugin = plugin_of(client)
    wait_for(lambda: not plugin._jobs)
    policy = plugin._dispatcher.policy
    left = [plugin._gate.keys, policy.jobs, policy.ready, policy.runs, policy.deaths]
    assert not any(on_scheduler(client, lambda _: [*left, policy.held_bytes]))
    assert not plugin._dispatcher.rescued_from


def call_hook(name):
    HOOKS[name]()
    return 0.0


def load_only_in_the_main_thread():
    assert threading.current_thread() is threading.main_thread()
    return abs

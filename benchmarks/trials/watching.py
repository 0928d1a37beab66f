"""How much slower a job of very many blocks runs while its page is open."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import dask.array as da
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import wait_for
from benchmarks.report import table
from benchmarks.trials.overhead import remote_client

# As in page.js.
POLL_SECONDS, PREVIEW_REST, MOST_ASKED = 0.7, 30, 2000
PLANE = {"variable": 0, "shown": [0, 1], "at": [0, 0]}


class Watcher:
    """Asks what the page asks."""

    def __init__(self, url):
        self._address, _, self._token = url.partition("?token=")
        self._numbers = self._ask("plane")["numbers"]
        self._previews_due, self.filled = 0.0, set()

    def _ask(self, action, **body):
        data = json.dumps({"plane": PLANE, **body}).encode()
        request = Request(f"{self._address}/{action}", data, {"X-Sidr-Token": self._token})
        with urlopen(request) as reply:
            return json.load(reply)

    def watch(self, stop):
        while not stop.is_set():
            states = zip(self._numbers, self._ask("states")["states"], strict=True)
            lacking = [n for n, state in states if state == "2" and n not in self.filled]
            if lacking and time.monotonic() > self._previews_due:
                reply = self._ask("previews", blocks=lacking[:MOST_ASKED])
                self.filled.update(number for number, _ in reply["blocks"])
                self._previews_due = time.monotonic() + reply["seconds"] * PREVIEW_REST
            stop.wait(POLL_SECONDS)


def _blocks_per_second(job, seconds, watcher):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        before, start = job.progress().keyblocks_done, time.monotonic()
        watching = watcher and pool.submit(watcher.watch, stop)
        time.sleep(seconds)
        rate = (job.progress().keyblocks_done - before) / (time.monotonic() - start)
        stop.set()
        if watching:
            watching.result()
    return rate


def watched(session):
    rows, columns = session.size((250, 400), (40, 50))
    seconds, turns = session.size((3, 5), (0.3, 1))
    cells = da.ones((4, rows * 2, columns * 2), chunks=(4, 2, 2), dtype="f4")
    source = xr.DataArray(cells, dims=("t", "y", "x"), name="v")
    lazy = sidr.query(source, t=..., keyblocks=rows * columns).mean()
    rates = {True: [], False: []}
    with remote_client() as client:
        job = sidr.submit(lazy, client, to=session.path(".zarr"))
        wait_for(lambda: job.progress().keyblocks_done > 20)
        watcher, blocks = Watcher(job.url), job.progress().keyblocks_total
        # This order cancels a steady drift of the machine's speed.
        for is_open in (False, True, True, False) * turns:
            rates[is_open].append(_blocks_per_second(job, seconds, is_open and watcher))
        job.cancel()
    alone, seen = (sum(rates[is_open]) / len(rates[is_open]) for is_open in (False, True))
    row = [f"{blocks:,}", f"{alone:.0f}", f"{seen:.0f}", f"{alone / seen:.3f}", len(watcher.filled)]
    header = ["Blocks", "Per second, unwatched", "Watched", "Time ratio", "Previews made"]
    return f"{2 * turns} turns of {seconds} s each way.\n\n{table(header, [row])}"

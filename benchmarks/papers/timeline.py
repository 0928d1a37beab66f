"""Records when a query's blocks reach the client, and how much work was done by then."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from distributed import as_completed, get_task_stream
from matplotlib.figure import Figure

import dask_sidr as sidr
from benchmarks.clusters import wait_for
from benchmarks.papers.barrier import merge


class Stream(NamedTuple):
    """A query under way: an item for each block as it arrives, and then all the values, flat."""

    blocks: Iterable
    values: Callable[[], np.ndarray]


def our_stream(client, lazy):
    job = sidr.submit(lazy, client)

    def values():
        result = job.result()
        return (result.v if "hit" in result.dims else result).values.ravel()

    return Stream(job.as_completed(), values)


def stock_stream(client, parts):
    """Dask's best way to stream: a future for each part, gathered as it finishes."""
    futures = client.compute(list(parts))
    blocks = as_completed(futures, loop=client.loop, with_results=True)
    return Stream(blocks, lambda: np.concatenate(client.gather(futures), axis=None))


def barrier_stream(client, reduces):
    futures = client.compute(reduces)
    blocks = as_completed(futures, loop=client.loop, with_results=True)
    return Stream(blocks, lambda: merge(client.gather(futures))[1])


@dataclass
class Timeline:
    """Seconds from the first call: when each block arrived, and when each task ran."""

    arrivals: np.ndarray
    tasks: np.ndarray
    values: np.ndarray

    @property
    def seconds(self):
        return self.arrivals[-1]

    def work_done(self, seconds):
        """The share of all task time that had been spent by then."""
        starts, stops = self.tasks.T
        return (np.clip(seconds, starts, stops) - starts).sum() / (stops - starts).sum()

    @property
    def work_at_first(self):
        return self.work_done(self.arrivals[0])

    def seconds_to(self, shares):
        """When these shares of the blocks had arrived."""
        return np.quantile(self.arrivals, shares, method="inverted_cdf")

    def cells(self):
        times = f"{self.arrivals[0]:.2f} s", f"{self.work_at_first:.1%}", f"{self.seconds:.2f} s"
        return [len(self.arrivals), *times]


COLUMNS = ["Blocks", "First result", "Work done by then", "Last result"]


def record(client, start):
    """Time ``start(client)``, which returns a Stream."""
    # Keys are deterministic, so what is left of an earlier run would be a head start.
    wait_for(lambda: not client.cluster.scheduler.tasks)
    with get_task_stream(client) as log:
        zero = time.time()
        stream = start(client)
        arrivals = [time.time() for _ in stream.blocks]
    spans = (span for task in log.data for span in task["startstops"])
    tasks = [(span["start"], span["stop"]) for span in spans if span["action"] == "compute"]
    return Timeline(np.array(arrivals) - zero, np.array(tasks) - zero, stream.values())


def check_agree(timelines):
    first, *others = timelines
    for other in others:
        np.testing.assert_allclose(other.values, first.values, rtol=1e-5, atol=1e-7)


def new_axes(x, y):
    axes = Figure(figsize=(7.5, 3.6), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.grid(alpha=0.3)
    return axes


def finished(axes):
    axes.figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return axes.figure


def draw(timelines):
    """Completion over time, as in the paper: blocks in solid lines, and task time dotted."""
    axes = new_axes("seconds", "blocks in the client, and work done (dotted), %")
    for name, timeline in timelines.items():
        shares = np.linspace(0, 100, len(timeline.arrivals) + 1)
        (line,) = axes.step([0, *timeline.arrivals], shares, where="post", label=name)
        times = np.linspace(0, timeline.seconds, 100)
        work = [100 * timeline.work_done(seconds) for seconds in times]
        axes.plot(times, work, ":", color=line.get_color(), linewidth=1)
    return finished(axes)

"""A child made by fork, which has its parent's clients, jobs and exit handlers but no threads."""

import os
import subprocess
import textwrap

import pytest

from tests.cluster.trial import PATIENCE

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time, warnings
import numpy as np, xarray as xr, dask_sidr as sidr
from distributed import Client

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
sums = sidr.query(xr.DataArray(np.arange(6), dims="x", name="v"), x=2).sum()

def attempt(call):
    try:
        print(call(), flush=True)
    except sidr.SidrError as error:
        print("refused" if "fork" in str(error) else error, flush=True)

def in_child(*calls):
    "The child runs the exit handlers too, and dies if it hangs."
    if not (child := os.fork()):
        signal.alarm(20)
        for call in calls:
            attempt(call)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def compute(client=None, **options):
    return sidr.submit(sums, client, **options).result().values
"""


@pytest.fixture
def run(start):
    def run(script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = start("-c", PRELUDE + textwrap.dedent(script), **pipes)
        output, errors = process.communicate(timeout=PATIENCE)
        assert (process.returncode, errors) == (0, "")
        return output.splitlines()

    return run


@pytest.mark.slow
def test_a_child_is_refused_and_spares_its_parents_jobs(run):
    lines = run("""
        compute(to="first.zarr")
        waiting = sidr.submit(sums, to="waiting.zarr", paused=True)
        in_child(lambda: compute(to="child.zarr"), waiting.result, waiting.cancel, waiting.progress)
        (worker,) = waiting._client.cluster.workers.values()
        assert os.path.isdir(worker.local_directory)
        waiting.resume()
        print(waiting.result(20).values)
    """)
    assert lines == [*["refused"] * 4, "[1 5 9]"]


@pytest.mark.slow
def test_an_inherited_client_is_refused_and_a_new_one_works(run):
    lines = run("""
        def with_new_client():
            with Client(address) as own:
                return compute(own)

        def child():
            for call in (compute, sidr.jobs, with_new_client):
                attempt(call)

        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
        with Client(processes=False, scheduler_kwargs={"dashboard": False}, **loopback) as client:
            address = client.scheduler.address
            compute()
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(20)
            print(compute())
    """)
    assert lines == ["refused", "refused", "[1 5 9]", "[1 5 9]"]

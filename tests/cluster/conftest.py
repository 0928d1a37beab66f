import contextlib
import itertools
import logging
import os
import subprocess
import sys
from pathlib import Path

import dask
import pytest

from tests.cluster import trial as trials


@pytest.fixture(scope="module", autouse=True)
def quiet_workers():
    """Sampling the stacks of many workers in one process would cost more than the tests."""
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        yield


@pytest.fixture(autouse=True)
def plugin_errors():
    """The plugin fails open, so without this a fault in it would pass most tests."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("dask_sidr").addHandler(handler)
    yield errors
    logging.getLogger("dask_sidr").removeHandler(handler)
    assert not errors, logging.Formatter().format(errors[0])


@pytest.fixture(scope="module")
def shared_client(quiet_workers):
    with trials.local_client() as client:
        yield client


@pytest.fixture
def client(shared_client):
    """Two workers of one thread, which every test must leave as it found them."""
    yield shared_client
    if "sidr" in trials.scheduler_of(shared_client).plugins:
        trials.assert_nothing_left(shared_client)


@pytest.fixture
def make_trial(tmp_path):
    numbers = itertools.count()
    yield lambda *args, **kwargs: trials.Trial(tmp_path / f"{next(numbers)}.log", *args, **kwargs)
    trials.HOOKS.clear()


@pytest.fixture
def trial(make_trial):
    """Ten keyblocks from 28 chunks."""
    return make_trial(28)


@pytest.fixture
def turnstile():
    turnstile = trials.Turnstile()
    yield turnstile
    turnstile.allow()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python processes that can import the tests, and kills them afterwards."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[2]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start

"""Checkpoint and resume."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.reuse import Reuse
from tests.io.write.driver import (
    blocks,
    chunk,
    disk_full,
    fill,
    load,
    snapshot,
    start,
    ten_blocks,
    values_of,
    write,
)


@pytest.fixture
def out(tmp_path, layout):
    return tmp_path / "out.zarr"


@pytest.fixture
def six_written(out):
    fill(start(out, ten_blocks()), ten_blocks(), 6)
    return out


def resume(out):
    """Finish the store, check it, and give the rows of blocks that were missing."""
    sink = start(out, ten_blocks())
    written = fill(sink, ten_blocks())
    sink.commit()
    assert is_complete(out)
    xr.testing.assert_identical(load(out), ten_blocks().compute())
    return [position[0] for _, position in written]


def test_a_block_of_fill_values_counts(six_written):
    assert not is_complete(six_written)
    assert load(six_written).tas[18:].isnull().all()
    assert resume(six_written) == [6, 7, 8, 9]


def test_a_finished_store_is_left_alone(out):
    write(out, ten_blocks())
    before = snapshot(out)
    assert resume(out) == []
    assert snapshot(out) == before


def test_overwrite_starts_the_same_query_again(six_written):
    before = snapshot(six_written)
    assert not start(six_written, ten_blocks(), overwrite=True).finished()
    assert snapshot(six_written) == before


@pytest.mark.parametrize("row", [6, 9])
def test_a_torn_chunk_is_rewritten_unread(six_written, row):
    whole = chunk(six_written, "tas/0.0").read_bytes()
    torn = chunk(six_written, f"tas/{row}.0")
    torn.parent.mkdir(exist_ok=True)
    torn.write_bytes(whole[: len(whole) // 2])
    assert resume(six_written) == [6, 7, 8, 9]


def test_a_lost_chunk_is_noticed(out):
    write(out, ten_blocks())
    chunk(out, "tas/4.0").unlink()
    assert not is_complete(out)
    assert resume(out) == [4]


def test_a_resumed_store_keeps_its_blocks(six_written):
    sink = start(six_written, ten_blocks().chunk(time=5))
    assert sink.chunks == {"tas": ten_blocks().tas.chunks}
    assert len(sink.finished()) == 6


def test_a_writer_stops_if_its_query_starts_again_in_other_blocks(out):
    stale = start(out, ten_blocks())
    write(out, ten_blocks().chunk(time=2), overwrite=True)
    with pytest.raises(SidrError, match="was overwritten"):
        stale.writer("tas")((0, 0), ten_blocks().tas.values[:3])
    with pytest.raises(SidrError, match="in other blocks"):
        stale.commit()


def test_a_newer_format_is_refused(six_written):
    (six_written / ".sidr/record.json").write_text('{"format": 5}')
    with pytest.raises(SidrError, match="checkpoint format 5"):
        start(six_written, ten_blocks())


@pytest.mark.parametrize("update", [False, True])
def test_a_store_is_not_continued_in_the_other_format(six_written, layout, update):
    begun, other = (2, 3) if layout == "format 2" else (3, 2)
    before, options = snapshot(six_written), WriteOptions(zarr_format=other)
    with pytest.raises(FileExistsError, match=f"only zarr_format={begun} can"):
        start(six_written, ten_blocks(), options=options, reuse=Reuse(update=update, resume=True))
    assert snapshot(six_written) == before
    write(six_written, ten_blocks(), options=options, overwrite=True)
    assert zarr.open_group(six_written).metadata.zarr_format == other


def test_a_foreign_store_is_refused_before_any_write(out):
    ten_blocks().chunk(time=5).to_zarr(out, zarr_format=2)
    before = snapshot(out)
    assert not is_complete(out)
    with pytest.raises(FileExistsError, match="did not write"):
        start(out, ten_blocks())
    assert snapshot(out) == before


def test_irregular_blocks_are_refused(out):
    with pytest.raises(SidrError, match="share a Zarr chunk"):
        start(out, ten_blocks().chunk(time=(3, 5, 21)))
    assert not out.exists()


def test_the_checkpoint_is_invisible_to_xarray(six_written):
    assert list(load(six_written, consolidated=False).data_vars) == ["tas"]
    assert not xr.open_datatree(six_written, engine="zarr").children


def test_twins_write_the_same_block(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    writer = pickle.loads(pickle.dumps(start(out.name, ten_blocks()).writer("tas")))
    monkeypatch.chdir(out)
    values = values_of(ten_blocks(), "tas", (0, 0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(writer, [(0, 0)] * 16, [values] * 16))
    assert resume(out) == list(range(1, 10))


def test_a_straggler_cannot_write_into_a_replaced_store(out):
    straggler = start(out, ten_blocks()).writer("tas")
    write(out, ten_blocks() + 1, query="query-2", overwrite=True)
    with pytest.raises(SidrError, match="overwritten by another query"):
        straggler((0, 0), np.zeros((3, 4)))
    xr.testing.assert_equal(load(out), (ten_blocks() + 1).compute())


def test_a_sink_follows_its_draft_when_a_copy_of_it_commits(out):
    write(out, ten_blocks() + 1, query="query-2")
    sink = start(out, ten_blocks(), overwrite=True)
    fill(sink, ten_blocks())
    pickle.loads(pickle.dumps(sink)).commit()
    np.testing.assert_array_equal(sink.read("tas", (2, 0)), values_of(ten_blocks(), "tas", (2, 0)))
    sink.abort()
    assert is_complete(out)


def test_a_worker_that_cannot_see_the_store_says_so(out):
    writer = start(out, ten_blocks()).writer("tas")
    shutil.rmtree(out)
    with pytest.raises(SidrError, match="cannot see it"):
        writer((0, 0), np.zeros((3, 4)))


def test_a_full_disk_leaves_the_store_resumable(six_written):
    sink = start(six_written, ten_blocks())
    with disk_full(after_bytes=20), pytest.raises(SidrError, match=r"out\.zarr.*File too large"):
        fill(sink, ten_blocks())
    assert resume(six_written) == [6, 7, 8, 9]


def test_sparse_blocks_resume(out):
    found = np.array([(1, 2.0)], [("index", "i8"), ("value", "f4")])
    first = start(out, ten_blocks(), sparse=True)
    first.writer("tas")((0, 0), found)
    first.writer("tas")((1, 0), found[:0])
    second = start(out, ten_blocks(), sparse=True)
    assert second.finished() == set(blocks(ten_blocks())[:2])
    np.testing.assert_array_equal(second.read("tas", (0, 0)), found)


KILLED_AT_EACH_STEP = """
import itertools, os, signal, sys
from tests.io.write import driver
from tests.io.write.driver import ten_blocks, write

driver.LAYOUT = sys.argv[2]
template, folder, steps_left = ten_blocks().isel(time=slice(6)), sys.argv[1], 0

def die_on_time(event, args):
    global steps_left
    if event in ("os.rename", "os.utime", "os.rmdir") and str(args[0]).startswith(folder):
        steps_left -= 1
        if steps_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

write(f"{folder}-warm-up.zarr", template)
sys.addaudithook(die_on_time)
for step in itertools.count(1):
    if os.fork() == 0:
        steps_left = step
        write(f"{folder}/{step}.zarr", template)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
@pytest.mark.slow
def test_kill_at_every_visible_change(tmp_path, layout):
    command = [sys.executable, "-c", KILLED_AT_EACH_STEP, tmp_path / "stores", layout]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    template, seen = ten_blocks().isel(time=slice(6)), set()
    for store in (tmp_path / "stores").iterdir():
        complete = is_complete(store)
        sink = start(store, template)
        seen.add((complete, len(fill(sink, template))))
        sink.commit()
        xr.testing.assert_identical(load(store), template.compute())
    assert seen == {(False, 2), (False, 1), (False, 0), (True, 0)}

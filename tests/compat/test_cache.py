"""Compiled loops run, whatever state their cache is in. Each case needs a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dask_sidr

SCRIPT = """
import numpy as np
from dask_sidr.io.read import loops
from dask_sidr.kernels import compiled
from doubling import double

{before}
out = np.zeros(2, "u2")
loops.unshuffle_2(np.array([1, 2, 1, 0], "u1"), out)
compiled.run(double, out.copy(), out)
print(out[0], sum(loops.unshuffle_2.stats.cache_hits.values()))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a copy of the package, and returns whether the loop came from the cache."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(dask_sidr.__file__).parent, tmp_path / "dask_sidr", ignore=ignore)
    (tmp_path / "dask_sidr" / "__init__.py").write_text("")  # The whole of it is slow to import.
    (tmp_path / "doubling.py").write_text("def double(a, out):\n    out[0] = 2 * (a[0] + a[1])\n")
    (tmp_path / "home").touch()
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    env |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}

    def run(before="", value="518"):
        command = [sys.executable, "-B", "-c", SCRIPT.format(before=before)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.stderr, done.stdout[:4]) == ("", f"{value} ")
        return done.stdout[4] == "1"

    return run


@pytest.mark.slow
def test_nowhere_to_cache(run, tmp_path):
    # Permissions do not bind root, but nobody can make a folder where a file is.
    for folder in (tmp_path, tmp_path / "dask_sidr" / "io" / "read"):
        (folder / "__pycache__").touch()
    assert not run()


@pytest.mark.slow
def test_a_full_disk(run, tmp_path):
    pytest.importorskip("resource")
    assert not run("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))")
    assert not list(tmp_path.rglob("*.nb[ic]*"))


@pytest.mark.slow
def test_damaged_entries_are_compiled_and_stored_again(run, tmp_path):
    assert not run()
    (index,), (code,) = tmp_path.glob("*/doubling*.nbi"), tmp_path.rglob("*unshuffle*.nbc")
    index.write_bytes(index.read_bytes()[:40])
    data = code.read_bytes()
    start = len(data) // 8
    code.write_bytes(data[:start] + bytes(512) + data[start + 512 :])
    assert not run()
    assert index.stat().st_size > 40
    assert run()


@pytest.mark.slow
def test_editing_a_step_recompiles_its_callers(run, tmp_path):
    step = tmp_path / "dask_sidr" / "kernels" / "factor.py"
    text = "from dask_sidr.kernels.compiled import step\n@step\ndef factor():\n    return {}\n"
    step.write_text(text.format(2))
    (tmp_path / "doubling.py").write_text(
        "from dask_sidr.kernels.factor import factor\n"
        "def double(a, out):\n    out[0] = factor() * (a[0] + a[1])\n"
    )
    run()
    assert list(tmp_path.glob("*/doubling*.nbc"))
    before = step.stat()
    step.write_text(text.format(3))
    os.utime(step, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(value="777")  # The reader's loop has no steps, and stays cached.

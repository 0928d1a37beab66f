"""The package in a process whose libraries have lost one of their undocumented names."""

import importlib.metadata
import subprocess
import sys

import dask_sidr

SCRIPT = """
import dask.array.chunk, pytest

del dask.array.chunk.getitem
import dask_sidr as sidr

with pytest.raises(sidr.SidrError, match="'getitem' from 'dask.array.chunk'.*upgrade dask-sidr"):
    sidr.query
"""


def test_one_error_says_which_name_has_moved():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_package_knows_its_version():
    assert dask_sidr.__version__ == importlib.metadata.version("dask-sidr")

"""The ``sidr.*`` settings and their defaults."""

import os
import subprocess
import sys

import dask
import pytest

from dask_sidr.settings import setting, setting_seconds

CHECK = """
assert dask.config.get("sidr.pause-timeout") == "30s"
assert dask.config.get("sidr.retries") == 3
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import dask, dask_sidr",
        "import dask_sidr, sys; assert 'dask' not in sys.modules; import dask",
    ],
)
def test_dask_knows_the_defaults_and_the_users_values_win(imports):
    env = os.environ | {"DASK_SIDR__RETRIES": "3"}
    done = subprocess.run([sys.executable, "-c", imports + CHECK], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_defaults_outlast_a_replaced_section():
    with dask.config.set(sidr={"retries": 2}):
        assert (setting("retries"), setting_seconds("drain-timeout")) == (2, 60)

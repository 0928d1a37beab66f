"""Every error of the package arrives as itself when a worker or the scheduler sends it."""

import pickle

import pytest
from tblib import pickling_support

from dask_sidr import errors

KINDS = [kind for name, kind in vars(errors).items() if name.startswith("Sidr")]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_survives_the_pickling_that_dask_uses(kind):
    pickling_support.install(error := kind("the cause"))
    arrived = pickle.loads(pickle.dumps(error))
    assert type(arrived) is kind and "the cause" in str(arrived)

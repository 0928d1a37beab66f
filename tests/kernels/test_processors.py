"""The AVX-512, AVX2 and plain forms of the kernels, as far as this processor can run them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from numpy.testing import assert_array_equal

FORMS = {"plain": [], "AVX2": ["avx2", "fma"], "AVX-512": ["avx2", "fma", "avx512f", "avx512bw"]}
RUNNABLE = [form for form, needs in FORMS.items() if all(map(get_host_cpu_features().get, needs))]

PACKING = """
import sys
import numba
import numpy as np
from dask_sidr.kernels import simd

@numba.njit
def pack(values, out):
    for bits in range(len(out)):
        simd.pack(out[bits], 0, simd.load(values, 0), bits)

out = np.empty((2**16, 16), "f4")
pack(np.arange(16, dtype="f4"), out)
np.savez(sys.argv[1], out=out, code=pack.inspect_llvm(pack.signatures[0]))
"""

QUERIES = """
import sys
import numpy as np
import xarray as xr
import dask_sidr as sidr
from tests.kernels.test_kernels import awkward

found = {}
for dtype in "f4", "f8":
    v = xr.DataArray(np.hstack([awkward(np.random.default_rng(0), 3000)] * 3).astype(dtype))
    for n, rule in enumerate([31, 365, 1500, sidr.Rolling(31)]):
        query = sidr.query(v, dim_0=rule, boundary="trim")
        results = query.median(), query.quantile(0.95), query.mean(), query.std(), query.max()
        found |= {f"{dtype} {n} {k}": result.values for k, result in enumerate(results)}
    found[f"{dtype} cov"] = sidr.query(v, dim_0=365, boundary="trim").cov(v * v).values
np.savez(sys.argv[1], **found)
"""


def run_as(form, folder, *arguments):
    features = ",".join(f"+{feature}" for feature in FORMS[form])
    numba = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | numba | {"NUMBA_CACHE_DIR": str(folder)}
    command = [sys.executable, *arguments]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


def saved_by(program, form, folder):
    run_as(form, folder, "-c", program, path := folder / f"{form}.npz")
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.parametrize("form", RUNNABLE)
def test_every_set_of_lanes_is_packed(form, tmp_path):
    found = saved_by(PACKING, form, tmp_path)
    assert ("avx2.permd" in str(found["code"])) == (form == "AVX2")
    assert ("compress" in str(found["code"])) == (form == "AVX-512")
    chosen = np.arange(2**16)[:, None] >> np.arange(16) & 1
    filled = np.arange(16) < chosen.sum(axis=1, keepdims=True)
    assert_array_equal(found["out"][filled], np.nonzero(chosen)[1])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_all_forms_give_the_same_bits(tmp_path):
    plain, *others = (saved_by(QUERIES, form, tmp_path) for form in RUNNABLE)
    for other in others:
        for name, expected in plain.items():
            assert_array_equal(other[name], expected, name)


@pytest.mark.slow
@pytest.mark.parametrize("form", RUNNABLE)
def test_selection_equals_numpys(form, tmp_path):
    files = "tests/kernels/test_kernels.py", "tests/operators/test_tails.py"
    run_as(form, tmp_path, "-m", "pytest", *files, "-k", "large_tiles or q0-linear")

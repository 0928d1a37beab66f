"""A function is known by what it computes."""

import importlib
import sys

import pytest

from dask_sidr.identity.functions import describe_function
from dask_sidr.io.fingerprint import fingerprint

MODULE = '''
import functools
import numpy as np
import helping

LIMIT, CHOICES, CALLS = 3, {"q": 0.5}, []

def inner(v):
    return np.max(v)

class Scale:
    def __init__(self, by):
        self.by = by
    def __call__(self, v):
        return v * self.by

def bound(shift):
    return lambda v: v + shift

@functools.cache
def cached():
    return 11

double, shifted, rounded = Scale(2), bound(7), functools.partial(np.round, decimals=4)

def f(v, power=5):
    """Doc."""
    CALLS.append(v)
    v = rounded(shifted(double(v))) ** power + cached()
    return [inner(x) + LIMIT for x in v], CHOICES["q"], helping.g(v)

def unrelated():
    return 99
'''


@pytest.fixture
def identity(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def of_edit(old="", new=""):
        for name, text in ("mine", MODULE), ("helping", "def g(v):\n    return v.min()"):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return fingerprint(describe_function(importlib.import_module("mine").f))

    return of_edit


@pytest.mark.parametrize(
    "edit",
    [
        ("np.max", "np.min"),
        ("= 3,", "= 3.0,"),
        ("0.5", "0.9"),
        ("power=5", "power=6"),
        ("Scale(2)", "Scale(3)"),
        ("v * self", "v / self"),
        ("bound(7)", "bound(8)"),
        ("decimals=4", "decimals=2"),
        ("return 11", "return 12"),
        ("v.min()", "v.mean()"),
        ("+ LIMIT", "- LIMIT"),
    ],
)
def test_an_edit_that_matters_changes_it(identity, edit):
    assert identity() != identity(*edit)


@pytest.mark.parametrize(
    "edit", [("Doc.", "More."), ("def f(", "# A comment\n\ndef f("), ("99", "98"), ("[]", "[1]")]
)
def test_other_edits_do_not(identity, edit):
    assert identity() == identity(*edit)

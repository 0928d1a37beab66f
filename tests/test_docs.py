"""The Python in the README, the docs and the examples runs, each in an empty folder."""

import multiprocessing
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def python_of(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return "\n".join(textwrap.dedent(code) for _, code in blocks)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_of(page)]


def run_like_a_notebook(code, folder):
    os.chdir(folder)
    for number, name in enumerate(["stdout.log", "stderr.log"], start=1):
        os.dup2(os.open(folder.parent / name, os.O_WRONLY | os.O_CREAT), number)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    # Each page gets a process of its own, forked from one that has paid for the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dask_sidr.api.query", "dask_sidr.api.submit", "pytest"])
    (folder := tmp_path / "empty").mkdir()
    process = context.Process(target=run_like_a_notebook, args=(python_of(page), folder))
    process.start()
    process.join()
    errors = (tmp_path / "stderr.log").read_text()
    assert process.exitcode == 0 and "Traceback" not in errors, errors


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(script, tmp_path):
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

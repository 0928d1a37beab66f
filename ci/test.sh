#!/bin/sh
# Runs the tests, the doctests and the code in the docs. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
# In the order of their sizes, the files that compile the same kernels would start together.
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
    --no-loadscope-reorder "$@"

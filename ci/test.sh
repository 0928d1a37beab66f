#!/bin/sh
# Runs the tests, the doctests and the code in the docs. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"

#!/bin/sh
# Runs the tests on each Python named, as in: ci/pythons.sh python3.12 python3.13
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- python3.11 python3.13
for python in "$@"; do
    make test PYTHON="$python" VENV=".venv-$(basename "$python")"
done

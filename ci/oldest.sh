#!/bin/sh
# Runs the tests on the oldest dependencies that setup.cfg allows. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3.11}" -m venv "$work"
PATH="$work/bin:$PATH"
python -m pip install --quiet uv
uv pip install --quiet --python "$work" --resolution lowest-direct \
    --editable ".[test,demo,fits,grib,s3]"
ci/test.sh "$@"

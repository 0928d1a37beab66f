#!/bin/sh
# Runs the tests on the newest releases of the dependencies, pre-releases too. The tests of compat/
# come first, since their failures say which undocumented name has moved.
# Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work"
PATH="$work/bin:$PATH"
python -m pip install --quiet uv
uv pip install --quiet --python "$work" --prerelease allow \
    --editable ".[test,demo,fits,grib,icechunk,polygons,s3]"
python -m pytest tests/compat
ci/test.sh "$@"

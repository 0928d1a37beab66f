#!/bin/sh
# Checks the outputs of every operator against the CF conventions. Arguments choose inputs by name.
# The checker has an environment of its own, so that its dependencies cannot change the tests'.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
if [ ! -x .venv-cf/bin/compliance-checker ]; then
    "$python" -m venv .venv-cf
    .venv-cf/bin/python -m pip install --quiet $("$python" -c "
import configparser
config = configparser.ConfigParser()
config.read('setup.cfg')
print(config['options.extras_require']['cf'])")
fi
exec "$python" ci/cf_check.py .venv-cf/bin/compliance-checker "$@"

#!/bin/sh
# Checks style, types and the direction of imports, and reports all failures in one run.
set -u
cd "$(dirname "$0")/.."
status=0
ruff check . || status=1
ruff format --check . || status=1
mypy || status=1
lint-imports || status=1
exit $status

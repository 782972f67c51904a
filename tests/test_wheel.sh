#!/usr/bin/env bash
# Installs the built wheel as a user would, with the newest dependencies that it allows and outside
# the checkout, and runs the demo. The demo must learn, and must write nothing to stderr.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

"${PYTHON:-python3.15}" -m venv environment
environment/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"
environment/bin/pip install --quiet wheels/*.whl

status=0
environment/bin/pipeline demo >stdout.txt 2>stderr.txt || status=$?
cat stdout.txt stderr.txt
test "$status" -eq 0
test ! -s stderr.txt
grep --quiet --extended-regexp 'reached a mean Dice of (0\.[89]|1\.0)' stdout.txt

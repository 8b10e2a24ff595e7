#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest; --slow adds the runs that take minutes.
set -euo pipefail
MINDRL_EXTRAS=dev
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$MINDRL_ROOT"
# Most tests keep one core busy, so two run at a time. `-n 0` runs them in this process.
exec python -m pytest -n 2 --dist loadfile "$@"

#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest; --slow adds the runs that take minutes.
set -euo pipefail
MINDRL_EXTRAS=dev
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$MINDRL_ROOT"
exec python -m pytest "$@"

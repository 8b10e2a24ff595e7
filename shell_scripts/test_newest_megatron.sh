#!/usr/bin/env bash
# Runs the tests against the newest Megatron-Core, or $MINDRL_MEGATRON, in an environment of its own.
# From 0.18 on that needs Python 3.12: name it in $PYTHON unless it is python3.12. Arguments go to pytest.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
export PYTHON=${PYTHON:-python3.12} MINDRL_MEGATRON=${MINDRL_MEGATRON:-0.21.*}
export MINDRL_VENV=${MINDRL_VENV:-$here/../.venv-newest}
exec bash "$here/run_tests.sh" "$@"

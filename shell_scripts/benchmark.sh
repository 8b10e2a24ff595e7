#!/usr/bin/env bash
# Usage: benchmark.sh NAME [options], where NAME is a file of benchmarks/, such as grpo_step
set -euo pipefail
MINDRL_EXTRAS=bench
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$MINDRL_ROOT"
exec python -m "benchmarks.${1:?name a benchmark, such as grpo_step}" "${@:2}"

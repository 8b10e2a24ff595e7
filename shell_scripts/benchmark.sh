#!/usr/bin/env bash
# Usage: benchmark.sh grpo_step|sync|async_steps|convert|long_context|driver [options]
set -euo pipefail
MINDRL_EXTRAS=bench
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$MINDRL_ROOT"
exec python -m "benchmarks.${1:?name a benchmark: grpo_step, sync, async_steps, convert, long_context or driver}" "${@:2}"

#!/usr/bin/env bash
# Usage: benchmark.sh grpo_step|sync|async_steps|lora_memory|convert|long_context|driver [options]
set -euo pipefail
MINDRL_EXTRAS=bench
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$MINDRL_ROOT"
exec python -m "benchmarks.${1:?name a benchmark, such as grpo_step}" "${@:2}"

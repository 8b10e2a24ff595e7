#!/usr/bin/env bash
# Trains SmolLM2-135M-Instruct on sums with GRPO. Arguments are overrides, such as run.steps=50.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec mindrl train quickstart "$@"

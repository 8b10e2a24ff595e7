#!/usr/bin/env bash
# Trains SmolLM2-360M-Instruct on sums with LoRA. Arguments are overrides.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec mindrl train lora-sums "$@"

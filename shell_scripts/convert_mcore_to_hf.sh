#!/usr/bin/env bash
# Usage: convert_mcore_to_hf.sh CHECKPOINT DESTINATION [--config MODEL] ...
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec mindrl convert "$@" --to hf --verify

#!/usr/bin/env bash
# Usage: convert_hf_to_mcore.sh MODEL DESTINATION [--tp N] [--pp N] [--ep N] ...
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec mindrl convert "$@" --to mcore --verify

# Sourced by each system test. It runs in the repository's root, in a new run folder, $RUN, that is removed afterwards.
# A test's arguments are overrides. With RECORD=1, `check_baseline` writes the baseline instead.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../../shell_scripts/environment.sh"
cd "$MINDRL_ROOT"
NAME=$(basename "$0" .sh)
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
RUN=$SCRATCH/run

train_config() {
  python ray_gpt.py --config-dir=tests/st/configs --config-name="$NAME" run.dir="$RUN" "$@"
}

check_baseline() {
  mindrl check "$RUN" --baseline "${BASELINE:-tests/st/baseline_results/$NAME.json}" ${RECORD:+--record} "$@"
}

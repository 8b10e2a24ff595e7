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

# With BASELINES, a folder of your own, 15 steps of the real recipe run on your hardware. Otherwise it is rehearsed,
# with a generated tokenizer and data whatever this machine has, so that the curve is the same everywhere.
test_library_recipe() {
  if [[ -n ${BASELINES:-} ]]; then
    bash "shell_scripts/$NAME.sh" run.dir="$RUN" run.steps=15 "$@"
    BASELINE=$BASELINES/$NAME.json check_baseline 'min(token_mult_prob_error) < 1.1'
  else
    bash "shell_scripts/$NAME.sh" --rehearse run.dir="$RUN" model.tokenizer="$SCRATCH/absent" \
      data.train="$SCRATCH/absent" data.eval="$SCRATCH/absent" "$@"
    RUN=$RUN/rehearsal check_baseline 'max(token_mult_prob_error) < 1.001'
  fi
}

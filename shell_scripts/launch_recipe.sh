#!/usr/bin/env bash
# bash launch_recipe.sh RECIPE [key=value ...] trains on this node, under Slurm, or with NNODES set on several nodes.
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")
source "$scripts/environment.sh"
if [[ " $* " == *" --rehearse "* ]]; then
  exec mindrl train "$@"
elif [[ -n ${NNODES:-} ]]; then
  exec bash "$scripts/launch_cluster.sh" train "$@"
elif ((${SLURM_JOB_NUM_NODES:-1} > 1)); then
  MINDRL_ROOT=$MINDRL_ROOT exec bash "$scripts/launch_slurm.sh" train "$@"
fi
exec mindrl train "$@"

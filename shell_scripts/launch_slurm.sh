#!/usr/bin/env bash
# From the repository: sbatch --nodes=4 --gpus-per-node=8 shell_scripts/launch_slurm.sh train RECIPE [key=value ...]
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail
# sbatch runs a copy of this file, so its own path says nothing.
scripts=${MINDRL_ROOT:-$SLURM_SUBMIT_DIR}/shell_scripts
source "$scripts/environment.sh"
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts[0]}
# Debian and Ubuntu give a machine's own name the address 127.0.1.1, so another node says where this one is.
if ((NNODES > 1)) && [[ $(getent ahostsv4 "$MASTER_ADDR") == 127.* ]]; then
  known=$(srun --nodes=1 --ntasks=1 --nodelist="${hosts[1]}" getent ahostsv4 "$MASTER_ADDR") ||
    { echo "${hosts[1]} cannot resolve the name of the first node, $MASTER_ADDR" >&2; exit 1; }
  MASTER_ADDR=${known%%[[:space:]]*}
fi
export RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(32))')}
exec srun --ntasks-per-node=1 --kill-on-bad-exit=0 \
  bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$0" "$@"' "$scripts/launch_cluster.sh" "$@"

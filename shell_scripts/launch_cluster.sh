#!/usr/bin/env bash
# Run on every node: NNODES=4 NODE_RANK=0 MASTER_ADDR=host0 bash launch_cluster.sh train RECIPE [key=value ...]
# RAY_AUTH_TOKEN holds the same secret on each. Node 0 waits for the others and runs the command. All leave when it ends.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec python -m mindrl.cluster.launch --nodes "${NNODES:?}" --node-rank "${NODE_RANK:?}" \
  --host "${MASTER_ADDR:?}" --port "${MASTER_PORT:-6379}" ${NODE_CPUS:+--cpus "$NODE_CPUS"} \
  ${JOIN_TIMEOUT:+--timeout "$JOIN_TIMEOUT"} -- "$@"

"""A recipe's layout in vLLM's terms."""

from mindrl.config.schema import Parallel


def expert_replicas(parallel: Parallel) -> int:
    """vLLM's data parallel size: the replicas that share their experts."""
    return max(parallel.ep // parallel.tp, 1)

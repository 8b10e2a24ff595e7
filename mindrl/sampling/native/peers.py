"""The ranks that must make the same passes in the same order, and how they agree without waiting for the device."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

# The driver watches for hangs.
_OPTIONS: dict[str, Any] = {"backend": "gloo", "timeout": timedelta(days=7), "group_desc": "on the host"}


class Peers:
    """A gloo group of a replica's ranks; or of all ranks, where replicas share their experts under EP.

    Making one is a collective of all ranks.
    """

    def __init__(self, share_experts: bool) -> None:
        self.share_experts = share_experts
        self.group = None
        replica = dist.get_process_group_ranks(parallel_state.get_model_parallel_group())
        if share_experts:
            self.group = dist.new_group(**_OPTIONS)
        elif len(replica) > 1:
            replicas: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(replicas, tuple(replica), dist.new_group(**_OPTIONS))
            distinct = [list(ranks) for ranks in sorted(set(replicas))]
            self.group, _ = dist.new_subgroups_by_enumeration(distinct, **_OPTIONS)

    def least(self, *numbers: int) -> list[int]:
        """All-reduce each number to its minimum over the peers."""
        if self.group is None:
            return list(numbers)
        tensor = torch.tensor(numbers, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self.group)
        return tensor.tolist()

    def all_agree(self, holds: bool) -> bool:
        """Whether `holds` is true on every peer. All of them must ask."""
        return bool(self.least(int(holds))[0])

"""The native sampler's ranks that must make the same passes in the same order."""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from mindrl.sampling.host_group import GLOO_OPTIONS, HostGroup


class Peers(HostGroup):
    """A replica's ranks; or all ranks, where replicas share their experts under EP.

    Making one is a collective of all ranks.
    """

    def __init__(self, share_experts: bool) -> None:
        self.share_experts = share_experts
        replica = dist.get_process_group_ranks(parallel_state.get_model_parallel_group())
        self.is_first_of_replica = dist.get_rank() == replica[0]
        group = None
        if share_experts:
            group = dist.new_group(**GLOO_OPTIONS)
        elif len(replica) > 1:
            replicas: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(replicas, tuple(replica), dist.new_group(**GLOO_OPTIONS))
            distinct = [list(ranks) for ranks in sorted(set(replicas))]
            group, _ = dist.new_subgroups_by_enumeration(distinct, **GLOO_OPTIONS)
        super().__init__(group)

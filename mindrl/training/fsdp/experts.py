"""Expert parallelism for a module of stacked experts: it keeps a share of them, and tokens travel to it."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from patches import Device


def keep_own_experts(module: Any, group: dist.ProcessGroup, device: Device) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        count = len(parameter) // group.size()
        setattr(module, name, torch.nn.Parameter(parameter[:count].clone()))
    module.num_experts, compute = count, module.forward

    def forward(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if group.size() > 1:
            return exchanged(hidden, experts, weights)
        # One idle token, so that every rank's experts get a gradient to sum.
        padded = (torch.cat([one, one.new_zeros(1, one.shape[1])]) for one in (hidden, experts, weights))
        return compute(*padded)[:-1]

    def exchanged(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        copies, places = device.permute(hidden, experts)
        counts = torch.bincount(experts.flatten(), minlength=count * group.size())
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        sent, received = (one.view(-1, count).sum(1).tolist() for one in (counts, arriving))
        tokens = tensor_parallel.all_to_all(group, copies, received, sent)
        own = torch.arange(count, device=hidden.device).repeat(group.size()).repeat_interleave(arriving)
        tokens, own = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])]), torch.cat([own, own.new_zeros(1)])
        outputs = compute(tokens, own[:, None], weights.new_ones(len(own), 1))[:-1]
        returned = tensor_parallel.all_to_all(group, outputs, sent, received)
        ordered = weights.new_zeros(weights.numel()).scatter(0, places.flatten(), weights.flatten())
        return device.unpermute((returned * ordered[:, None]).to(hidden.dtype), places)

    module.forward = forward

"""Expert parallelism for a module of stacked experts: it keeps a share of them, and tokens travel to it."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from patches import Device


def _counts(experts: Tensor, count: int) -> Tensor:
    """`bincount`, which Ascend runs on AI CPU."""
    ones = torch.ones(experts.numel(), dtype=torch.int32, device=experts.device)
    return ones.new_zeros(count).index_add_(0, experts.flatten(), ones).long()


def _weighted_sum(device: Device, copies: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    ordered = weights.new_zeros(weights.numel()).scatter(0, places.flatten(), weights.flatten())
    return device.unpermute((copies * ordered[:, None]).to(copies.dtype), places)


def _is_plain(module: Any) -> bool:
    """Two stacked matrices with a gate between them, as transformers' own grouped product takes them."""
    return {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"} and (
        hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)
    )


def _grouped(module: Any, device: Device, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    up, down = (one if module.is_transposed else one.mT for one in (module.gate_up_proj, module.down_proj))
    (copies, places), counts = device.permute(hidden, experts), _counts(experts, len(up))
    gated = module._apply_gate(device.grouped_matmul(copies, up, counts))
    return _weighted_sum(device, device.grouped_matmul(gated, down, counts), places, weights)


def keep_own_experts(module: Any, group: dist.ProcessGroup, device: Device) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        count = len(parameter) // group.size()
        setattr(module, name, torch.nn.Parameter(parameter[:count].clone()))
    module.num_experts, compute = count, module.forward
    # transformers' loop over the experts waits for the device at each one, and on Ascend finds its tokens on AI CPU.
    if _is_plain(module) and module.config._experts_implementation == "eager" and "grouped_matmul" in device.kernels:
        compute = partial(_grouped, module, device)

    def forward(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if group.size() > 1:
            return exchanged(hidden, experts, weights)
        # One idle token, so that every rank's experts get a gradient to sum.
        padded = (torch.cat([one, one.new_zeros(1, one.shape[1])]) for one in (hidden, experts, weights))
        return compute(*padded)[:-1]

    def exchanged(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        copies, places = device.permute(hidden, experts)
        counts = _counts(experts, count * group.size())
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        sent, received = (one.view(-1, count).sum(1).tolist() for one in (counts, arriving))
        tokens = tensor_parallel.all_to_all(group, copies, received, sent)
        own = torch.arange(count, device=hidden.device).repeat(group.size()).repeat_interleave(arriving)
        tokens, own = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])]), torch.cat([own, own.new_zeros(1)])
        outputs = compute(tokens, own[:, None], weights.new_ones(len(own), 1))[:-1]
        returned = tensor_parallel.all_to_all(group, outputs, sent, received)
        return _weighted_sum(device, returned, places, weights).to(hidden.dtype)

    module.forward = forward

"""Expert parallelism for a module of stacked experts: it keeps a share of them, and tokens travel to it."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from patches import Device


def _counts(experts: Tensor, count: int) -> Tensor:
    """The number of tokens that go to each of `count` experts. It is `bincount`, which Ascend runs on AI CPU."""
    ones = torch.ones(experts.numel(), dtype=torch.int32, device=experts.device)
    return ones.new_zeros(count).index_add_(0, experts.flatten(), ones).long()


def _weighted_sum(device: Device, copies: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Combine the experts' [tokens * k, hidden] outputs into [tokens, hidden], by the router's [tokens, k] weights."""
    ordered = weights.new_zeros(weights.numel()).scatter(0, places.flatten(), weights.flatten())
    return device.unpermute((copies * ordered[:, None]).to(copies.dtype), places)


def _is_plain(module: Any) -> bool:
    """Whether a module is two stacked matrices with a gate between them, as transformers' grouped GEMM takes them."""
    return {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"} and (
        hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)
    )


def _grouped(module: Any, device: Device, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """The forward pass of such a module, by the device's grouped GEMM."""
    up, down = (one if module.is_transposed else one.mT for one in (module.gate_up_proj, module.down_proj))
    copies, places = device.permute(hidden, experts)
    counts = _counts(experts, len(up))
    gated = module._apply_gate(device.grouped_matmul(copies, up, counts))
    return _weighted_sum(device, device.grouped_matmul(gated, down, counts), places, weights)


def keep_own_experts(module: Any, group: dist.ProcessGroup, device: Device) -> None:
    """Shrink a module of stacked experts to one EP rank's share, and send tokens to their experts by all-to-all.

    Its weights are still to be loaded. Its `forward` takes [tokens, hidden] states with the router's [tokens, k] expert
    ids and weights, as before, and returns [tokens, hidden].
    """
    for name, parameter in list(module.named_parameters(recurse=False)):
        count = len(parameter) // group.size()
        setattr(module, name, torch.nn.Parameter(parameter[:count].clone()))
    module.num_experts = count
    compute = module.forward
    # transformers' loop over the experts waits for the device at each one, and on Ascend finds its tokens on AI CPU.
    if _is_plain(module) and module.config._experts_implementation == "eager" and "grouped_matmul" in device.kernels:
        compute = partial(_grouped, module, device)

    def forward(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if group.size() > 1:
            return exchanged(hidden, experts, weights)
        # One idle token, so that every rank's experts get a gradient to reduce.
        padded = (torch.cat([one, one.new_zeros(1, one.shape[1])]) for one in (hidden, experts, weights))
        return compute(*padded)[:-1]

    def exchanged(hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        copies, places = device.permute(hidden, experts)
        counts = _counts(experts, count * group.size())
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = (one.view(-1, count).sum(1).tolist() for one in (counts, arriving))
        tokens = tensor_parallel.all_to_all(group, copies, received, sent)
        own = torch.arange(count, device=hidden.device).repeat(group.size()).repeat_interleave(arriving)
        # The idle token again.
        tokens = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])
        own = torch.cat([own, own.new_zeros(1)])
        outputs = compute(tokens, own[:, None], weights.new_ones(len(own), 1))[:-1]
        returned = tensor_parallel.all_to_all(group, outputs, sent, received)
        return _weighted_sum(device, returned, places, weights).to(hidden.dtype)

    module.forward = forward

"""The two linear layers of sequence parallelism, each with its matmul and its collective fused (Ascend's MC2)."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from patches.devices.device import Device
from patches.operators.reference import gather_rows
from patches.operators.weight_gradients import linear_weight_gradient


def _like(rows: Tensor, tensor: Tensor) -> Tensor:
    """View the matrix `rows` as [sequence, batch, size] again, with the batch of `tensor`."""
    return rows.view(-1, *tensor.shape[1:-1], rows.shape[1])


def _weight_gradient(ctx: Any, output_grad: Tensor, inputs: Tensor) -> Tensor | None:
    # These layers also serve users' own scripts, where it is not known whether the reduction overlaps.
    return linear_weight_gradient(ctx.device, ctx.parameter, output_grad, inputs, overlap_grad_reduce=True)


class GatherThenLinear(torch.autograd.Function):
    """A column-parallel layer with its all-gather: [sequence / TP, batch, in] to [sequence, batch, out / TP]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, group: dist.ProcessGroup, device: Device) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.group, ctx.device, ctx.parameter = group, device, weight
        return _like(device.gather_matmul(inputs.flatten(0, -2), weight.T, group)[0], inputs)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight = ctx.saved_tensors
        grads = output_grad.flatten(0, -2)
        weight_grad = None
        if ctx.needs_input_grad[1]:
            # Gathered again, since keeping all ranks' inputs is what sequence parallelism avoids.
            weight_grad = _weight_gradient(ctx, grads, gather_rows(inputs.flatten(0, -2), ctx.group))
        return _like(ctx.device.matmul_scatter(grads, weight, ctx.group), inputs), weight_grad, None, None


class LinearThenScatter(torch.autograd.Function):
    """A row-parallel layer with its reduce-scatter: [sequence, batch, in / TP] to [sequence / TP, batch, out]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, group: dist.ProcessGroup, device: Device) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.group, ctx.device, ctx.parameter = group, device, weight
        return _like(device.matmul_scatter(inputs.flatten(0, -2), weight.T, group), inputs)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight = ctx.saved_tensors
        input_grad, grads = ctx.device.gather_matmul(output_grad.flatten(0, -2), weight, ctx.group)
        weight_grad = _weight_gradient(ctx, grads, inputs.flatten(0, -2)) if ctx.needs_input_grad[1] else None
        return _like(input_grad, inputs), weight_grad, None, None

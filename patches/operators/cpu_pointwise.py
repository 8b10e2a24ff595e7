"""Norm and SwiGLU for the CPU, where torch composes them of steps that each keep a tensor for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patches.operators import reference


def _inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return torch.addcmul(norm.new_full((), eps), norm, norm, value=1 / inputs.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """A float32 RMSNorm whose backward pass normalizes the input again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(inputs, eps)
        ctx.save_for_backward(inputs, weight, inverse)
        return (inputs * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, inverse = ctx.saved_tensors
        normal = inputs * inverse
        weighted = grad * normal
        along = (weighted @ weight)[..., None]
        input_grad = (grad * weight).addcmul_(normal, along, value=-1 / len(weight)).mul_(inverse)
        return input_grad, weighted.reshape(-1, len(weight)).sum(0), None


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`reference.rms_norm` of [..., hidden]. In float32 it saves only its input and a scale for the backward pass."""
    if inputs.dtype != torch.float32 or weight.dtype != torch.float32:
        return reference.rms_norm(inputs, weight, eps)  # which rounds only its result
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, weight, eps)
    return (inputs * _inverse_rms(inputs, eps)).mul_(weight)


def add_rms_norm(inputs: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`reference.add_rms_norm` by this module's norm: the norm of `inputs + residual`, and that sum."""
    total = inputs + residual
    return rms_norm(total, weight, eps), total


def _gated(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """A SwiGLU whose backward pass computes the activation again."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        return _gated(gate_and_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, -1)
        result = torch.empty_like(gate_and_up)
        gate_grad, up_grad = result.chunk(2, -1)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu(gate, out=up_grad).mul_(grad)
        return result


def swiglu(gate_and_up: Tensor) -> Tensor:
    """`reference.swiglu`, from [..., 2 x width] to [..., width], saving only its input for the backward pass."""
    return _SwiGLU.apply(gate_and_up) if torch.is_grad_enabled() else _gated(gate_and_up)

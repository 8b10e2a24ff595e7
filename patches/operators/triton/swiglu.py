"""SwiGLU and its backward pass, each in one launch. Only the input is saved between them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.triton.launch import as_rows

_BLOCK = 1024


@triton.jit
def _forward(inputs: tl.tensor, outputs: tl.tensor, stride: int, width: int, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(inputs + row * stride + columns, inside, 0).to(tl.float32)
    up = tl.load(inputs + row * stride + width + columns, inside, 0).to(tl.float32)
    tl.store(outputs + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _backward(
    output_grads: tl.tensor,
    inputs: tl.tensor,
    input_grads: tl.tensor,
    grad_stride: int,
    stride: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(inputs + row * stride + columns, inside, 0).to(tl.float32)
    up = tl.load(inputs + row * stride + width + columns, inside, 0).to(tl.float32)
    grad = tl.load(output_grads + row * grad_stride + columns, inside, 0).to(tl.float32)
    opening, gate_grads = tl.sigmoid(gate), input_grads + row * 2 * width + columns
    tl.store(gate_grads, grad * up * opening * (1 + gate * (1 - opening)), inside)
    tl.store(gate_grads + width, grad * gate * opening, inside)


class _SwiGLU(torch.autograd.Function):
    """Launches one program for each block of a row, in both passes."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        rows, width = as_rows(gate_and_up), gate_and_up.shape[-1] // 2
        outputs = rows.new_empty(*gate_and_up.shape[:-1], width)
        _forward[len(rows), triton.cdiv(width, _BLOCK)](rows, outputs, rows.stride(0), width, _BLOCK)
        ctx.save_for_backward(rows)
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Tensor:
        (rows,), grads, width = ctx.saved_tensors, as_rows(output_grad), output_grad.shape[-1]
        input_grad = rows.new_empty(*output_grad.shape[:-1], 2 * width)
        sizes = (grads.stride(0), rows.stride(0), width, _BLOCK)
        _backward[len(rows), triton.cdiv(width, _BLOCK)](grads, rows, input_grad, *sizes)
        return input_grad


def swiglu(gate_and_up: Tensor) -> Tensor:
    """`reference.swiglu`, from [..., 2 x width] to [..., width], with autograd."""
    return _SwiGLU.apply(gate_and_up)

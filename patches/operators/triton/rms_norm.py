"""RMSNorm and its backward pass, each in one pass over a row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.triton.launch import as_rows, whole_row

# Each program of the backward pass sums the weight's gradient over this many rows.
_ROWS = 32


@triton.jit
def _forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
    stride: int,
    width: int,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(inputs + row * stride + columns, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(scales + row, scale)
    tl.store(outputs + row * width + columns, x * scale * tl.load(weight + columns, inside, 0).to(tl.float32), inside)


@triton.jit
def _backward(
    output_grads: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    input_grads: tl.tensor,
    weight_grads: tl.tensor,
    grad_stride: int,
    stride: int,
    rows: int,
    width: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, columns < width, 0).to(tl.float32)
    gain_grad = tl.zeros([BLOCK], tl.float32)
    for offset in range(ROWS):
        row = program * ROWS + offset
        inside = columns < tl.where(row < rows, width, 0)
        scale = tl.load(scales + tl.minimum(row, rows - 1))
        normed = tl.load(inputs + row * stride + columns, inside, 0).to(tl.float32) * scale
        grad = tl.load(output_grads + row * grad_stride + columns, inside, 0).to(tl.float32)
        gain_grad += grad * normed
        grad *= gain
        tl.store(input_grads + row * width + columns, (grad - normed * (tl.sum(grad * normed) / width)) * scale, inside)
    tl.store(weight_grads + program * width + columns, gain_grad, columns < width)


class _RMSNorm(torch.autograd.Function):
    """Saves the input and each row's scale. The weight's gradient is a sum of the programs' partial sums."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = as_rows(inputs), inputs.shape[-1]
        outputs, scales = inputs.new_empty(inputs.shape), rows.new_empty(len(rows), dtype=torch.float32)
        _forward[(len(rows),)](rows, weight, outputs, scales, rows.stride(0), width, eps, **whole_row(width))
        ctx.save_for_backward(rows, weight, scales)
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, scales = ctx.saved_tensors
        grads, programs = as_rows(output_grad), triton.cdiv(len(rows), _ROWS)
        input_grad, partial_sums = rows.new_empty(output_grad.shape), scales.new_empty(programs, len(weight))
        sizes = (grads.stride(0), rows.stride(0), *rows.shape, _ROWS)
        _backward[(programs,)](grads, rows, weight, scales, input_grad, partial_sums, *sizes, **whole_row(len(weight)))
        return input_grad, partial_sums.sum(0).to(weight.dtype), None


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`reference.rms_norm` of `inputs` [..., hidden], with autograd."""
    return _RMSNorm.apply(inputs, weight.contiguous(), eps)

"""The residual add and the norm after it, in one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.triton.launch import as_rows, whole_row


@triton.jit
def _add_and_normalize(
    inputs: tl.tensor,
    residuals: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    stride: int,
    residual_stride: int,
    width: int,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.load(inputs + row * stride + columns, inside, 0).to(tl.float32)
    total += tl.load(residuals + row * residual_stride + columns, inside, 0).to(tl.float32)
    # The norm sees the rounded sum, as it does in training.
    rounded = total.to(sums.dtype.element_ty)
    tl.store(sums + row * width + columns, rounded, inside)
    total = rounded.to(tl.float32)
    gain = tl.load(weight + columns, inside, 0).to(tl.float32)
    tl.store(outputs + row * width + columns, total * tl.rsqrt(tl.sum(total * total) / width + eps) * gain, inside)


def add_rms_norm(inputs: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`reference.add_rms_norm` in one launch: the norm of `inputs + residual`, and that sum, each [tokens, hidden]."""
    rows, residuals, width = as_rows(inputs), as_rows(residual), inputs.shape[-1]
    outputs, sums = (torch.empty_like(inputs, memory_format=torch.contiguous_format) for _ in range(2))
    strides = rows.stride(0), residuals.stride(0)
    _add_and_normalize[(len(rows),)](rows, residuals, weight, outputs, sums, *strides, width, eps, **whole_row(width))
    return outputs, sums

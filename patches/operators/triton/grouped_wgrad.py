"""The experts' weight gradients, accumulated in fp32. torch's grouped GEMM can neither accumulate nor widen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.transfer import on_device
from patches.operators.triton.launch import as_rows

_SIDE = 128
# Of a step along the tokens, in bytes of one column.
_DEPTH_BYTES = 128


@triton.jit
def _accumulate(
    totals: tl.tensor,
    inputs: tl.tensor,
    grads: tl.tensor,
    counts: tl.tensor,
    input_stride: int,
    grad_stride: int,
    height: int,
    width: int,
    EXPERTS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add `inputs.T @ grads` over one expert's tokens to one tile of that expert's matrix."""
    expert, experts = tl.program_id(2).to(tl.int64), tl.arange(0, EXPERTS)
    start, count = tl.sum(tl.load(counts + experts, experts < expert, 0).to(tl.int64)), tl.load(counts + expert)
    rows = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    columns = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    if count > 0:
        product = tl.zeros([SIDE, SIDE], tl.float32)
        for done in range(0, count, DEPTH):
            offsets = done + tl.arange(0, DEPTH)[:, None]
            tokens, is_own = start + offsets, offsets < count
            left = tl.load(inputs + tokens * input_stride + rows[None, :], is_own & (rows < height)[None, :], 0)
            right = tl.load(grads + tokens * grad_stride + columns[None, :], is_own & (columns < width)[None, :], 0)
            product = tl.dot(tl.trans(left), right, product, input_precision="ieee")
        target = totals + (expert * height + rows[:, None]) * width + columns[None, :]
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        tl.store(target, tl.load(target, inside, 0) + product, inside)


def accumulate_grouped_product(total: Tensor, inputs: Tensor, grads: Tensor, counts: Tensor) -> None:
    """`reference.accumulate_grouped_product` in one launch, into the fp32 `total` [experts, in, out]."""
    (experts, height, width), inputs, grads = total.shape, as_rows(inputs), as_rows(grads)
    counts = on_device(counts.to(torch.int32), inputs.device)
    _accumulate[triton.cdiv(width, _SIDE), triton.cdiv(height, _SIDE), experts](
        *(total, inputs, grads, counts, inputs.stride(0), grads.stride(0), height, width),
        *(max(triton.next_power_of_2(experts), 2), _SIDE, _DEPTH_BYTES // inputs.element_size()),
        num_warps=8,
    )

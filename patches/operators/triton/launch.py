"""What the launches of several Triton kernels share."""

from typing import Any

import triton
from torch import Tensor


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` [..., width] as [rows, width], with a stride of 1 along a row. It is copied only if need be."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def whole_row(width: int) -> dict[str, Any]:
    """The launch options, `BLOCK` and `num_warps`, of a kernel in which one program holds a row of `width`."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}

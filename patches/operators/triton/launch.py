from typing import Any

import triton
from torch import Tensor


def as_rows(tensor: Tensor) -> Tensor:
    """Two dimensions, the last of them dense."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def whole_row(width: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}

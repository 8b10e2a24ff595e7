"""oneDNN's matrix multiplication. These operators are private to torch, and have no autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

# The rows that a packed weight is laid out for. Any other count works too.
_USUAL_ROWS = 32


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, from [..., in] and [out, in] to [..., out]."""
    return torch.ops.mkldnn._linear_pointwise(inputs.detach(), weight.detach(), None, "none", [], "")


def packed_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Prepack `weight` [out, in] in oneDNN's blocked layout, and return a `linear` of inputs by that copy."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, None, "none", [], "")


def works(dtype: torch.dtype) -> bool:
    """Whether both matmuls run and are right in this dtype. bfloat16 also needs a CPU with its instructions."""
    inputs, weight = (torch.arange(size).remainder(5).view(-1, 4).to(dtype) for size in (12, 20))
    try:
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            return False
        results = linear(inputs, weight.T.contiguous().T), packed_linear(weight)(inputs)
    except (AttributeError, RuntimeError):
        return False
    return all(torch.equal(result, inputs @ weight.T) for result in results)

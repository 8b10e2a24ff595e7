"""Copying tokens to their experts' rows, and summing the copies. Each is the other's backward pass.

Megatron's own sum is by atomic adds in the tokens' dtype, which rounds after each copy, in an order that varies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators import reference
from patches.operators.triton.launch import as_rows

_BLOCK = 1024


@triton.jit
def _copy(
    tokens: tl.tensor,
    places: tl.tensor,
    copies: tl.tensor,
    stride: int,
    width: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(tokens + token * stride + columns, columns < width)
    for copy in tl.static_range(K):
        tl.store(copies + tl.load(places + token * K + copy).to(tl.int64) * width + columns, row, columns < width)


@triton.jit
def _sum(
    copies: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    stride: int,
    width: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for copy in tl.static_range(K):
        place = tl.load(places + token * K + copy).to(tl.int64)
        total += tl.load(copies + place * stride + columns, columns < width, 0).to(tl.float32)
    tl.store(tokens + token * width + columns, total, columns < width)


def _launch(kernel: Any, source: Tensor, places: Tensor, rows: int) -> Tensor:
    source, width = as_rows(source), source.shape[1]
    target = source.new_empty(rows, width)
    sizes = (source.stride(0), width, places.shape[1], _BLOCK)
    kernel[len(places), triton.cdiv(width, _BLOCK)](source, places.contiguous(), target, *sizes)
    return target


class _Copy(torch.autograd.Function):
    """From [tokens, hidden] to [tokens x k, hidden]."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _launch(_copy, tokens, places, places.numel())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, *ctx.saved_tensors), None


class _Sum(torch.autograd.Function):
    """From [tokens x k, hidden] to [tokens, hidden]."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _launch(_sum, copies, places, len(places))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Copy.apply(grad, *ctx.saved_tensors), None


def permute(tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """`reference.permute`: the copies [tokens x k, hidden] sorted by expert, and their places [tokens, k]."""
    _, places = reference.sort_by_expert(experts)
    return _Copy.apply(tokens, places), places


def unpermute(copies: Tensor, places: Tensor) -> Tensor:
    """`reference.unpermute`, summed in fp32."""
    return _Sum.apply(copies, places)

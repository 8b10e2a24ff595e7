"""Rotary embeddings (RoPE) in one launch. The backward pass is the same kernel, turning the other way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.angles import Angles

_HEADS = 8


@triton.jit
def _turn(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    token_stride: int,
    head_stride: int,
    head_count: int,
    pairs: int,
    direction: float,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    inside = (heads < head_count) & (columns < pairs)
    cos = tl.load(cosines + token * pairs + columns, columns < pairs, 0)
    sin = tl.load(sines + token * pairs + columns, columns < pairs, 0) * direction
    source = inputs + token * token_stride + heads * head_stride + columns
    target = outputs + (token * head_count + heads) * 2 * pairs + columns
    first, second = tl.load(source, inside, 0).to(tl.float32), tl.load(source + pairs, inside, 0).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + pairs, second * cos + first * sin, inside)


def _turned(heads: Tensor, angles: Angles, direction: float) -> Tensor:
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    (tokens, count, size), outputs = heads.shape, heads.new_empty(heads.shape)
    sizes = (*heads.stride()[:2], count, size // 2, direction, _HEADS, triton.next_power_of_2(size // 2))
    _turn[tokens, triton.cdiv(count, _HEADS)](heads, *(table.contiguous() for table in angles.pairs), outputs, *sizes)
    return outputs


class _Rotation(torch.autograd.Function):
    """Saves only the angles, since a rotation's gradient does not depend on its input."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, angles: Angles) -> Tensor:
        ctx.angles = angles
        return _turned(heads, angles, 1.0)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
        return _turned(output_grad, ctx.angles, -1.0), None


def rotate(heads: Tensor, angles: Angles) -> Tensor:
    """`reference.rotate` of `heads` [tokens, heads, size], with autograd."""
    return _Rotation.apply(heads, angles)

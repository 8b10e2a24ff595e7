"""Kernels that ship with torch."""

from functools import partial

import torch
from torch import Tensor

from patches.operators.kernel import HALF, Kernel, Limits
from patches.operators.segment_tree import SegmentTree, Sequences
from patches.operators.varlen_attention import varlen_tree_attention


def _flash(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float) -> Tensor:
    # The operator under torch.nn.attention.varlen, whose own arguments change between torch 2.10 and 2.13.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences.bounds, *sequences.longest, 0.0, True, False, scale=scale
    )[0]


def flash_attention(capability: tuple[int, int]) -> Kernel:
    def limits(query: Tensor, key: Tensor, value: Tensor, tree: SegmentTree, scale: float) -> Limits:
        yield capability < (8, 0), "compute capability 8.0"
        yield query.dtype not in HALF, "float16 or bfloat16"
        yield max(key.shape[-1], value.shape[-1]) > 256, "a head size up to 256"

    # Sequences are an axis of the launch grid.
    return Kernel("flash attention", partial(varlen_tree_attention, _flash, 65535), limits)


def _grouped_mm(inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(inputs, weights, counts.cumsum(0).to(inputs.device, torch.int32, non_blocking=True))


def grouped_mm(capability: tuple[int, int] | None) -> Kernel:
    """The CPU has no compute capability, and takes every type."""

    def limits(inputs: Tensor, weights: Tensor, counts: Tensor) -> Limits:
        yield capability and capability < (8, 0), "compute capability 8.0"
        yield capability and inputs.dtype != torch.bfloat16, "bfloat16"
        yield any(size * inputs.element_size() % 16 for size in weights.shape[1:]), "rows of whole 16-byte words"
        yield len(weights) >= 1024, "fewer than 1024 experts on a rank"

    return Kernel("torch's grouped GEMM", _grouped_mm, limits)


def _half_product(inputs: Tensor, weight: Tensor) -> Tensor:
    # A gradient is rounded to the weights' type, as in every other layer. Logits are not rounded.
    return torch.mm(inputs.to(weight.dtype), weight.T, out_dtype=torch.float32)


def half_product(capability: tuple[int, int]) -> Kernel:
    def limits(inputs: Tensor, weight: Tensor) -> Limits:
        yield capability < (8, 0), "compute capability 8.0"
        yield weight.dtype not in HALF, "float16 or bfloat16"

    return Kernel("the half-precision product with an fp32 result", _half_product, limits)

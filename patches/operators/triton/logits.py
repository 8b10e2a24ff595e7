"""The two passes over a tile of logits that log-probs and entropy need, each of which reads the tile once."""

import triton
import triton.language as tl
from torch import Tensor

from patches.operators.triton.launch import as_rows, whole_row


@triton.jit
def _statistics(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    moments: tl.tensor,
    stride: int,
    width: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    scaled = tl.load(logits + row * stride + columns, inside, 0) * scale
    peak = tl.max(tl.where(inside, scaled, -float("inf")))
    shifted = tl.where(inside, scaled - peak, 0)
    exponentials = tl.where(inside, tl.exp(shifted), 0)
    tl.store(peaks + row, peak)
    tl.store(masses + row, tl.sum(exponentials))
    tl.store(moments + row, tl.sum(exponentials * shifted))


@triton.jit
def _gradients(
    logits: tl.tensor,
    peaks: tl.tensor,
    log_masses: tl.tensor,
    constants: tl.tensor,
    slopes: tl.tensor,
    stride: int,
    width: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = logits + row * stride + columns, columns < width
    logprobs = tl.where(
        inside, tl.load(places, inside, 0) * scale - tl.load(peaks + row) - tl.load(log_masses + row), 0
    )
    tl.store(places, tl.exp(logprobs) * (tl.load(constants + row) + tl.load(slopes + row) * logprobs), inside)


def softmax_statistics(logits: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """`reference.softmax_statistics`: the peak, mass and moment [rows] of fp32 `logits` [rows, columns]."""
    logits, width = as_rows(logits), logits.shape[1]
    peak, mass, moment = (logits.new_empty(len(logits)) for _ in range(3))
    _statistics[(len(logits),)](logits, peak, mass, moment, logits.stride(0), width, float(scale), **whole_row(width))
    return peak, mass, moment


def logit_gradients(
    logits: Tensor, scale: float, peak: Tensor, log_mass: Tensor, constant: Tensor, slope: Tensor | None
) -> Tensor:
    """`reference.logit_gradients`, written over the fp32 `logits` [rows, columns]."""
    logits, width = as_rows(logits), logits.shape[1]
    slope = constant.new_zeros(len(constant)) if slope is None else slope
    by_row = (column.contiguous() for column in (peak, log_mass, constant, slope))
    _gradients[(len(logits),)](logits, *by_row, logits.stride(0), width, float(scale), **whole_row(width))
    return logits

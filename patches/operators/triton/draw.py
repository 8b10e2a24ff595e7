"""Drawing tokens. One launch reads the logits and sums them by block; the next looks into the one block that is hit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patches.operators.triton.launch import as_rows

_BLOCK = 2048


@triton.jit
def _scaled_block(
    logits: tl.tensor,
    temperature: tl.tensor,
    floors: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    stride: int,
    width: int,
    HAS_FLOORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits over the temperature; and the same with the tokens that may not be drawn at minus infinity."""
    columns = block * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(logits + row * stride + columns, columns < width, -float("inf"))
    scaled = raw / tl.where(temperature == 0, 1, temperature)
    allowed = scaled
    if HAS_FLOORS:
        allowed = tl.where(raw >= tl.load(floors + row), scaled, -float("inf"))
    return scaled, allowed


@triton.jit
def _summarize(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    summaries: tl.tensor,
    stride: int,
    width: int,
    HAS_FLOORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block's largest logit, and under that the mass of all its tokens and of those that may be drawn."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    temperature = tl.load(temperatures + row)
    scaled, allowed = _scaled_block(logits, temperature, floors, row, block, stride, width, HAS_FLOORS, BLOCK)
    peak = tl.maximum(tl.max(scaled), -1e30)
    summary = summaries + (row * tl.num_programs(1) + block) * 3
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(tl.exp(scaled - peak)))
    tl.store(summary + 2, tl.sum(tl.exp(allowed - peak)))


@triton.jit
def _choose(
    weights: tl.tensor, point: tl.tensor, scores: tl.tensor, is_greedy: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The first place with weight whose running sum passes `point`, or else the last; if greedy, the best score's."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0))
    is_hit = tl.where(is_greedy, scores == tl.max(scores), tl.cumsum(weights) > point)
    return tl.min(tl.where(is_hit & (weights > 0), places, last))


@triton.jit
def _pick(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    summaries: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    stride: int,
    width: int,
    block_count: int,
    HAS_FLOORS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Draw one row's token: choose a block from the summaries, and then a token of that block."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    summary, inside = summaries + (row * block_count + blocks) * 3, blocks < block_count
    temperature, peaks = tl.load(temperatures + row), tl.load(summary, inside, -1e30)
    peak = tl.max(peaks)
    mass = tl.sum(tl.load(summary + 1, inside, 0) * tl.exp(peaks - peak))
    masses = tl.load(summary + 2, inside, 0) * tl.exp(peaks - peak)
    point = tl.load(uniforms + row) * tl.sum(masses)
    block = _choose(masses, point, peaks, temperature == 0, BLOCKS).to(tl.int64)
    point -= tl.sum(tl.where(blocks < block, masses, 0))

    scaled, allowed = _scaled_block(logits, temperature, floors, row, block, stride, width, HAS_FLOORS, BLOCK)
    offset = _choose(tl.exp(allowed - peak), point, allowed, temperature == 0, BLOCK)
    tl.store(tokens + row, block * BLOCK + offset)
    tl.store(logprobs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == offset, scaled, 0)) - peak - tl.log(mass))


def draw_tokens(logits: Tensor, uniforms: Tensor, temperatures: Tensor, floors: Tensor | None) -> tuple[Tensor, Tensor]:
    """`reference.draw_tokens`: from fp32 `logits` [rows, vocabulary], tokens and their log-probs, each [rows]."""
    logits, (rows, width) = as_rows(logits), logits.shape
    uniforms, temperatures = uniforms.contiguous(), temperatures.contiguous()
    floors, has_floors = None if floors is None else floors.contiguous(), floors is not None
    blocks = triton.cdiv(width, _BLOCK)
    summaries = logits.new_empty(rows, blocks, 3)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    _summarize[rows, blocks](logits, temperatures, floors, summaries, logits.stride(0), width, has_floors, _BLOCK)
    _pick[(rows,)](
        *(logits, temperatures, floors, summaries, uniforms, tokens, logprobs, logits.stride(0), width, blocks),
        *(has_floors, _BLOCK, max(triton.next_power_of_2(blocks), 2)),
    )
    return tokens, logprobs

"""Rotary embeddings at explicit positions. Megatron's own count along the stream."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from checkpoint_convert.rope import Rope
from checkpoint_convert.shape import ModelShape
from patches import Angles, Device


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(factor)


def _yarn_unscaled_share(rope: Rope, size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return size * math.log(rope.original_context / (2 * math.pi * times)) / (2 * math.log(rope.base))

    first, last = pair_that_turns(rope.beta_fast or 32), pair_that_turns(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - ((torch.arange(size // 2) - first) / ((last - first) or 0.001)).clamp(0, 1)


def inverse_frequencies(rope: Rope, size: int) -> Tensor:
    """Every scaling divides the frequencies by `factor`, and differs in how much of each it spares."""
    frequencies = 1.0 / rope.base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    spared = torch.zeros_like(frequencies)
    if rope.kind == "llama3":
        turns = rope.original_context / (2 * math.pi / frequencies)
        spared = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    elif rope.kind == "yarn":
        spared = _yarn_unscaled_share(rope, size)
    return frequencies / rope.factor * (1 - spared) + frequencies * spared


@lru_cache(maxsize=8)
def _frequencies_on(device: torch.device, rope: Rope, size: int) -> Tensor:
    """Copied once: a copy from the host waits for the device, and cannot be part of a graph."""
    return inverse_frequencies(rope, size).to(device)


def amplitude(rope: Rope) -> float:
    if rope.kind != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return yarn_gain(rope.factor, rope.mscale) / yarn_gain(rope.factor, rope.mscale_all_dim)
    return yarn_gain(rope.factor)


def softmax_scale(shape: ModelShape) -> float:
    """DeepSeek applies YaRN's gain for all dimensions here, since most of its key is not rotated."""
    gain = yarn_gain(shape.rope.factor, shape.rope.mscale_all_dim or 0) if shape.latent else 1.0
    return gain**2 / math.sqrt(shape.head_size)


class Rotation:
    """The tables of one token stream, computed once for all layers."""

    def __init__(self, shape: ModelShape, positions: Tensor, dtype: torch.dtype, device: Device) -> None:
        size = shape.latent.rope_size if shape.latent else shape.head_size
        radians = positions[:, None].float() * _frequencies_on(positions.device, shape.rope, size)
        self.angles, self.device = Angles(radians, amplitude(shape.rope), dtype), device
        self.interleaved = shape.latent is not None and shape.latent.interleaved_rope

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate [tokens, heads, size]."""
        if self.interleaved:
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
        return self.device.rotate(heads, self.angles)

"""Drawing tokens in plain torch: first a block of the vocabulary, then a token of that block.

A running sum over the whole vocabulary is slow. Ascend runs `searchsorted` on AI CPU, and `nextafter` on the host.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128
# Times a float32, this gives a smaller one.
_BELOW_ONE = 1 - 2**-23


def _first_past(weights: Tensor, sums: Tensor, point: Tensor) -> Tensor:
    """[rows, 1]: the first place with weight whose running sum is above `point`, or else the last with weight."""
    sums = torch.where(weights > 0, sums, -1)
    point = torch.minimum(point, sums.amax(1, keepdim=True) * _BELOW_ONE)
    return (sums > point).float().argmax(1, keepdim=True)


def inverse_cdf(weights: Tensor, uniforms: Tensor, is_greedy: Tensor) -> Tensor:
    """Sample a column of each row of `weights` [rows, vocabulary], which need not sum to 1.

    It is where the row's CDF passes its number in `uniforms`, or where `is_greedy` its largest weight. Those two and
    the result are [rows, 1].
    """
    if padding := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, padding))
    blocks = weights.view(len(weights), -1, _BLOCK)
    masses = blocks.sum(2)
    sums = masses.cumsum(1)
    point = uniforms * sums[:, -1:]
    block = torch.where(is_greedy, blocks.amax(2).argmax(1, keepdim=True), _first_past(masses, sums, point))
    point = point - (sums - masses).gather(1, block)
    inside = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0]
    offset = torch.where(is_greedy, inside.argmax(1, keepdim=True), _first_past(inside, inside.cumsum(1), point))
    return block * _BLOCK + offset

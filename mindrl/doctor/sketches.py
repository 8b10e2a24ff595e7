"""A weight's gradient, made small enough to leave its rank.

A sketch is the gradient times a fixed matrix of random signs. That keeps relative errors, and the sketches of
blocks add up to the sketch of the whole.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from checkpoint_convert.regions import Region

_COLUMNS = 16


@lru_cache(maxsize=32)
def _signs(rows: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(rows).choice(np.array([-1, 1], np.float32), (rows, _COLUMNS)))


def sketch(block: Tensor, region: Region, shape: tuple[int, ...]) -> Tensor:
    """The sketch of a CPU `block` that is `region` of a tensor of `shape`: [the block's rows, 16] in float32.

    A vector is its own sketch, as [the block's rows, 1].
    """
    if block.dim() == 1:
        return block.float()[:, None].clone()
    signs = _signs(math.prod(shape[1:]))
    if block.dim() == 2:  # only a matrix is ever sharded along its columns
        signs = signs[region[1].start : region[1].stop]
    return block.float().flatten(1) @ signs

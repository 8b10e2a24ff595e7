"""From a pass's logits to tokens, on every rank of a replica."""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindrl.sampling.native.filters import Filters, logit_floors
from mindrl.sampling.native.sequence import Sequence
from patches import Device

# The temperature, top-k, top-p and min-p of a column that has no sample.
_PADDING_SETTINGS = (1.0, 0.0, 1.0, 0.0)


class Draws(NamedTuple):
    """What the host knows of some passes' draws. There is a column for each sample, and then padding."""

    # [4, columns]: the temperature, top-k, top-p and min-p.
    settings: np.ndarray
    # [passes, columns]
    uniforms: np.ndarray
    filters: Filters


def plan_draws(sequences: list[Sequence], positions: list[int], passes: int, columns: int) -> Draws:
    """The sampling settings and random numbers of `passes` passes, for the sequences' samples in order.

    `positions` are where each sequence's first drawn token will stand. The samples are padded to `columns`.
    """
    settings = np.tile(np.array(_PADDING_SETTINGS, np.float32), (columns, 1))
    uniforms = np.zeros((columns, passes), np.float32)
    column = 0
    for sequence, position in zip(sequences, positions, strict=True):
        own = sequence.request.settings
        for numbers in sequence.uniforms(position, passes):
            settings[column] = own.temperature, own.top_k, own.top_p, own.min_p
            uniforms[column, : len(numbers)] = numbers
            column += 1
    return Draws(settings.T, uniforms.T, Filters.of([sequence.request.settings for sequence in sequences]))


def sample_rows(sequences: list[Sequence]) -> np.ndarray:
    """For each of the sequences' samples in order, the index of its sequence: [samples]."""
    return np.repeat(np.arange(len(sequences)), [len(sequence.samples) for sequence in sequences])


class Drawer:
    """Samples tokens on one rank of the last pipeline stage, and broadcasts them to the replica.

    Ranks that drew for themselves might round differently, and diverge.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.replica = parallel_state.get_model_parallel_group()
        self.drawing_rank = dist.get_process_group_ranks(self.replica)[-1]
        self.draws_here = dist.get_rank() == self.drawing_rank

    def __call__(self, logits: Tensor | None, uniforms: Tensor, settings: Tensor, filters: Filters) -> Tensor:
        """Draw a token for each column, and return fp32 [(token, log-prob), columns]. Ids are exact up to 2^24.

        `logits` is [columns, vocabulary], or None before the last stage. `uniforms` is [columns], and `settings` is [4,
        columns] as in `Draws`.
        """
        if self.draws_here:
            assert logits is not None
            floors = logit_floors(logits, settings, filters)
            tokens, logprobs = self.device.draw_tokens(logits, uniforms, settings[0], floors)
            drawn = torch.stack([tokens.float(), logprobs])
        else:
            drawn = uniforms.new_empty(2, len(uniforms))
        if self.replica.size() > 1:
            dist.broadcast(drawn, self.drawing_rank, self.replica)
        return drawn

"""Top-k, top-p and min-p, as the least logit that each row may draw."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindrl.protocol.requests import SamplingSettings

# Three digits to this base tell apart any two fp32 log-probs that top-p could fall between.
_BASE, _DIGITS = 1024, 3
# A token this far below the likeliest, in log-prob, is in no nucleus.
_FARTHEST = 32


class Filters(NamedTuple):
    """Which filters some row of a batch uses. Each costs further passes over the logits, so the others are left out."""

    largest_top_k: int = 0
    # Whether some row has top-p over the whole vocabulary. After top-k it costs nothing.
    has_top_p: bool = False
    has_min_p: bool = False

    @classmethod
    def of(cls, rows: Sequence[SamplingSettings]) -> "Filters":
        """The filters that rows with these settings need. A greedy row needs none."""
        drawn = {settings for settings in rows if settings.temperature}
        return cls(
            largest_top_k=max([0, *(one.top_k for one in drawn)]),
            has_top_p=any(one.top_p < 1 and one.top_k <= 0 for one in drawn),
            has_min_p=any(one.min_p > 0 for one in drawn),
        )


def nucleus(logprobs: Tensor, probabilities: Tensor, top_p: Tensor) -> Tensor:
    """A [rows, vocabulary] mask of the fewest tokens that hold `top_p`, [rows, 1], of each row's probability.

    `logprobs` and `probabilities` are [rows, vocabulary]. Nothing is sorted: as in a radix select, the last token's
    distance from the likeliest is found digit by digit.
    """
    distance = (logprobs.amax(1, keepdim=True) - logprobs).div_(_FARTHEST).nan_to_num_(1.0, 1.0)
    wanted = top_p * probabilities.sum(1, keepdim=True)
    # Most tokens are soon in or out for certain. They add zeros to all bins, since atomic adds to one would queue.
    spread = torch.arange(_BASE, device=distance.device).repeat(-(-distance.shape[1] // _BASE))[: distance.shape[1]]
    for _ in range(_DIGITS):
        distance.mul_(_BASE)
        is_in = distance < 0
        is_open = (distance < _BASE) & ~is_in
        bins = torch.where(is_open, distance.long(), spread)
        mass = probabilities.new_zeros(len(bins), _BASE).scatter_add_(1, bins, probabilities * is_open).cumsum(1)
        mass += (probabilities * is_in).sum(1, keepdim=True)
        distance -= (mass < wanted).sum(1, keepdim=True).clamp_(max=_BASE - 1)
    return distance < 1


def _top_k_floors(logits: Tensor, scale: Tensor, top_k: Tensor, top_p: Tensor, largest: int) -> Tensor:
    """The least logit of each row, [rows, 1], after top-k and then top-p over what that leaves."""
    best = logits.topk(min(largest, logits.shape[1])).values
    is_kept = torch.arange(best.shape[1], device=best.device) < top_k
    mass = (((best - best[:, :1]) * scale).exp() * is_kept).cumsum(1)
    last = torch.where(top_p < 1, mass[:, :-1] < top_p * mass[:, -1:], is_kept[:, 1:]).sum(1, keepdim=True)
    return torch.where(top_k > 0, best.gather(1, last), -torch.inf)


def logit_floors(logits: Tensor, settings: Tensor, filters: Filters) -> Tensor | None:
    """The least logit that each row may draw, [rows]; or None if no row is filtered.

    `logits` is [rows, vocabulary], before the temperature. `settings` is [4, rows]: the temperature, top-k, top-p and
    min-p.
    """
    if filters == Filters():
        return None
    temperature, top_k, top_p, min_p = settings[..., None]
    temperature = torch.where(temperature == 0, 1, temperature)
    floors = torch.full_like(temperature, -torch.inf)
    if filters.largest_top_k:
        floors = _top_k_floors(logits, 1 / temperature, top_k, top_p, filters.largest_top_k)
    if filters.has_top_p:
        logprobs = (logits / temperature).log_softmax(1)
        least = torch.where(nucleus(logprobs, logprobs.exp(), top_p), logits, torch.inf).amin(1, keepdim=True)
        floors = torch.where((top_p < 1) & (top_k <= 0), least, floors)
    if filters.has_min_p:
        floors = torch.maximum(floors, logits.amax(1, keepdim=True) + temperature * min_p.log())
    return floors[:, 0]

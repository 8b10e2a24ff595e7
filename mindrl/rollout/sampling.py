"""From logits to tokens."""

import torch
from torch import Tensor

from mindrl.rollout.requests import SamplingSettings

# Three digits to this base tell apart any two fp32 log-probs that top-p could fall between.
_BASE, _DIGITS = 1024, 3
# A token this far below the likeliest, in log-prob, is in no nucleus.
_FARTHEST = 32


def _nucleus(logprobs: Tensor, probabilities: Tensor, top_p: float) -> Tensor:
    """The fewest tokens that hold `top_p`. The last one's distance from the likeliest is found digit by digit."""
    distance = (logprobs.amax(1, keepdim=True) - logprobs).div_(_FARTHEST).nan_to_num_(1.0, 1.0)
    for _ in range(_DIGITS):
        # The first bin holds the tokens that are in for certain, and the last those that are out.
        bins = distance.mul_(_BASE).floor().add_(1).clamp_(0, _BASE + 1).long()
        mass = probabilities.new_zeros(len(bins), _BASE + 2).scatter_add_(1, bins, probabilities).cumsum(1)
        distance -= (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(1, _BASE) - 1
    return distance < 1


def _allowed(logprobs: Tensor, probabilities: Tensor, settings: SamplingSettings) -> Tensor:
    floor = probabilities.amax(1, keepdim=True) * settings.min_p
    if settings.top_k <= 0:
        allowed = probabilities >= floor
        return allowed if settings.top_p == 1 else allowed & _nucleus(logprobs, probabilities, settings.top_p)
    best = probabilities.topk(min(settings.top_k, probabilities.shape[1])).values
    if settings.top_p < 1:
        mass = best.cumsum(1)
        best = best.gather(1, (mass < settings.top_p * mass[:, -1:]).sum(1, keepdim=True))
    return probabilities >= torch.maximum(floor, best[:, -1:])


def draw_tokens(logits: Tensor, uniforms: Tensor, settings: SamplingSettings) -> tuple[Tensor, Tensor]:
    """A token for each row, from its one uniform number, and its log-prob before any filter: NaN if the logits are."""
    logprobs = (logits if settings.temperature in (0, 1) else logits / settings.temperature).log_softmax(1)
    if settings.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        probabilities = logprobs.exp()
        if settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0:
            probabilities *= _allowed(logprobs, probabilities, settings)
        cumulative = probabilities.cumsum_(1)
        total = cumulative[:, -1:]
        # Strictly below the total, so that the token found has some probability.
        point = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

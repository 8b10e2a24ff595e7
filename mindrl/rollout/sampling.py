"""From logits to tokens."""

import torch
from torch import Tensor

from mindrl.errors import RunError
from mindrl.rollout.requests import SamplingSettings


def _lowest_allowed(probabilities: Tensor, settings: SamplingSettings) -> Tensor:
    """For each row, the probability below which top-k, top-p and min-p leave a token out."""
    floor = probabilities.amax(1, keepdim=True) * settings.min_p
    if settings.top_k <= 0 and settings.top_p == 1:
        return floor
    size = probabilities.shape[1]
    best = probabilities.topk(min(settings.top_k, size) if settings.top_k > 0 else size).values
    if settings.top_p == 1:
        return torch.maximum(floor, best[:, -1:])
    mass = best.cumsum(1)
    last = (mass < settings.top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.maximum(floor, best.gather(1, last))


def draw_tokens(logits: Tensor, uniforms: Tensor, settings: SamplingSettings) -> tuple[Tensor, Tensor]:
    """A token for each row, from its one uniform number, and its log-prob before any filter."""
    logprobs = (logits / (settings.temperature or 1.0)).log_softmax(1)
    if logprobs[:, 0].isnan().any():
        raise RunError("the model's logits are not finite, so it cannot sample; check its weights and model.dtype")
    if settings.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        probabilities = logprobs.exp()
        if settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0:
            probabilities *= probabilities >= _lowest_allowed(probabilities, settings)
        cumulative = probabilities.cumsum(1)
        total = cumulative[:, -1:]
        # Strictly below the total, so that the token found has some probability.
        point = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cumulative, point, right=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

"""Policy losses: `(tokens, config)` to one loss per token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mindrl.config.schema import Algorithm

# Log-ratios are bounded before any exponential: a bound after it still leaves an infinite gradient.
LOG_RATIO_BOUND = 20.0


@dataclass
class PolicyTokens:
    """What a policy loss receives: the live tokens of whole samples, end to end. Every tensor is [tokens]."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    # The number, from 0, of each token's sample.
    samples: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    def sample_sum(self, values: Tensor) -> Tensor:
        """[tokens]: at each token, the sum of `values` [tokens] over that token's sample."""
        # Numbered again without gaps, so that the count of tokens bounds them. Reading their maximum is a host sync.
        numbers = (self.samples != self.samples.roll(1)).cumsum(0, dtype=torch.int32)
        return values.new_zeros(len(values) + 1).index_add(0, numbers, values).index_select(0, numbers)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """The probability ratio for each log-ratio, which is first clamped so that nothing overflows."""
    return log_ratio.clamp(-LOG_RATIO_BOUND, LOG_RATIO_BOUND).exp()


def clip_ratio(ratio: Tensor, config: Algorithm) -> Tensor:
    """Clamp probability ratios to PPO's range, from `1 - clip_low` to `1 + clip_high`."""
    return ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, config: Algorithm) -> Tensor:
    return -torch.minimum(ratio * advantages, clip_ratio(ratio, config) * advantages)


def ppo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    """[tokens]: PPO's clipped surrogate loss. `dual_clip` also caps it where the advantage is negative."""
    losses = _clipped_surrogate(bounded_exp(tokens.log_ratio), tokens.advantages, config)
    if config.dual_clip is None:
        return losses
    is_negative = tokens.advantages < 0
    capped = torch.minimum(losses, -config.dual_clip * tokens.advantages)
    return torch.where(is_negative, capped, losses)


def gspo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    """[tokens]: GSPO's loss, whose ratio is the geometric mean of the token ratios over the response.

    This is the token-wise form, which allows each token its own advantage.
    """
    log_ratio = tokens.log_ratio.detach()
    mean = tokens.sample_sum(log_ratio) / tokens.sample_sum(torch.ones_like(log_ratio))
    # It has the sequence's value, and each token's own gradient.
    ratio = bounded_exp(mean + (tokens.logprobs - tokens.logprobs.detach()))
    return _clipped_surrogate(ratio, tokens.advantages, config)


def cispo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    """[tokens]: CISPO's loss. The clipped ratio is a constant weight, so no token loses its gradient."""
    weight = clip_ratio(bounded_exp(tokens.log_ratio), config).detach()
    return -weight * tokens.advantages * tokens.logprobs

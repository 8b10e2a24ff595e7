"""Policy losses: `(tokens, config)` to one loss per token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mindrl.config.schema import Algorithm

# Log-ratios are bounded before any exponential: a bound after it still leaves an infinite gradient.
LOG_RATIO_BOUND = 20.0


@dataclass
class PolicyTokens:
    """The live tokens of whole samples, end to end."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    # The number, from 0, of each token's sample.
    samples: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    def sample_sum(self, values: Tensor) -> Tensor:
        """At each token, the sum of `values` over its sample."""
        # Numbered again without gaps, so that the count of tokens bounds them: reading their maximum would wait.
        numbers = (self.samples != self.samples.roll(1)).cumsum(0, dtype=torch.int32)
        return values.new_zeros(len(values) + 1).index_add(0, numbers, values).index_select(0, numbers)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LOG_RATIO_BOUND, LOG_RATIO_BOUND).exp()


def clip_ratio(ratio: Tensor, config: Algorithm) -> Tensor:
    return ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, config: Algorithm) -> Tensor:
    return -torch.minimum(ratio * advantages, clip_ratio(ratio, config) * advantages)


def ppo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    losses = _clipped_surrogate(bounded_exp(tokens.log_ratio), tokens.advantages, config)
    if config.dual_clip is None:
        return losses
    return torch.where(tokens.advantages < 0, torch.minimum(losses, -config.dual_clip * tokens.advantages), losses)


def gspo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    """The ratio is the geometric mean over the response, in the token-wise form that allows per-token advantages."""
    log_ratio = tokens.log_ratio.detach()
    mean = tokens.sample_sum(log_ratio) / tokens.sample_sum(torch.ones_like(log_ratio))
    return _clipped_surrogate(
        bounded_exp(mean + (tokens.logprobs - tokens.logprobs.detach())), tokens.advantages, config
    )


def cispo(tokens: PolicyTokens, config: Algorithm) -> Tensor:
    """The clipped ratio is a constant weight, so no token loses its gradient."""
    return -clip_ratio(bounded_exp(tokens.log_ratio), config).detach() * tokens.advantages * tokens.logprobs

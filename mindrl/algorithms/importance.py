"""Truncated and masked importance sampling, which corrects for samples that are off-policy for the trainer."""

from torch import Tensor

from mindrl.algorithms.policy_losses import PolicyTokens, bounded_exp
from mindrl.config.schema import Importance


def importance_weights(tokens: PolicyTokens, sampler_logprobs: Tensor, config: Importance) -> Tensor:
    """[tokens]: the trainer's old probability over the sampler's, for each token or for its whole sequence.

    A ratio outside the configured bounds is clamped by `truncate`, and made 0 by `mask`.
    """
    log_ratio = tokens.old_logprobs - sampler_logprobs
    if config.level == "sequence":
        log_ratio = tokens.sample_sum(log_ratio)
    ratio = bounded_exp(log_ratio)
    truncated = ratio.clamp(config.low, config.high)
    if config.correction == "truncate":
        return truncated
    is_within_bounds = truncated == ratio
    return ratio * is_within_bounds

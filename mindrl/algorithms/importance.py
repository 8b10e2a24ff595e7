from torch import Tensor

from mindrl.algorithms.policy_losses import PolicyTokens, bounded_exp
from mindrl.config.schema import Importance


def importance_weights(tokens: PolicyTokens, sampler_logprobs: Tensor, config: Importance) -> Tensor:
    """Trainer over sampler probability, both at the weights that drew the sample."""
    log_ratio = tokens.old_logprobs - sampler_logprobs
    ratio = bounded_exp(tokens.sample_sum(log_ratio) if config.level == "sequence" else log_ratio)
    bounded = ratio.clamp(config.low, config.high)
    return bounded if config.correction == "truncate" else ratio * (bounded == ratio)

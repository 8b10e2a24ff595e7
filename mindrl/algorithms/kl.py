from torch import Tensor

from mindrl.algorithms.policy_losses import LOG_RATIO_BOUND


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    bounded = difference.clamp(min=-LOG_RATIO_BOUND)
    return (-bounded).exp() - 1 + bounded


def adapted_kl_coef(coef: float, kl: float, target: float, horizon: int, samples: int) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    # A step counts as one horizon at most, so that the coefficient stays positive.
    return coef * (1 + error * min(samples / horizon, 1))

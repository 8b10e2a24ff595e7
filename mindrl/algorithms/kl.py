"""Estimators of the KL divergence from the reference policy, and the adaptive KL controller."""

from torch import Tensor

from mindrl.algorithms.policy_losses import LOG_RATIO_BOUND


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    """Each token's estimate of KL(policy || reference), by Schulman's `k1`, `k2` or `k3`. Tensors are [tokens]."""
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    bounded = difference.clamp(min=-LOG_RATIO_BOUND)
    return (-bounded).exp() - 1 + bounded


def adapted_kl_coef(coef: float, kl: float, target: float, horizon: int, samples: int) -> float:
    """The next KL coefficient, after a step of `samples` samples that measured `kl` (Ziegler et al., 2019).

    It rises while `kl` is above `target` and falls while it is below, by up to 20% in `horizon` samples.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    # A step counts as one horizon at most, so that the coefficient stays positive.
    return coef * (1 + error * min(samples / horizon, 1))

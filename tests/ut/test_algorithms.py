"""Estimators and losses against values worked out on paper."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

from mindrl.algorithms import advantages, policy_losses
from mindrl.algorithms.advantages import Episodes
from mindrl.algorithms.aggregation import token_weights
from mindrl.algorithms.importance import importance_weights
from mindrl.algorithms.kl import adapted_kl_coef, kl_estimate
from mindrl.algorithms.objectives import value_losses
from mindrl.algorithms.policy_losses import PolicyTokens
from mindrl.algorithms.schedules import learning_rate
from mindrl.config.schema import Algorithm, Importance, Optimizer

RAW = Algorithm(whiten_advantages=False)


def close(found, expected):
    torch.testing.assert_close(found, tensor(expected, dtype=found.dtype), rtol=1e-4, atol=1e-5)


def episodes(scores, groups=None, lengths=None, **per_token):
    lists = {name: [tensor(row, dtype=torch.float32) for row in rows] for name, rows in per_token.items()}
    count = len(scores)
    return Episodes(
        tensor(scores, dtype=torch.float64), tensor(groups or [0] * count), tensor(lengths or [1] * count), **lists
    )


def test_group_estimators_with_uneven_shuffled_groups():
    shuffled = episodes([5, 1, 7, 5, 3, 5], [1, 0, 2, 1, 0, 1])
    close(advantages.dr_grpo(shuffled, RAW), [0, -1, 0, 0, 1, 0])
    close(advantages.grpo(shuffled, Algorithm(normalize_by_std=False)), [0, -1, 0, 0, 1, 0])
    close(advantages.grpo(shuffled, RAW), [0, -0.70711, 0, 0, 0.70711, 0])
    close(advantages.rloo(episodes([1, 2, 6, 9], [0, 0, 0, 1]), RAW), [1 - 4, 2 - 3.5, 6 - 1.5, 0])


@settings(derandomize=True, deadline=None)
@given(
    st.floats(-1e6, 1e6), st.integers(1, 40), st.sampled_from([advantages.grpo, advantages.dr_grpo, advantages.rloo])
)
def test_equal_rewards_give_exactly_zero(reward, count, estimator):
    assert not estimator(episodes([reward] * count), RAW).any()


def test_kl_in_the_reward_lowers_the_sequences_reward():
    close(advantages.dr_grpo(episodes([1, 1], lengths=[2, 1], penalties=[[0.1, 0.3], [0]]), RAW), [-0.2, 0.2])


def test_reinforce_plus_plus():
    batch = episodes([1, 2], lengths=[3, 1], penalties=[[0.1, 0.2, 0.4], [1]])
    discounted = Algorithm(gamma=0.5, whiten_advantages=False)
    close(advantages.reinforce_plus_plus(batch, discounted), [[-0.05, 0.1, 0.6], [1, 0, 0]])
    whitened = advantages.reinforce_plus_plus(episodes([1, 2, 3, 4]), Algorithm())
    close(whitened[:, 0], [-1.1619, -0.3873, 0.3873, 1.1619])


def test_gae():
    half = Algorithm(lam=0.5, whiten_advantages=False)
    close(advantages.gae(episodes([1], lengths=[2], token_values=[[0, 0]]), half), [[0.5, 1]])
    batch = episodes([1, 2], lengths=[2, 1], token_values=[[0.5, 0.2], [3]], penalties=[[0.1, 0], [0]])
    config = Algorithm(gamma=0.9, lam=0.5, whiten_advantages=False)
    # The TD errors are -0.1 + 0.18 - 0.5 and 1 - 0.2.
    close(advantages.gae(batch, config), [[-0.42 + 0.45 * 0.8, 0.8], [-1, 0]])
    close(advantages.lambda_returns(batch, config), [[0.44, 1], [2, 0]])


def test_whitening_fewer_than_two_tokens():
    close(advantages.whiten(tensor([[2.0, 2.0]]), tensor([[False, False]])), [[0, 0]])
    close(advantages.whiten(tensor([[2.0, 2.0]]), tensor([[True, False]])), [[2, 0]])


def policy(ratios, advantage_values, samples=None):
    logprobs = (tensor(ratios).log() - 1).requires_grad_()
    count = len(ratios)
    return PolicyTokens(logprobs, -torch.ones(count), tensor(advantage_values), tensor(samples or [0] * count))


def losses_and_gradient(loss, tokens, **config):
    losses = loss(tokens, Algorithm(**config))
    return losses.detach(), torch.autograd.grad(losses.sum(), tokens.logprobs)[0]


def test_ppo_clips_each_side_at_its_own_bound():
    tokens = policy([1.25, 1.5, 0.5, 0.5, 5.0], [2.0, 2.0, 2.0, -1.0, -1.0])
    losses, gradient = losses_and_gradient(policy_losses.ppo, tokens, clip_low=0.1, clip_high=0.3)
    close(losses, [-2.5, -2.6, -1, 0.9, 5])
    close(gradient, [-2.5, 0, -1, 0, 5])
    losses, gradient = losses_and_gradient(policy_losses.ppo, tokens, clip_low=0.1, clip_high=0.3, dual_clip=3.0)
    close(losses, [-2.5, -2.6, -1, 0.9, 3])
    close(gradient, [-2.5, 0, -1, 0, 0])


def test_gspo_clips_whole_sequences():
    # The geometric means are 1.1 and 2.
    tokens = policy([2.42, 0.5, 4.0, 1.0], [1.0] * 4, [0, 0, 1, 1])
    losses, gradient = losses_and_gradient(policy_losses.gspo, tokens)
    close(losses, [-1.1, -1.1, -1.2, -1.2])
    close(gradient, [-1.1, -1.1, 0, 0])


def test_cispo_keeps_the_gradient_of_clipped_tokens():
    losses, gradient = losses_and_gradient(policy_losses.cispo, policy([1.0, 2.0], [3.0, 3.0]))
    close(losses, [3, 1.2 * 3 * (1 - math.log(2))])
    close(gradient, [-3, -3.6])


@pytest.mark.parametrize(
    ("correction", "level", "expected"),
    [
        ("truncate", "token", [2, 0.5, 0.4, 1]),
        ("mask", "token", [0, 0.5, 0, 1]),
        ("truncate", "sequence", [1.5, 1.5, 0.4, 0.4]),
        ("mask", "sequence", [1.5, 1.5, 0, 0]),
    ],
)
def test_importance_weights(correction, level, expected):
    sampler = -1 - tensor([3, 0.5, 0.1, 1]).log()
    config = Importance(correction=correction, level=level, low=0.4)
    close(importance_weights(policy([1.0] * 4, [0.0] * 4, [0, 0, 1, 1]), sampler, config), expected)


def test_kl_estimators():
    for name, expected in {"k1": [-1, 2], "k2": [0.5, 2], "k3": [0.71828, 1.13534]}.items():
        close(kl_estimate(tensor([-2.0, -1.0]), tensor([-1.0, -3.0]), name), expected)


def test_extreme_log_ratios_have_finite_gradients():
    logprobs = tensor([-100.0, 0.0], requires_grad=True)
    tokens = PolicyTokens(logprobs, tensor([0.0, -100.0]), -torch.ones(2), tensor([0, 1]))
    losses = [loss(tokens, RAW) for loss in (policy_losses.ppo, policy_losses.gspo, policy_losses.cispo)]
    total = (sum(losses) + kl_estimate(logprobs, torch.zeros(2), "k3")).sum()
    assert total.isfinite() and torch.autograd.grad(total, logprobs)[0].isfinite().all()


def test_adaptive_kl_coefficient():
    found = [adapted_kl_coef(0.1, kl, target=1.0, horizon=100, samples=50) for kl in (5.0, 1.1, 0.0)]
    assert found == pytest.approx([0.11, 0.105, 0.09])


def test_value_loss_takes_the_worse_error():
    values, old, returns = tensor([1.0, 1.0]), tensor([0.0, 0.0]), tensor([1.0, -1.0])
    close(value_losses(values, old, returns, 0.2), [0.32, 2])
    close(value_losses(values, old, returns, None), [0, 2])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("token-mean", 1), ("seq-mean-token-mean", 2), ("seq-mean-token-sum", 2), ("seq-mean-token-sum-norm", 0.25)],
)
def test_aggregations_of_one_token_of_loss_4_and_three_of_loss_0(aggregation, expected):
    assert token_weights([1, 3], aggregation, 8)[0] * 4 == expected


def test_schedules():
    assert learning_rate(Optimizer(lr=1.0, schedule="linear"), 4, 2, 5) == pytest.approx(0.6)
    cosine = Optimizer(lr=1.0, min_lr=0.2, schedule="cosine", warmup_steps=2, decay_steps=6)
    rates = [learning_rate(cosine, update, 1, 99) for update in (0, 1, 2, 3, 4, 6, 50)]
    assert rates == pytest.approx([0.5, 1, 1, 0.88284, 0.6, 0.2, 0.2], rel=1e-4)

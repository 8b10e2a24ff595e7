"""Your own advantages and loss: fine-tuning on each group's best responses.

mindrl train quickstart algorithm.advantage_estimator=examples/loss.py:best_of_group \
    algorithm.policy_loss=examples/loss.py:likelihood run.dir=runs/loss
"""

from typing import Any

import torch
from torch import Tensor


def best_of_group(episodes: Any, config: Any) -> Tensor:
    """1 for the best responses of a group whose rewards differ, else 0."""
    rewards, same_group = episodes.rewards, episodes.groups[:, None] == episodes.groups
    best = torch.where(same_group, rewards, -torch.inf).amax(1)
    worst = torch.where(same_group, rewards, torch.inf).amin(1)
    return ((rewards == best) & (best > worst)).float()


def likelihood(tokens: Any, config: Any) -> Tensor:
    """One loss for each token. mindrl averages them as `loss_aggregation` says, alike under every layout."""
    return -tokens.advantages * tokens.logprobs

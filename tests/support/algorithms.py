"""A user's own estimators and losses."""

import ctypes
import os
import time
from pathlib import Path

import torch


def plain_reward(episodes, config):
    return episodes.rewards


def advantage_as_loss(tokens, config):
    return tokens.advantages + 0 * tokens.logprobs


def nan_loss(tokens, config):
    return tokens.logprobs + float("nan")


def nan_gradient(tokens, config):
    return (tokens.logprobs * 0).sqrt()


def talkative(tokens, config):
    """Each rank writes as Python and C libraries do, and gives its secrets away."""
    rank = torch.distributed.get_rank()
    print(f"Python on rank {rank}", {name: value for name, value in os.environ.items() if name.endswith("_TOKEN")})
    ctypes.CDLL(None).printf(b"printf on rank %d\n", rank)
    os.write(2, b"stderr on rank %d \xff\n" % rank)
    return -tokens.advantages * tokens.log_ratio.exp()


def troubled(tokens, config):
    """On rank 1, does once what the file named by MINDRL_TEST_TROUBLE says."""
    order = Path(os.environ.get("MINDRL_TEST_TROUBLE", "/absent"))
    trouble = order.read_text() if order.exists() and torch.distributed.get_rank() == 1 else ""
    if trouble == "slow":
        time.sleep(1.5)
    elif trouble:
        order.unlink()
        {"die": lambda: ctypes.string_at(0), "hang": lambda: time.sleep(1000), "raise": lambda: 1 / 0}[trouble]()
    return -tokens.advantages * tokens.log_ratio.exp()

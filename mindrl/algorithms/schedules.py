import math

from mindrl.config.schema import Optimizer


def learning_rate(config: Optimizer, update: int, updates_per_step: int, steps: int) -> float:
    """The rate of update number `update`, from 0. It has no state, so a resumed run cannot get it wrong."""
    warmup, total = config.warmup_steps * updates_per_step, (config.decay_steps or steps) * updates_per_step
    if update < warmup:
        return config.lr * (update + 1) / warmup
    if config.schedule == "constant":
        return config.lr
    progress = min((update - warmup) / max(total - warmup, 1), 1.0)
    left = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (config.lr - config.min_lr) * left

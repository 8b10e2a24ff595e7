"""A stage that makes no rollouts and has no reward: it raises the likelihood of counting sequences."""

import numpy as np

from mindrl.config.stages import Batches, Stage
from mindrl.data.sample import Sample
from mindrl.roles import Role
from mindrl.stages.optimizer_steps import OptimizerSteps, mini_batches

STAGE = Stage(
    roles=(Role.ACTOR,),
    batches=Batches(f"{__name__}:Counting", are_rollouts=False),
    step=f"{__name__}:train_step",
    headline_metric="actor/loss",
)


def sequence(number):
    return np.arange(4 + number, 10 + number + number % 3, dtype=np.int32)


class Counting:
    def __init__(self, inputs, generator, position):
        self.position, self.latest = position, []

    def take(self, count):
        numbers = range(self.position, self.position + count)
        self.latest = [Sample(number, sequence(number)[:2], sequence(number)[2:]) for number in numbers]
        self.position += count
        return self.latest


def negative_log_likelihood(tokens):
    return -tokens["logprobs"] @ tokens["weights"], {}


def train_step(step, counting):
    (batch,) = mini_batches(counting.take(3), 1, "token-mean", None)
    updates = OptimizerSteps(step, Role.ACTOR, 1)
    updates.start(batch, negative_log_likelihood, columns=[])()
    step.metrics["actor/loss"] = updates.mean("loss")

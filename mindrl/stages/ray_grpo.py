"""GRPO and its kin: advantages from the rewards alone."""

from mindrl.stages.advantages import compute_advantages
from mindrl.stages.kl_control import control_kl
from mindrl.stages.rollouts import Rollouts
from mindrl.stages.scoring import compute_logprobs
from mindrl.stages.step import Step
from mindrl.stages.updates import update_actor


def train_step(step: Step, rollouts: Rollouts) -> None:
    rollouts.update_weights(step)
    samples = rollouts.generate(step)

    with step.phase("score"):
        compute_logprobs(step, samples)
    compute_advantages(step, samples)
    with step.phase("update"):
        update_actor(step, samples)
    control_kl(step, samples)

"""GRPO and its kin: advantages from the rewards alone."""

from mindrl.stages.rollouts import Rollouts
from mindrl.stages.step import Step, assign_advantages, score, together
from mindrl.stages.updates import control_kl, update_actor


def train_step(step: Step, rollouts: Rollouts) -> None:
    rollouts.sync_weights(step)
    samples = rollouts.sample_and_reward(step)

    with rollouts.sampling_ahead():
        with step.phase("score"):
            together(score(step, "reference", samples), score(step, "actor", samples, when=step.kl_in_reward))
        assign_advantages(step, samples)
        with step.phase("update"):
            together(update_actor(step, samples))
        control_kl(step, samples)
